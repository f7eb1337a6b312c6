mod files;

use std::thread;

use super::{handle::Counted, record::Record, *};
use crate::algorithm::{Bucket, DAY, HOUR, MICROSECOND, MINUTE, Meter, SECOND, Window};

pub const START: Timestamp = Timestamp::after_epoch(Span::from_days(20_000));
const OPEN: Terms = Terms { may_pass: true, may_hold: true };

pub fn bucket(rate: &str, size: u64, quantum: u64) -> Meter {
    Meter::Bucket(Bucket::new(rate.parse().unwrap(), size, quantum).unwrap())
}

fn handle(name: &str, max_keys: usize, meter: Meter) -> TableHandle {
    TableHandle::new(&Arc::new(Table::new(name, "test", max_keys)), "", meter)
}

pub fn charge(handle: &TableHandle, key: u64, cost: u64) -> Charge<'_> {
    let mode = Mode::Take { max_wait: Span::ZERO };
    Charge { handle, key: Key(key), cost, mode, ban_for: None, dry_run: false, shared_key: false }
}

fn status(charge: Charge<'_>, now: Timestamp) -> CheckStatus {
    memory::decide(&[charge], OPEN, Counted::OnlyHere, now)[0].status
}

#[test]
fn racing_threads_pass_exactly_the_limit_whatever_the_order_of_rules() {
    let (one, other) = (handle("a", 10, bucket("500/day", 500, 1)), handle("b", 10, bucket("900/day", 900, 1)));
    let passed: usize = thread::scope(|scope| {
        let race = |charges: [_; 2]| {
            scope.spawn(move || {
                (0..1000)
                    .filter(|_| OPEN.passes(&charges, &memory::decide(&charges, OPEN, Counted::OnlyHere, START)))
                    .count()
            })
        };
        let (a, b) = (charge(&one, 1, 1), charge(&other, 1, 1));
        [[a, b], [b, a], [a, b], [b, a]].map(race).map(|racer| racer.join().unwrap()).iter().sum()
    });
    assert_eq!((passed, other.balance(Key(1), START).remaining), (500, 400));
}

#[test]
fn a_flood_of_keys_pushes_out_neither_the_refused_nor_the_heavy() {
    for max_keys in [8, 5000] {
        let handle = handle("a", max_keys, bucket("10/day", 10, 1));
        assert_eq!(
            [10, 1].map(|cost| status(charge(&handle, 1, cost), START)),
            [CheckStatus::Pass, CheckStatus::Exhausted]
        );
        status(charge(&handle, 2, 9), START);
        for key in 3..10 * max_keys as u64 {
            status(charge(&handle, key, 1), START + key * MICROSECOND);
            assert!(handle.table.keys() <= max_keys);
        }
        assert_eq!([1, 2].map(|key| handle.balance(Key(key), START + MINUTE).remaining), [0, 1]);
        assert_eq!(
            handle.table.keys(),
            handle.table.shards().iter().map(|shard| shard.lock().records.len()).sum::<usize>()
        );
        assert!(handle.table.evictions() > 0);
    }
}

#[test]
fn refused_keys_cannot_fill_the_table() {
    let handle = handle("a", 100, bucket("2/day", 2, 1));
    for key in 0..1000 {
        assert_eq!(
            [2, 1].map(|cost| status(charge(&handle, key, cost), START)),
            [CheckStatus::Pass, CheckStatus::Exhausted]
        );
    }
    (1000..1020).for_each(|key| assert_eq!(status(charge(&handle, key, 1), START), CheckStatus::Pass));
    assert!((1000..1020).all(|key| handle.balance(Key(key), START).remaining == 1));
}

#[test]
fn a_sweep_forgets_a_key_only_once_it_is_fresh() {
    let handle = handle("a", 100, bucket("2/min", 2, 1));
    status(charge(&handle, 1, 1), START);
    status(charge(&handle, 2, 2), START);
    status(Charge { ban_for: Some(HOUR), ..charge(&handle, 2, 1) }, START);
    let keys_after = |span| {
        handle.table.sweep(1, START + span);
        handle.table.keys()
    };
    assert_eq!([30 * SECOND - MICROSECOND, 30 * SECOND, HOUR - MICROSECOND, HOUR].map(keys_after), [2, 1, 1, 0]);
}

/// The figures for memory in the manual, and those that `check` gives, rest on these.
#[test]
fn a_key_takes_24_bytes_in_its_shard_and_at_most_64_more_if_it_is_boxed() {
    assert_eq!(size_of::<(Key, record::PackedRecord)>(), 24);
    assert!(size_of::<Record>() <= 64);
}

fn fixed(rate: &str) -> Meter {
    Meter::Bucket(Bucket::fixed_window(rate.parse().unwrap()))
}

#[test]
fn a_thread_that_read_the_clock_before_a_windows_edge_passes_after_one_that_read_it_later() {
    for meter in [fixed("10/day"), bucket("10/day", 10, 10)] {
        let handle = handle("a", 10, meter);
        let banning = Charge { ban_for: Some(HOUR), ..charge(&handle, 1, 1) };
        assert_eq!([START, START - MICROSECOND].map(|now| status(banning, now)), [CheckStatus::Pass; 2]);
        assert_eq!(handle.balance(Key(1), START).remaining, 8);
    }
}

#[test]
fn several_keys_of_one_table_are_charged_together_even_in_one_shard() {
    // There are more keys than shards.
    let handle = handle("a", 100, bucket("2/day", 2, 1));
    let charges: Vec<_> = (0..40).map(|key| charge(&handle, key, 1)).collect();
    let passes = || OPEN.passes(&charges, &memory::decide(&charges, OPEN, Counted::OnlyHere, START));
    status(charges[7], START);
    assert_eq!([passes(), passes()], [true, false]);
    assert_eq!([6, 7].map(|key| handle.balance(Key(key), START).remaining), [1, 0]);
}

#[test]
fn a_step_of_the_wall_clock_refills_nothing_and_moves_only_the_calendar() {
    let noon = START + 12 * HOUR;
    for (wall, until_midnight) in [(noon + 9 * HOUR, 3 * HOUR), (noon - 13 * HOUR, HOUR), (noon - 400 * DAY, 12 * HOUR)]
    {
        let handles = [fixed("4/day"), bucket("4/day", 4, 1), Meter::Window(Window { count: 4, period: DAY })]
            .map(|meter| handle("a", 10, meter));
        let store = Store::in_memory();
        store.set_tables(handles.iter().map(|handle| handle.table.clone()).collect(), noon);
        for handle in &handles {
            status(charge(handle, 1, 3), noon);
            status(Charge { ban_for: Some(2 * DAY), ..charge(handle, 2, 5) }, noon);
        }
        store.set_step(Offset::between(noon, wall), noon);
        for (handle, reset) in handles.iter().zip([until_midnight, 18 * HOUR, DAY]) {
            let balance = handle.balance(Key(1), noon);
            assert_eq!((balance.remaining, balance.reset), (1, reset));
            assert_eq!(handle.balance(Key(2), noon + HOUR).banned, Some(47 * HOUR));
            assert_eq!(
                [(); 2].map(|()| status(charge(handle, 1, 1), noon)),
                [CheckStatus::Pass, CheckStatus::Exhausted]
            );
        }
    }
}

#[test]
fn a_step_into_the_next_day_ends_only_a_fixed_window() {
    for (meter, remaining) in [(fixed("4/day"), 4), (bucket("4/day", 4, 4), 0), (bucket("4/day", 4, 1), 0)] {
        let handle = handle("a", 10, meter);
        status(charge(&handle, 1, 4), START);
        handle.table.set_step(Offset::between(START, START + 30 * HOUR), START);
        assert_eq!(handle.balance(Key(1), START).remaining, remaining);
    }
}
