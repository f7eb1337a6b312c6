//! The state file and its journal.

use std::{
    cell::Cell,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

use super::*;
use crate::store::format::Unreadable;

/// A store with a bucket and a window, as the fixtures have them.
fn two_rules() -> (Store, [TableHandle; 2]) {
    let handles = [
        handle("bucket", 100_000, bucket("10/day", 10, 1)),
        handle("window", 100_000, Meter::Window(Window { count: 5, period: DAY })),
    ];
    let store = Store::in_memory();
    store.set_tables(handles.iter().map(|handle| handle.table.clone()).collect(), START);
    (store, handles)
}

/// Those rules on a state file.
struct Node {
    store: Store,
    bucket: TableHandle,
    window: TableHandle,
    file: StateFile,
}

impl Node {
    fn open(path: &Path, now: Timestamp) -> Self {
        let (store, [bucket, window]) = two_rules();
        Self { file: StateFile::open(path, &store, now).unwrap(), store, bucket, window }
    }

    /// One whose state file is so long that a few changes do not have it rewritten.
    fn with_many_keys(path: &Path) -> Self {
        let mut node = Self::open(path, START);
        for key in 1000..3000 {
            node.spend(key, 1);
        }
        node.save(START);
        node
    }

    fn spend(&self, key: u64, cost: u64) {
        assert_eq!(status(charge(&self.bucket, key, cost), START), CheckStatus::Pass);
    }

    fn left(&self, key: u64) -> u64 {
        self.bucket.balance(Key(key), START).remaining
    }

    fn save(&mut self, now: Timestamp) {
        self.file.save(&self.store, &|| now);
    }

    /// Makes what the fixtures have. `between` is called halfway.
    fn fill(&mut self, between: impl FnOnce(&mut Self)) {
        self.spend(1, 4);
        status(charge(&self.window, 3, 5), START);
        self.store.bans.set("198.51.100.0/24".parse().unwrap(), Some(START + DAY), START);
        between(self);
        self.spend(1, 3);
        status(charge(&self.window, 2, 2), START);
        status(Charge { ban_for: Some(2 * DAY), ..charge(&self.window, 3, 1) }, START);
        self.store.bans.set("192.0.2.0/24".parse().unwrap(), Some(START + 3 * DAY), START);
        self.store.bans.set("198.51.100.0/24".parse().unwrap(), None, START);
    }

    /// What is left of two keys, a rule's ban and an operator's.
    fn summary(&self, now: Timestamp) -> (u64, u64, Option<Span>, Option<Span>) {
        assert_eq!(self.store.bans(now).len(), 1);
        let of = |handle: &TableHandle, key| handle.balance(Key(key), now);
        let ban = self.store.ban_on([192, 0, 2, 9].into(), now);
        (of(&self.bucket, 1).remaining, of(&self.window, 2).remaining, of(&self.window, 3).banned, ban)
    }
}

fn paths() -> (TempDir, PathBuf, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let (state, journal) = (folder.path().join("state"), folder.path().join("state.journal"));
    (folder, state, journal)
}

/// A state file and its journal, as a crash leaves them.
fn saved_example() -> [Vec<u8>; 2] {
    let (_folder, state, journal) = paths();
    let mut node = Node::open(&state, START);
    node.fill(|node| node.save(START));
    node.save(START);
    [state, journal].map(|path| fs::read(path).unwrap())
}

#[test]
fn each_format_opens_whole_and_time_spent_down_counts() {
    let version_1 = [include_bytes!("../fixtures/state-v1").to_vec(), Vec::new()];
    let version_2 = [&include_bytes!("../fixtures/state-v2")[..], include_bytes!("../fixtures/state-v2.journal")];
    for files in [saved_example(), version_1, version_2.map(Vec::from)] {
        let reopened = |now| {
            let (_folder, state, journal) = paths();
            fs::write(&state, &files[0]).unwrap();
            fs::write(&journal, &files[1]).unwrap();
            Node::open(&state, now).summary(now)
        };
        assert_eq!(reopened(START), (3, 3, Some(2 * DAY), Some(3 * DAY)));
        assert_eq!(reopened(START + 12 * HOUR), (8, 3, Some(36 * HOUR), Some(60 * HOUR)));
        assert_eq!(reopened(START - 30 * DAY), (3, 3, Some(2 * DAY), Some(3 * DAY)), "the clock was set back");
    }
}

#[test]
fn members_and_the_secret_open_whole_and_time_spent_down_counts() {
    let members = [Member::Network("192.0.2.1/32".parse().unwrap()), Member::Key(Key(7))];
    let open = || {
        let set = Arc::new(ExpiringSet::new("test".into(), WhenFull::Refuse));
        set.set_capacity(10);
        let store = Store::in_memory();
        store.set_sets(vec![set.clone()]);
        (store, set)
    };
    let (store, set) = open();
    store.secret.restore(b"secret");
    set.set(members[0], HOUR, START);
    set.set(members[1], DAY, START);
    for file in [&save_to_bytes(&store, START).unwrap()[..], include_bytes!("../fixtures/state-v3")] {
        for (now, expected) in [(START, [Some(HOUR), Some(DAY)]), (START + 2 * HOUR, [None, Some(22 * HOUR)])] {
            let (store, set) = open();
            store.make_secret();
            restore_bytes(&store, file, now).unwrap();
            assert_eq!(members.map(|member| set.remaining(member, now)), expected);
            assert_eq!(store.secret().as_ref().unwrap().bytes, b"secret");
        }
    }
}

#[test]
fn a_file_of_the_first_format_gets_a_journal_and_is_of_the_present_one_after_a_stop() {
    let (_folder, state, journal) = paths();
    fs::write(&state, include_bytes!("../fixtures/state-v1")).unwrap();
    let mut node = Node::open(&state, START);
    node.spend(1, 1);
    node.save(START);
    drop(node);
    let node = Node::open(&state, START);
    node.file.close(&node.store, &|| START);
    assert_eq!(fs::read(&state).unwrap()[8], 3);
    assert!(!journal.exists());
    assert_eq!(Node::open(&state, START).summary(START), (2, 3, Some(2 * DAY), Some(3 * DAY)));
}

#[test]
fn a_file_is_loaded_into_the_shards_that_it_was_saved_from() {
    let (_folder, state, _) = paths();
    let sizes =
        |node: Node| node.bucket.table.shards().iter().map(|shard| shard.lock().records.len()).collect::<Vec<_>>();
    assert_eq!(sizes(Node::with_many_keys(&state)), sizes(Node::open(&state, START)));
}

#[test]
fn any_cut_or_flipped_byte_is_found() {
    let [bytes, _] = saved_example();
    let (store, _handles) = two_rules();
    for at in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 1;
        for bad in [&flipped[..], &bytes[..at]] {
            assert!(matches!(restore_bytes(&store, bad, START), Err(Unreadable::Corrupt)));
        }
    }
}

#[test]
fn a_save_writes_what_has_changed_until_that_is_as_much_as_all() {
    let (_folder, state, journal) = paths();
    let mut node = Node::with_many_keys(&state);
    let whole = fs::read(&state).unwrap();
    node.spend(1, 10);
    status(charge(&node.bucket, 1, 1), START);
    node.save(START + MINUTE);
    let length = fs::metadata(&journal).unwrap().len();
    assert!(length < 150, "{length}");

    // Neither a quiet second nor a key that is refused again is a change.
    status(charge(&node.bucket, 1, 1), START);
    node.save(START + MINUTE);
    assert_eq!(fs::metadata(&journal).unwrap().len(), length);
    assert_eq!(fs::read(&state).unwrap(), whole);

    for key in 1000..3000 {
        node.spend(key, 1);
    }
    node.save(START + MINUTE);
    assert!(!journal.exists());
    drop(node);
    assert_eq!([1, 1000].map(|key| Node::open(&state, START + MINUTE).left(key)), [0, 8]);
}

#[test]
fn a_torn_end_or_a_damaged_batch_loses_only_itself() {
    let (_folder, state, journal) = paths();
    let mut node = Node::with_many_keys(&state);
    let mut ends = Vec::new();
    for key in [1, 2, 3] {
        node.spend(key, 1);
        node.save(START);
        ends.push(fs::metadata(&journal).unwrap().len() as usize);
    }
    drop(node);
    let bytes = fs::read(&journal).unwrap();
    let mut damaged = bytes.clone();
    damaged[ends[0] + 20] ^= 1;
    let zeroed = [&bytes[..ends[1]], &[0; 4096]].concat();
    let cuts = [ends[1] + 1, ends[1] + 4, ends[2] - 1].map(|length| (&bytes[..length], [9, 9, 10]));
    for (bytes, expected) in cuts.into_iter().chain([(&zeroed[..], [9, 9, 10]), (&damaged, [9, 10, 9])]) {
        fs::write(&journal, bytes).unwrap();
        let mut node = Node::open(&state, START);
        assert_eq!([1, 2, 3].map(|key| node.left(key)), expected);
        node.spend(4, 1);
        node.save(START);
        drop(node);
        assert_eq!(Node::open(&state, START).left(4), 9, "what comes after it is kept");
    }
}

#[test]
fn a_crash_at_any_point_of_a_rewrite_loses_nothing_that_was_counted_a_second_before() {
    let (_folder, state, journal) = paths();
    let mut node = Node::with_many_keys(&state);
    node.store.needs_rewrite.store(true, Relaxed);
    // Each look at the clock takes a second, in which one key is counted and the files are copied.
    let looks = Cell::new(0);
    let copies = Mutex::new(Vec::new());
    let copy = || copies.lock().push((looks.get(), [&state, &journal].map(|path| fs::read(path).unwrap_or_default())));
    node.file.save(&node.store, &|| {
        copy();
        looks.update(|count| count + 1);
        status(charge(&node.bucket, looks.get(), 1), START);
        START + looks.get() * SECOND
    });
    copy();
    let mut copies = copies.into_inner();
    assert!(copies.len() > 30);
    // A crash can also come between the two renames.
    let [.., (looks, [_, old_journal]), _, (_, [new_state, _])] = &copies[..] else { panic!() };
    copies.push((*looks, [new_state.clone(), old_journal.clone()]));
    for (looks, files) in copies {
        let (_folder, state, journal) = paths();
        fs::write(&state, &files[0]).unwrap();
        fs::write(&journal, &files[1]).unwrap();
        let node = Node::open(&state, START + HOUR);
        assert!((1..looks.saturating_sub(3)).chain(1000..3000).all(|key| node.left(key) == 9), "{looks}");
    }
}

#[test]
fn a_reset_and_a_dropped_rule_outlive_a_crash_and_a_journal_dies_with_its_file() {
    let (_folder, state, _) = paths();
    let mut node = Node::with_many_keys(&state);
    node.bucket.table.reset(Key(1000));
    node.spend(1, 1);
    status(charge(&node.window, 1, 1), START);
    node.save(START);
    drop(node);
    let mut node = Node::open(&state, START);
    assert_eq!([1000, 1001, 1].map(|key| node.left(key)), [10, 9, 9]);

    node.store.set_tables(vec![node.bucket.table.clone()], START);
    node.save(START);
    node.spend(2, 1);
    node.save(START);
    drop(node);
    assert_eq!(Node::open(&state, START).window.table.keys(), 0);

    fs::write(&state, &saved_example()[0]).unwrap();
    assert_eq!(Node::open(&state, START).left(2), 10);
}

#[test]
fn files_that_are_removed_meanwhile_are_written_again() {
    for name in ["state", "state.journal"] {
        let (folder, state, _) = paths();
        let mut node = Node::with_many_keys(&state);
        node.spend(1, 1);
        node.save(START);
        fs::remove_file(folder.path().join(name)).unwrap();
        node.save(START);
        drop(node);
        assert_eq!([1, 1000].map(|key| Node::open(&state, START).left(key)), [9, 9], "{name}");
    }
}

#[test]
fn the_files_follow_a_step_of_the_wall_clock() {
    for wall in [START + 30 * DAY, START - 30 * DAY] {
        let (_folder, state, _) = paths();
        let mut node = Node::with_many_keys(&state);
        node.fill(|node| {
            node.save(START);
            node.store.set_step(Offset::between(START, wall), START);
            node.save(START);
        });
        node.save(START);
        drop(node);
        assert_eq!(Node::open(&state, wall + HOUR).summary(wall + HOUR), (3, 3, Some(47 * HOUR), Some(71 * HOUR)));
    }
}

#[test]
fn a_save_that_fails_half_way_leaves_the_old_file_and_is_made_up_for() {
    for full in [&["state.journal"][..], &["state.new"], &["state.journal", "state.new"]] {
        let (folder, state, _) = paths();
        let mut node = Node::with_many_keys(&state);
        for name in full {
            symlink("/dev/full", folder.path().join(name)).unwrap();
        }
        let good = fs::read(&state).unwrap();
        node.spend(1, 1);
        node.store.needs_rewrite.store(true, Relaxed);
        node.save(START + MINUTE);
        assert_eq!(fs::read(&state).unwrap() == good, full.contains(&"state.new"));
        assert!(!node.store.health().up);

        node.spend(2, 1);
        node.save(START + 2 * MINUTE);
        node.save(START + 3 * MINUTE);
        assert!(node.store.health().up, "{full:?}");
        drop(node);
        assert_eq!([1, 2].map(|key| Node::open(&state, START + 3 * MINUTE).left(key)), [9, 9], "{full:?}");
    }
}

#[test]
fn what_is_counted_after_a_handover_reaches_the_new_owner_once() {
    let (_folder, state, _) = paths();
    let old = Node::open(&state, START);
    old.spend(1, 2);
    old.file.lock().offer();
    let (handed_over, mut new) = thread::scope(|scope| {
        let opening = scope.spawn(|| Node::open(&state, START));
        while !old.file.lock().is_asked_for() {
            thread::yield_now();
        }
        (old.file.hand_over(&old.store, &|| START), opening.join().unwrap())
    });
    let remaining = |node: &Node| [node.left(1), node.window.balance(Key(2), START).remaining];
    assert_eq!(remaining(&new), [8, 5]);

    new.spend(1, 1);
    for _ in 0..2 {
        status(charge(&old.bucket, 1, 3), START);
        status(charge(&old.window, 2, 2), START);
        handed_over.send_late_counts(&old.store, START);
    }
    status(Charge { ban_for: Some(2 * DAY), ..charge(&old.window, 2, 2) }, START);
    for _ in 0..2 {
        new.file.receive_late_counts(&new.store, START);
        assert_eq!(remaining(&new), [1, 1]);
    }
    handed_over.send_late_counts(&old.store, START);

    // What the new owner did not get to receive is there for the next.
    new.save(START);
    drop(new);
    let third = Node::open(&state, START);
    assert_eq!(third.left(1), 1);
    assert_eq!(third.window.balance(Key(2), START).banned, Some(2 * DAY));
}

#[test]
fn a_handover_under_load_neither_loses_nor_doubles_a_count() {
    let (_folder, state, _) = paths();
    let open = || {
        let handle = handle("a", 1000, bucket("10/day", 100_000, 1));
        let store = Store::in_memory();
        store.set_tables(vec![handle.table.clone()], START);
        (StateFile::open(&state, &store, START).unwrap(), store, handle)
    };
    let (file, old, old_handle) = open();
    thread::scope(|scope| {
        let load = scope.spawn(|| {
            for number in 0..200_000 {
                status(charge(&old_handle, number % 200, 1), START);
            }
        });
        while old_handle.table.keys() < 200 {
            thread::yield_now();
        }
        let handed_over = file.hand_over(&old, &|| START);
        while !load.is_finished() {
            handed_over.send_late_counts(&old, START);
        }
        handed_over.send_late_counts(&old, START);
    });
    let (_, _, new_handle) = open();
    for key in 0..200 {
        assert_eq!(new_handle.balance(Key(key), START).remaining, 99_000);
    }
}
