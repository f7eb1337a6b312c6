//! What must hold of any input to the parsers that we wrote. The targets in `fuzz/` call these.

use http::{HeaderMap, HeaderValue};

use crate::{
    algorithm::{Bucket, DAY, Meter, Rate, Usage},
    config::Origin,
    limiter::Limiter,
    replay::LineReader,
    request::{ClientPolicy, PathPattern, Readings, parse_ranges},
    store,
};

const NOW: u64 = 20_000 * DAY;

/// A rate that is accepted lets a fresh key through.
pub fn rate(input: &[u8]) {
    let Ok(rate) = String::from_utf8_lossy(input).parse::<Rate>() else { return };
    for bucket in Bucket::new(rate, rate.count, 1).into_iter().chain([Bucket::fixed_window(rate)]) {
        let (meter, mut usage) = (Meter::Bucket(bucket), Usage::default());
        assert_eq!(meter.wait(&usage, NOW, 1), 0);
        meter.charge(&mut usage, NOW, rate.count);
        assert!(meter.wait(&usage, NOW, 1) > 0);
    }
}

/// A path's normal form has nothing left to resolve. The input is a pattern, a line break and a path.
pub fn path(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let (pattern, path) = text.split_once('\n').unwrap_or(("/", &text));
    let path = format!("/{path}");
    let Ok(readings) = Readings::of(&path) else { return };
    assert!(readings.normal().split('/').all(|segment| segment != ".." && segment != "."));
    assert!(!readings.normal().contains("//"));
    if let Ok(pattern) = pattern.parse::<PathPattern>() {
        assert!(readings.iter().all(|reading| pattern.matches(reading, true) >= pattern.matches(reading, false)));
    }
    Readings::climbs(&path);
}

/// Nothing that a client writes displaces the entry that a trusted proxy appends.
pub fn forwarded(input: &[u8]) {
    for (name, appended) in [("x-forwarded-for", ", 198.51.100.1"), ("forwarded", ", for=198.51.100.1")] {
        let trusted_proxies = parse_ranges("private").into_iter().flatten().collect();
        let policy =
            ClientPolicy { trusted_proxies, ip_header: http::HeaderName::from_static(name), ..ClientPolicy::default() };
        let client = |line: &[u8]| {
            let headers = HeaderMap::from_iter([(policy.ip_header.clone(), HeaderValue::from_bytes(line).ok()?)]);
            Some(policy.identify([10, 0, 0, 1].into(), &headers).address)
        };
        if client(input).is_some() {
            assert_eq!(client(&[input, appended.as_bytes()].concat()), Some([198, 51, 100, 1].into()));
        }
    }
}

/// A log line is read or skipped, and the same whatever its line ending.
pub fn log_line(input: &[u8]) {
    let read = |line: &[u8]| LineReader::default().read(line).map(|line| (line.time, line.uri));
    assert_eq!(read(input), read(&[input, b"\r\n"].concat()));
}

/// Whatever opens as a state file can be swept and saved, and opens again. The input is its items.
pub fn state(input: &[u8]) {
    let policy = Origin::Text("rule.a.limit = '5/min'\nrule.b.limit = '5/h'".into()).load_policy();
    let Ok(limiter) = policy.map(Limiter::detached) else { return };
    let mut file = [b"PENSTOCK\x01\0\0\0", input].concat();
    file.extend(crc32fast::hash(&file).to_le_bytes());
    if store::restore(&limiter.shared.store, &file, NOW).is_ok() {
        limiter.sweep(1, NOW);
        let mut saved = Vec::new();
        assert!(store::save(&limiter.shared.store, NOW, &mut saved).is_ok());
        assert_eq!(store::restore(&limiter.shared.store, &saved, NOW), Ok(()));
    }
}

#[test]
fn the_properties_hold_of_seeded_noise() {
    let words = [
        "/", ".", "..", "%2e", "%2F", ";", "\\", "1", "0.5", "s", "min", " per ", ",", "\"", "for=", "*", "\n",
        "\u{2}", "é",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let input: String = (0..random.usize(..10)).map(|_| words[random.usize(..words.len())]).collect();
        [rate, path, forwarded, log_line, state].iter().for_each(|property| property(input.as_bytes()));
    }
}
