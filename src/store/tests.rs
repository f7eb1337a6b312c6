use std::{fs, os::unix::fs::symlink, thread};

use super::{snapshot::Unreadable, *};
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
    memory::decide(&[charge], OPEN, now)[0].status
}

#[test]
fn racing_threads_pass_exactly_the_limit_whatever_the_order_of_rules() {
    let (one, other) = (handle("a", 10, bucket("500/day", 500, 1)), handle("b", 10, bucket("900/day", 900, 1)));
    let passed: usize = thread::scope(|scope| {
        let race = |charges: [_; 2]| {
            scope.spawn(move || {
                (0..1000).filter(|_| OPEN.passes(&charges, &memory::decide(&charges, OPEN, START))).count()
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
        assert_eq!(handle.table.keys(), handle.table.shards().iter().map(|shard| shard.lock().len()).sum::<usize>());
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

/// A store with a bucket and a window, as the fixture has them.
fn two_rules() -> (Store, [TableHandle; 2]) {
    let handles = [
        handle("bucket", 100, bucket("10/day", 10, 1)),
        handle("window", 100, Meter::Window(Window { count: 5, period: DAY })),
    ];
    let store = Store::in_memory();
    store.set_tables(handles.iter().map(|handle| handle.table.clone()).collect());
    (store, handles)
}

fn saved_example() -> Vec<u8> {
    let (store, [bucket, window]) = two_rules();
    status(charge(&bucket, 1, 7), START);
    status(charge(&window, 2, 2), START);
    status(charge(&window, 3, 5), START);
    status(Charge { ban_for: Some(2 * DAY), ..charge(&window, 3, 1) }, START);
    store.bans.set("192.0.2.0/24".parse().unwrap(), Some(START + 3 * DAY), START);
    let mut bytes = Vec::new();
    save(&store, Purpose::Keeping, START, &mut bytes).unwrap();
    bytes
}

/// What is left of two keys, a rule's ban and an operator's, if the file is opened at `now`.
fn reopened(bytes: &[u8], now: Timestamp) -> (u64, u64, Option<Span>, Option<Span>) {
    let (store, [bucket, window]) = two_rules();
    restore(&store, bytes, now).unwrap();
    let of = |handle: &TableHandle, key| handle.balance(Key(key), now);
    (
        of(&bucket, 1).remaining,
        of(&window, 2).remaining,
        of(&window, 3).banned,
        store.ban_on([192, 0, 2, 9].into(), now),
    )
}

#[test]
fn state_opens_whole_and_time_spent_down_counts() {
    for bytes in [&saved_example(), &include_bytes!("fixtures/state-v1")[..]] {
        assert_eq!(reopened(bytes, START), (3, 3, Some(2 * DAY), Some(3 * DAY)));
        assert_eq!(reopened(bytes, START + 12 * HOUR), (8, 3, Some(36 * HOUR), Some(60 * HOUR)));
        assert_eq!(reopened(bytes, START - 30 * DAY), (3, 3, Some(2 * DAY), Some(3 * DAY)), "the clock was set back");
    }
}

#[test]
fn any_cut_or_flipped_byte_is_found() {
    let (bytes, (store, _handles)) = (saved_example(), two_rules());
    for at in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 1;
        assert_eq!(
            [&flipped[..], &bytes[..at]].map(|bad| restore(&store, bad, START)),
            [Err(Unreadable::Corrupt), Err(Unreadable::Corrupt)]
        );
    }
}

#[test]
fn a_save_that_fails_half_way_leaves_the_old_file_and_is_made_up_for() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    let (store, [bucket, _]) = two_rules();
    let file = StateFile::open(&path, &store, START).unwrap();
    status(charge(&bucket, 1, 1), START);
    file.save(&store, START);
    let good = fs::read(&path).unwrap();

    status(charge(&bucket, 1, 1), START);
    symlink("/dev/full", folder.path().join("state.new")).unwrap();
    file.save(&store, START);
    assert_eq!(fs::read(&path).unwrap(), good);
    assert!(!store.health().up);

    file.save(&store, START);
    assert_eq!(reopened(&fs::read(&path).unwrap(), START).0, 8);
    assert!(store.health().up);
    assert_eq!(store.health().errors, 1);
}

/// The figures for memory in the manual, and those that `check` gives, rest on these.
#[test]
fn a_key_takes_24_bytes_in_its_shard_and_at_most_64_more_if_it_is_boxed() {
    assert_eq!(size_of::<(Key, record::PackedRecord)>(), 24);
    assert!(size_of::<record::Record>() <= 64);
}

#[test]
fn what_is_counted_after_a_handover_reaches_the_new_owner_once() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    let (old, [old_bucket, old_window]) = two_rules();
    let (new, [new_bucket, new_window]) = two_rules();
    let file = StateFile::open(&path, &old, START).unwrap();
    status(charge(&old_bucket, 1, 2), START);
    file.lock().offer();
    let (handed_over, taken) = thread::scope(|scope| {
        let opening = scope.spawn(|| StateFile::open(&path, &new, START).unwrap());
        while !file.lock().is_asked_for() {
            thread::yield_now();
        }
        (file.hand_over(&old, START), opening.join().unwrap())
    });
    let remaining = || [new_bucket.balance(Key(1), START).remaining, new_window.balance(Key(2), START).remaining];
    assert_eq!(remaining(), [8, 5]);

    status(charge(&new_bucket, 1, 1), START);
    for _ in 0..2 {
        status(charge(&old_bucket, 1, 3), START);
        status(charge(&old_window, 2, 2), START);
        handed_over.send_late_counts(&old, START);
    }
    status(Charge { ban_for: Some(2 * DAY), ..charge(&old_window, 2, 2) }, START);
    for _ in 0..2 {
        taken.receive_late_counts(&new, START);
        assert_eq!(remaining(), [1, 1]);
    }
    handed_over.send_late_counts(&old, START);

    // What the new owner did not get to receive is there for the next.
    taken.save(&new, START);
    drop(taken);
    let (third, [_, third_window]) = two_rules();
    StateFile::open(&path, &third, START).unwrap();
    assert_eq!(third_window.balance(Key(2), START).banned, Some(2 * DAY));
}

#[test]
fn a_handover_under_load_neither_loses_nor_doubles_a_count() {
    let many = || {
        let handle = handle("a", 1000, bucket("10/day", 100_000, 1));
        let store = Store::in_memory();
        store.set_tables(vec![handle.table.clone()]);
        (store, handle)
    };
    let (old, old_handle) = many();
    let mut saved = Vec::new();
    let mut changes = Vec::new();
    thread::scope(|scope| {
        let load = scope.spawn(|| {
            for number in 0..200_000 {
                status(charge(&old_handle, number % 200, 1), START);
            }
        });
        while old_handle.table.keys() < 200 {
            thread::yield_now();
        }
        save(&old, Purpose::Handover, START, &mut saved).unwrap();
        while !load.is_finished() {
            changes.extend(snapshot::save_changes(&old, START).unwrap());
        }
    });
    changes.extend(snapshot::save_changes(&old, START).unwrap());

    let (new, new_handle) = many();
    restore(&new, &saved, START).unwrap();
    for batch in changes {
        snapshot::add(&new, &batch, START).unwrap();
    }
    for key in 0..200 {
        assert_eq!(new_handle.balance(Key(key), START).remaining, 99_000);
    }
}
