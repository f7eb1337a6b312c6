//! What must hold of any input to the parsers that we wrote. The targets in `fuzz/` call these.
//!
//! Each gives whether the parser accepted the input, and so whether much was tested.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request};
use percent_encoding::percent_decode_str;

use crate::{
    algorithm::{Bucket, Meter, Rate, Span, Timestamp, Usage},
    config::Origin,
    limiter::{CostReader, FieldTree, Limiter},
    proxy::requests_in,
    replay::LineReader,
    request::{ClientPolicy, PathPattern, Readings, parse_ranges},
    store,
};

const NOW: Timestamp = Timestamp::after_epoch(Span::from_days(20_000));

/// What a state file of version 2 starts with.
const STATE_HEADER: &[u8] = b"PENSTOCK\x02\0\0\0";

/// A rate that is accepted lets a fresh key through.
pub fn rate(input: &[u8]) -> bool {
    let Ok(rate) = String::from_utf8_lossy(input).parse::<Rate>() else { return false };
    for bucket in Bucket::new(rate, rate.count, 1).into_iter().chain([Bucket::fixed_window(rate)]) {
        let (meter, mut usage) = (Meter::Bucket(bucket), Usage::default());
        assert_eq!(meter.wait(&usage, NOW, 1), Span::ZERO);
        meter.charge(&mut usage, NOW, rate.count);
        assert_ne!(meter.wait(&usage, NOW, 1), Span::ZERO);
    }
    true
}

/// A path's normal form has nothing left to resolve. The input is a pattern, a line break and a path.
pub fn path(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (pattern, path) = text.split_once('\n').unwrap_or(("/", &text));
    let path = format!("/{path}");
    let Ok(readings) = Readings::of(&path) else { return false };
    assert!(readings.normal().split('/').all(|segment| segment != ".." && segment != "."));
    assert!(!readings.normal().contains("//"));
    if let Ok(pattern) = pattern.parse::<PathPattern>() {
        assert!(readings.iter().all(|reading| pattern.matches(reading, true) >= pattern.matches(reading, false)));
    }
    readings.climbs();
    true
}

/// An answer costs the same however its body is cut. The input is the size of the parts, in a byte, and the body.
pub fn cost(input: &[u8]) -> bool {
    let Some((&size, body)) = input.split_first() else { return false };
    let fields = FieldTree::new(&["usage.total_tokens".into(), "n".into()]);
    let mut states_cost = false;
    for content_type in ["application/json", "text/event-stream"] {
        let headers = HeaderMap::from_iter([(http::header::CONTENT_TYPE, HeaderValue::from_static(content_type))]);
        let read = |size| {
            let mut reader = CostReader::new(&fields, &headers);
            for part in body.chunks(size) {
                reader.read(&fields, part);
            }
            reader.finish();
            (reader.stated(), reader.cost(1, false))
        };
        let whole = read(usize::MAX);
        assert_eq!(read(usize::from(size % 16) + 1), whole);
        states_cost |= whole.0.is_some();
    }
    states_cost
}

/// Nothing that a client writes displaces the entry that a trusted proxy appends.
pub fn forwarded(input: &[u8]) -> bool {
    for (name, appended) in [("x-forwarded-for", ", 198.51.100.1"), ("forwarded", ", for=198.51.100.1")] {
        let trusted_proxies = parse_ranges("private").into_iter().flatten().collect();
        let policy =
            ClientPolicy { trusted_proxies, ip_header: http::HeaderName::from_static(name), ..ClientPolicy::default() };
        let client = |line: &[u8]| {
            let headers = HeaderMap::from_iter([(policy.ip_header.clone(), HeaderValue::from_bytes(line).ok()?)]);
            Some(policy.identify([10, 0, 0, 1].into(), &headers).address)
        };
        if client(input).is_none() {
            return false;
        }
        assert_eq!(client(&[input, appended.as_bytes()].concat()), Some([198, 51, 100, 1].into()));
    }
    true
}

/// Mending targets changes no byte of a header or body, and makes no request that was not sent.
/// The input is what a client sends, with a NUL wherever it pauses.
///
/// It is compared with the same input with every byte that might be mended made harmless. It counts
/// as accepted if a target was mended.
pub fn target(input: &[u8]) -> bool {
    fn harmless(bytes: &[u8]) -> Vec<u8> {
        bytes.iter().map(|&byte| if matches!(byte, b'"' | b'<' | b'>' | b'`' | 0x80..) { b'~' } else { byte }).collect()
    }
    let pieces: Vec<Vec<u8>> = input.split(|&byte| byte == 0).map(Vec::from).collect();
    let mended = requests_in(&pieces);
    let expected = requests_in(&pieces.iter().map(|piece| harmless(piece)).collect::<Vec<_>>());
    // Hyper does not read `close` in a value that is not ASCII, and so goes on where the other stops.
    let may_close = input.to_ascii_lowercase().windows(5).any(|word| word == b"close");
    assert!(mended.len() <= expected.len() || may_close);

    let fields = |request: &Request<Bytes>| {
        let fields = request.headers().iter().map(|(name, value)| (harmless(name.as_ref()), harmless(value.as_ref())));
        let mut fields: Vec<_> = fields.collect();
        fields.sort();
        fields
    };
    let decoded = |target: String| harmless(&percent_decode_str(&target).collect::<Vec<u8>>());
    let mut has_mended = false;
    for (mended, expected) in mended.iter().zip(&expected) {
        assert_eq!(harmless(mended.method().as_str().as_bytes()), expected.method().as_str().as_bytes());
        assert_eq!(decoded(mended.uri().to_string()), decoded(expected.uri().to_string()));
        assert_eq!(fields(mended), fields(expected));
        assert_eq!(harmless(mended.body()), *expected.body());
        has_mended |= mended.uri().to_string().len() > expected.uri().to_string().len();
    }
    has_mended
}

/// A log line is read or skipped, and the same whatever its line ending.
pub fn log_line(input: &[u8]) -> bool {
    let read = |line: &[u8]| LineReader::default().read(line).map(|line| (line.time, line.uri));
    let request = read(input);
    assert_eq!(request, read(&[input, b"\r\n"].concat()));
    request.is_some()
}

/// Whatever opens as a state file can be swept and saved, and opens again with the same keys.
/// The input is its items. It counts as accepted if it gives a key.
pub fn state(input: &[u8]) -> bool {
    let mut file = [STATE_HEADER, input].concat();
    file.extend(crc32fast::hash(&file).to_le_bytes());
    let [first, second] = [(); 2].map(|()| limiter_for_state());
    if store::restore_bytes(first.store(), &file, NOW).is_err() {
        return false;
    }
    first.sweep(1, NOW);
    assert!(store::restore_bytes(second.store(), &saved(&first), NOW).is_ok());
    let keys = |limiter: &Limiter| limiter.rules().iter().map(|rule| rule.table.keys()).sum::<usize>();
    assert_eq!(keys(&first), keys(&second));
    keys(&first) > 0
}

/// A limiter with a bucket and a window.
fn limiter_for_state() -> Limiter {
    let rules = "store.max_keys = 100\nrule.a.limit = '5/min'\nrule.b = { limit = '2/h', ban_for = '2h' }";
    Limiter::detached(Origin::Text(rules.into()).load_policy().expect("the rules are valid"))
}

fn saved(limiter: &Limiter) -> Vec<u8> {
    store::save_to_bytes(limiter.store(), NOW).expect("writing to a vector cannot fail")
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use futures_util::FutureExt;

    use super::*;
    use crate::{
        algorithm::HOUR,
        limiter::{Attempt, Claim, Stage},
    };

    const ROUNDS: usize = 3000;

    /// Pieces that mean something to one parser or another.
    const WORDS: [&[u8]; 24] = [
        b"/",
        b".",
        b"..",
        b"%2e",
        b"%2F",
        b";",
        b"\\",
        b"\\x",
        b"1",
        b"0.5",
        b"-",
        b"1e300",
        b" ",
        b" per ",
        b",",
        b"\"",
        b"for=",
        b"*",
        b"\n",
        b"\0",
        b"\x02",
        b"\xc3\xa9",
        b"99999999999999999999",
        b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
    ];

    /// Changes a few places anywhere in a valid input.
    fn mutate(valid: &[u8], random: &mut Rng) -> Vec<u8> {
        let mut input = valid.to_vec();
        for _ in 0..random.usize(1..=3) {
            let start = random.usize(..=input.len());
            let end = input.len().min(start + random.choice([0, 1, 1, 1, 2, 8]).unwrap());
            let replacement = match random.u8(..4) {
                0 => Vec::new(),
                1 => WORDS[random.usize(..WORDS.len())].to_vec(),
                _ => input[start..end].iter().map(|byte| byte ^ (1 << random.u8(..7))).collect(),
            };
            input.splice(start..end, replacement);
        }
        input
    }

    /// Tries mutations of each valid input. A good share must get to the parser's far end.
    fn check(property: fn(&[u8]) -> bool, valid_inputs: &[&[u8]]) {
        let mut random = Rng::with_seed(1);
        for valid in valid_inputs {
            assert!(property(valid), "{}", valid.escape_ascii());
            let mut accepted = 0;
            for _ in 0..ROUNDS {
                let input = mutate(valid, &mut random);
                let result = std::panic::catch_unwind(|| property(&input));
                let is_accepted = result.unwrap_or_else(|_| panic!("the input was {}", input.escape_ascii()));
                accepted += usize::from(is_accepted && input != *valid);
            }
            assert!(accepted > ROUNDS / 50, "{accepted} mutations of {}", valid.escape_ascii());
        }
    }

    #[test]
    fn rates() {
        check(rate, &[b"100000/15min", b"12.25 requests per 24 hours"]);
    }

    #[test]
    fn paths() {
        check(path, &[b"/a/**/*.css\nindex.php/a/../b;x=1//%2e%2e/c.css", b"/login$\nLogin.json"]);
    }

    #[test]
    fn forwarding_headers() {
        check(
            forwarded,
            &[b"192.0.2.1, [2001:db8::1]:443, 10.0.0.2", br#"for="[2001:db8::1]";proto=https, for=10.0.0.2"#],
        );
    }

    #[test]
    fn targets() {
        check(
            target,
            &[
                b"GET /a?[\"1\"] HTTP/1.1\r\nA: \"\r\n\r\n\0GET /\0<\xff\0> HTTP/1.1\r\n\r\nGET /< HTTP/1.1\r\n\r\n",
                b"POST /< HTTP/1.1\r\nContent-Length: 19\r\n\r\n\0GET /< HTTP/1.1\r\n\r\n\0\r\nGET /> HTTP/1.1\r\n\r\n",
                b"GET /` HTTP/1.1\r\n\r\nGET / HTTP/1.1\r\nA: \0GET /< HTTP/1.1\r\nB: \0<\r\n\r\n",
                b"PUT /< HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n9\r\n\0GET /< HT\r\n0\r\n\r\n\0GET /> HTTP/1.1\n\n",
                b"GET /< HTTP/1.1\n\n\0DELETE / HTTP/1.1\nContent-Length: 17\n\n\0GET /< HTTP/1.1\n\n\0GET / HTTP/1.1\n\n",
            ],
        );
    }

    #[test]
    fn costs() {
        check(
            cost,
            &[
                br#"0{"a":[{"n":"\"}"}],"usage":{"total_tokens":21},"n":1.5e1} {"message":{"n":2}}"#,
                b"3: ping\r\n\r\ndata: {\"a\":1}\n\nevent: b\ndata: {\"n\":\ndata: 5}\n\ndata: {}\n\ndata: [DONE]\n\ndata: x\n\n",
            ],
        );
    }

    #[test]
    fn log_lines() {
        check(
            log_line,
            &[
                br#"a.test 192.0.2.1, 10.0.0.1 - - [01/Feb/2025:12:00:00 +0000] "GET /a?b=\x41 HTTP/1.1" 200 5 "-" "a \"b\"" "192.0.2.2" rt=0.25"#,
                br#"{"ts":1740000009.5,"request":{"remote_ip":"192.0.2.1","method":"GET","host":"a","uri":"/","headers":{"A":["b"]}},"duration":2.5,"status":200}"#,
                br#"{"StartUTC":"2025-02-01T12:00:00Z","ClientHost":"192.0.2.1","RequestMethod":"GET","RequestPath":"/","DownstreamStatus":200,"Duration":2500,"request_A":"b"}"#,
                br#"{"time":"2025-02-01T12:00:00.5Z","client":"192.0.2.1","method":"GET","target":"/","status":200,"outcome":"held","held_us":5,"upstream_us":70,"total_us":90,"claims":[{"rule":"a","by":"ip","key":"5633e87dd3152a5b"}]}"#,
            ],
        );
    }

    #[test]
    fn state_files() {
        // Keys in the bucket and the window, a rule's ban, and an operator's.
        let limiter = limiter_for_state();
        for client in [1, 2, 2, 2] {
            let (head, ()) = http::Request::new(()).into_parts();
            let client = limiter.identify([192, 0, 2, client].into(), &head.headers);
            let facts = limiter.facts(&head.method, &head.uri, &head.headers, Some(client)).unwrap();
            let mut admission = limiter
                .admission(&facts, Stage::Arrival, || NOW, |claims, rule| Claim::add(claims, rule, &facts))
                .ok()
                .unwrap();
            admission.decide(Attempt::Only).now_or_never().unwrap();
        }
        limiter.store().ban("198.51.100.0/24".parse().unwrap(), HOUR, NOW).now_or_never().unwrap().unwrap();
        let file = saved(&limiter);
        check(state, &[&file[STATE_HEADER.len()..file.len() - size_of::<u32>()]]);
    }
}
