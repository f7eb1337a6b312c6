use std::{future::poll_fn, time::Duration};

use futures_util::{FutureExt, future::join_all};
use tokio::time::{Instant, sleep, timeout};

use super::*;
use crate::algorithm::{HOUR, MILLISECOND, SECOND};

const MB: u64 = 1_000_000;

fn per_second(bytes: u64) -> Bandwidth {
    Bandwidth { bytes, period: SECOND, burst: 100 * MILLISECOND }
}

struct Rule {
    table: Arc<BandwidthTable>,
    clock: Clock,
}

impl Rule {
    fn new(bandwidth: Bandwidth) -> Self {
        Self { table: BandwidthTable::new(bandwidth).into(), clock: Clock::start() }
    }

    fn pacer(&self, key: u64, direction: Direction, transfer: Transfer) -> Pacer {
        Pacer::new([self.table.share(Key(key))].into(), direction, transfer, self.clock)
    }

    fn download(&self, key: u64) -> Pacer {
        self.pacer(key, Direction::ToClient, Transfer::Body)
    }
}

/// Sends `size` bytes, and gives the length of each part.
async fn send(pacer: &mut Pacer, size: usize) -> Vec<usize> {
    let mut parts = Vec::new();
    pacer.put(vec![0; size].into());
    while !pacer.is_empty() {
        parts.push(poll_fn(|cx| pacer.poll_part(cx)).await.len());
    }
    parts
}

/// The bytes that pass in `seconds`, from frames of `size`.
async fn stream(mut pacer: Pacer, size: usize, seconds: u64) -> u64 {
    let mut passed = 0;
    let forever = async {
        loop {
            send(&mut pacer, size).await;
            passed += size as u64;
            tokio::task::yield_now().await;
        }
    };
    let _: Result<(), _> = timeout(Duration::from_secs(seconds), forever).await;
    passed
}

#[track_caller]
fn assert_near(bytes: u64, expected: u64, percent: u64) {
    assert!(bytes.abs_diff(expected) * 100 <= expected * percent, "{bytes} is not within {percent}% of {expected}");
}

#[tokio::test(start_paused = true)]
async fn a_keys_transfers_share_its_speed_evenly_whatever_their_frames() {
    let rule = Rule::new(per_second(MB));
    let sizes = [57_000, 57_000, 16_383, 16_383, 16_383, 8_000, 8_000, 4_000, 1_000, 300];
    let passed = join_all(sizes.map(|size| stream(rule.download(1), size, 30))).await;
    assert!(passed.iter().sum::<u64>() <= 30 * MB + MB / 10);
    assert_near(passed.iter().sum(), 30 * MB, 1);
    for bytes in passed {
        assert_near(bytes, 3 * MB, 4);
    }
}

#[tokio::test(start_paused = true)]
async fn timers_that_come_due_together_take_nothing_from_the_speed() {
    for burst in [4, 100, 5000] {
        let rule = Rule::new(Bandwidth { burst: burst * MILLISECOND, ..per_second(10 * MB) });
        assert_near(stream(rule.download(1), 57_000, 5).await, 50 * MB + burst * MB / 100, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn keys_and_directions_are_apart_and_the_slower_of_two_rules_decides() {
    let rule = Rule::new(per_second(MB));
    let pacers = [rule.download(1), rule.download(2), rule.pacer(1, Direction::ToApp, Transfer::Body)];
    for bytes in join_all(pacers.map(|pacer| stream(pacer, 16_000, 10))).await {
        assert_near(bytes, 10 * MB, 2);
    }

    let slower = Rule::new(per_second(MB / 50));
    for order in [[&rule, &slower], [&slower, &rule]] {
        let shares = order.iter().map(|rule| rule.table.share(Key(3))).collect();
        let pacer = Pacer::new(shares, Direction::ToClient, Transfer::Body, rule.clock);
        assert_near(stream(pacer, 16_000, 100).await, 2 * MB, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_small_page_waits_at_most_half_a_round_behind_downloads_and_many_do_not_starve_one() {
    let rule = Rule::new(per_second(MB));
    let page = async {
        sleep(Duration::from_millis(2020)).await;
        let started = Instant::now();
        send(&mut rule.download(1), 2000).await;
        started.elapsed()
    };
    let (_, took) = tokio::join!(join_all([(); 200].map(|()| stream(rule.download(1), 57_000, 3))), page);
    assert!(took < Duration::from_millis(550), "{took:?}");

    let pages = || async {
        loop {
            send(&mut rule.download(2), 5000).await;
        }
    };
    let flood = timeout(Duration::from_secs(10), join_all([(); 4].map(|()| pages())));
    let (passed, _): (_, Result<Vec<()>, _>) = tokio::join!(stream(rule.download(2), 57_000, 10), flood);
    assert!(passed > MB, "{passed}");
}

#[tokio::test(start_paused = true)]
async fn transfers_that_leave_or_step_aside_hold_nobody_up_and_waste_nothing() {
    let rule = Rule::new(per_second(MB / 10));
    let mut waiting: Vec<_> = (0..100).map(|_| rule.download(1)).collect();
    for pacer in &mut waiting {
        assert_eq!(send(pacer, 50_000).now_or_never(), None);
    }
    let others = async {
        sleep(Duration::from_millis(10)).await;
        waiting.truncate(50);
        waiting.iter_mut().for_each(Pacer::step_aside);
    };
    assert_near(tokio::join!(stream(rule.download(1), 10_000, 10), others).0, MB, 2);
}

#[tokio::test(start_paused = true)]
async fn a_burst_passes_at_once_and_a_new_connection_gets_no_new_one() {
    let rule = Rule::new(Bandwidth { burst: 100 * SECOND, ..per_second(1000) });
    assert_eq!(send(&mut rule.download(1), 100_000).now_or_never(), Some(vec![100_000]));
    rule.table.sweep(10, rule.clock.now());
    assert_eq!(send(&mut rule.download(1), 10).now_or_never(), None);

    for key in 2..50 {
        send(&mut rule.download(key), 1000).await;
    }
    let _open = rule.download(50);
    rule.table.sweep(10, rule.clock.now());
    assert_eq!(rule.table.len(), 11);
    rule.table.sweep(10, rule.clock.now() + 101 * SECOND);
    assert_eq!(rule.table.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_websocket_gets_small_parts_and_the_lowest_speed_still_moves() {
    let parts = send(&mut Rule::new(per_second(2000)).pacer(1, Direction::ToApp, Transfer::WebSocket), 16_000).await;
    assert_eq!(parts[0], 200);
    assert!(parts[1..].iter().all(|&part| part < 50), "{parts:?}");

    let started = Instant::now();
    assert_eq!(send(&mut Rule::new(per_second(1)).download(1), 3).await, [1, 1, 1]);
    // Three seconds less the burst, and one tick of the timer.
    assert_eq!(started.elapsed().as_millis(), 2925);
}

#[tokio::test(start_paused = true)]
async fn a_new_speed_applies_at_once_to_open_transfers_and_new_ones() {
    for before in [Bandwidth { period: HOUR, ..per_second(1) }, per_second(10 * MB)] {
        let rule = Rule::new(before);
        tokio::spawn(stream(rule.download(1), 16_000, 20));
        sleep(Duration::from_millis(100)).await;
        rule.table.reconfigure(per_second(MB));
        assert_near(stream(rule.download(1), 16_000, 10).await, 5 * MB, 3);
    }
}
