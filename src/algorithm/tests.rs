//! Each algorithm's promise, against a reference that keeps every request.

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

/// A whole number of days since 1970.
const START: Timestamp = Timestamp::after_epoch(Span::from_days(20_000));

fn rate(text: &str) -> Rate {
    text.parse().unwrap()
}

fn bucket(text: &str, size: u64, quantum: u64) -> Meter {
    Meter::Bucket(Bucket::new(rate(text), size, quantum).unwrap())
}

/// Offers requests of (gap, cost), and gives the (time, cost) of those that leave. On the way it
/// checks that every wait is true: long enough, and not a microsecond too long.
fn run(meter: Meter, max_wait: Span, requests: &[(Span, u64)]) -> Vec<(Timestamp, u64)> {
    let (mut usage, mut now, mut passed) = (Usage::default(), START, Vec::new());
    for &(gap, cost) in requests {
        now += gap;
        let cost = cost.min(meter.size());
        let wait = meter.wait(&usage, now, cost);
        assert_eq!(meter.wait(&usage, now + wait, cost), Span::ZERO);
        assert!(wait.is_zero() || !meter.wait(&usage, now + wait - MICROSECOND, cost).is_zero());
        if wait <= max_wait {
            meter.charge(&mut usage, now, cost);
            passed.push((now + wait, cost));
        }
        assert!(usage.log.len() <= 64);
    }
    passed
}

/// The (length, total cost) of every span from one passed request to a later one.
fn spans(passed: &[(Timestamp, u64)]) -> impl Iterator<Item = (Span, u64)> {
    (0..passed.len()).flat_map(move |first| {
        passed[first..].iter().scan(0, move |total, &(time, cost)| {
            *total += cost;
            Some((time - passed[first].0, *total))
        })
    })
}

/// The (time, cost) of the requests that a fixed window must pass.
fn fixed_window_reference(rate: Rate, requests: &[(Span, u64)]) -> Vec<(Timestamp, u64)> {
    let window_of = |time: Timestamp| time.since_epoch() / rate.period;
    let mut passed = Vec::new();
    let mut now = START;
    for &(gap, cost) in requests {
        now += gap;
        let cost = cost.min(rate.count);
        let in_window = passed.iter().filter(|&&(time, _)| window_of(time) == window_of(now));
        if in_window.map(|&(_, cost)| cost).sum::<u64>() + cost <= rate.count {
            passed.push((now, cost));
        }
    }
    passed
}

fn offsets_in_ms(passed: &[(Timestamp, u64)]) -> Vec<u64> {
    passed.iter().map(|(time, _)| (*time - START) / MILLISECOND).collect()
}

fn traffic() -> impl Strategy<Value = Vec<(Span, u64)>> {
    let gap = prop_oneof![8 => Just(0), 16 => 0..50_000_u64, 3 => 0..3_000_000_u64, 1 => Just((900 * DAY).as_micros())];
    prop::collection::vec((gap.prop_map(Span::from_micros), 1..4_u64), 1..250)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_bucket_passes_at_most_its_burst_and_its_rate(
        count in 1..200_u64, size in 1..20_u64, quantum in 1..5_u64, max_wait in 0..1_000_000_u64, requests in traffic(),
    ) {
        let quantum = quantum.min(size);
        let passed = run(bucket(&format!("{count}/s"), size, quantum), Span::from_micros(max_wait), &requests);
        let slack = if quantum > 1 { quantum } else { 0 };
        for (span, total) in spans(&passed) {
            // A turn is granted at the first whole microsecond that allows it.
            prop_assert!(u128::from(total) <= u128::from(size + slack) + u128::from(span.as_micros() + 1) * u128::from(count) / 1_000_000);
        }
    }

    #[test]
    fn a_leaky_bucket_never_bursts(interval in 1..500_u64, requests in traffic()) {
        let passed = run(bucket(&format!("1/{interval}ms"), 1, 1), 5 * SECOND, &requests);
        prop_assert!(passed.windows(2).all(|pair| pair[1].0 - pair[0].0 >= interval * MILLISECOND));
    }

    #[test]
    fn a_fixed_window_passes_exactly_what_fits_each_window(count in 3..90_u64, requests in traffic()) {
        let rate = Rate { count, period: SECOND };
        let passed = run(Meter::Bucket(Bucket::fixed_window(rate)), Span::ZERO, &requests);
        prop_assert_eq!(passed, fixed_window_reference(rate, &requests));
    }

    #[test]
    fn a_small_sliding_window_is_exact(count in 3..=64_u64, requests in traffic()) {
        let (mut now, mut expected) = (START, Vec::<(Timestamp, u64)>::new());
        for &(gap, cost) in &requests {
            now += gap;
            let spent: u64 = expected.iter().filter(|(time, _)| now - *time < SECOND).map(|(_, cost)| cost).sum();
            if spent + cost <= count {
                expected.push((now, cost));
            }
        }
        prop_assert_eq!(run(Meter::Window(Window { count, period: SECOND }), Span::ZERO, &requests), expected);
    }

    #[test]
    fn a_large_sliding_window_is_never_exceeded(count in 65..150_u64, requests in traffic()) {
        let passed = run(Meter::Window(Window { count, period: 3 * SECOND }), Span::ZERO, &requests);
        prop_assert!(spans(&passed).all(|(span, total)| span >= 3 * SECOND || total <= count));
    }

    #[test]
    fn extreme_numbers_work_or_are_refused(
        text in prop::sample::select(&["1/365day", "1/3650day", "1_000_000_000/s", "1_000_000_007/day", "7/1ms"][..]),
        size in prop::sample::select(&[1, 1000, 1_000_000_000, 5_000_000_000_000_000, u64::MAX][..]),
        quantum in prop::sample::select(&[1, 2, 1000][..]),
        mut requests in traffic(),
    ) {
        let Rate { count, period } = rate(text);
        // Every eighth request comes three quarters of an interval later, whatever the scale of the rate.
        for (gap, _) in requests.iter_mut().step_by(8).take(12) {
            *gap = *gap + Span::from_micros(period.as_micros() / count / 4 * 3);
        }
        let quantum = quantum.min(size);
        let bucket = Bucket::new(rate(text), size, quantum);
        prop_assert!(bucket.is_ok() || size > 1, "each of these rates works with some burst");
        if let Ok(bucket) = bucket {
            // The reference counts tokens in parts of 1/period, so that it never rounds.
            let token = u128::from(period.as_micros());
            let full = u128::from(size) * token;
            // Tokens that come several at a time can be a quantum early or late.
            let slack = if quantum > 1 { u128::from(quantum) * token } else { 0 };
            let mut passed = run(Meter::Bucket(bucket), Span::ZERO, &requests).into_iter().peekable();
            // An interval is rounded up by less than one in a thousand, so what is spent lies between these.
            let (mut least_spent, mut most_spent) = (0_u128, 0_u128);
            let mut now = START;
            for &(gap, cost) in &requests {
                now += gap;
                let returned = u128::from(gap.as_micros()) * u128::from(count);
                least_spent = least_spent.saturating_sub(returned);
                most_spent = most_spent.saturating_sub(returned - returned / 1000);
                let cost = cost.min(size);
                let price = u128::from(cost) * token;
                if passed.next_if_eq(&(now, cost)).is_some() {
                    prop_assert!(least_spent + price <= full + slack, "more passed than the rate allows");
                    least_spent += price;
                    most_spent += price;
                } else {
                    prop_assert!(most_spent + price + slack > full, "a request that fits was refused");
                }
            }
        }
        let passed = run(Meter::Bucket(Bucket::fixed_window(rate(text))), Span::ZERO, &requests);
        prop_assert_eq!(passed, fixed_window_reference(rate(text), &requests));
    }
}

#[test]
fn the_extremes_that_people_use_are_accepted() {
    assert!(Bucket::new(rate("1/365day"), 1, 1).is_ok());
    assert!(Bucket::new(rate("1_000_000_000/s"), 1_000_000_000, 1).is_ok());
    assert!(Bucket::new(rate("10/s"), 5_000_000_000_000_000, 1).is_err());
}

#[test]
fn held_requests_leave_at_their_turns() {
    let five = [(Span::ZERO, 1); 5];
    assert_eq!(offsets_in_ms(&run(bucket("1/200ms", 1, 1), SECOND, &five)), [0, 200, 400, 600, 800]);
    assert_eq!(offsets_in_ms(&run(bucket("1/200ms", 3, 1), SECOND, &five)), [0, 0, 0, 200, 400]);
}

#[test]
fn a_quantum_arrives_whole() {
    let passed = run(bucket("10/s", 10, 5), 600 * MILLISECOND, &[(Span::ZERO, 1); 20]);
    assert_eq!(offsets_in_ms(&passed), [[0; 10].as_slice(), &[500; 5]].concat());
}

#[test]
fn a_pause_returns_only_what_the_rate_allows() {
    let bursts: Vec<_> =
        (0..700).map(|n| (if n > 0 && n % 100 == 0 { 2500 * MILLISECOND } else { Span::ZERO }, 1)).collect();
    assert_eq!(run(bucket("100/min", 100, 1), Span::ZERO, &bursts).len(), 125);
}

#[test]
fn debt_stops_at_ten_periods() {
    let (meter, mut usage) = (bucket("10/min", 10, 1), Usage::default());
    meter.settle(&mut usage, START, u64::MAX);
    assert_eq!(meter.wait(&usage, START, 0), 10 * MINUTE);
}

#[test]
fn what_was_spent_carries_over_to_new_numbers() {
    let (old, new, mut usage) = (bucket("10/min", 10, 1), bucket("100/h", 100, 1), Usage::default());
    old.charge(&mut usage, START, 10);
    new.carry(&old, &mut usage, START + 12 * SECOND);
    assert_eq!(new.remaining(&usage, START + 12 * SECOND), 92);
}
