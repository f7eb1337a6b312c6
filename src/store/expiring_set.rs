//! A bounded set whose members each leave at a time of their own: a rule's site-wide bans, a route's regulars,
//! or the upstreams that are paused.
//!
//! Requests only ever use the copy in memory. The state file or Redis is told of changes in the background.

use std::{
    collections::BTreeSet,
    fmt,
    str::FromStr,
    sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use parking_lot::RwLock;

use crate::{
    algorithm::{Span, Timestamp},
    request::Key,
};

/// The most members that one sweep removes, so that no request waits long for the lock.
const SWEPT_AT_ONCE: usize = 1000;

pub struct ExpiringSet {
    /// Stored members are found by it, so its spelling must never change.
    pub name: String,
    when_full: WhenFull,
    capacity: AtomicUsize,
    /// It spares requests the lock while the set is empty.
    len: AtomicUsize,
    members: RwLock<Members>,
    /// Nothing would take the changes from a store that keeps nothing.
    pub(super) notes_changes: AtomicBool,
    /// The number of the last change that was fetched from Redis.
    pub(super) fetched_up_to: AtomicU64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Member {
    Network(IpNet),
    Key(Key),
}

#[derive(Clone, Copy, PartialEq)]
pub enum WhenFull {
    /// The member that would leave soonest makes room.
    Evict,
    /// Nobody joins until somebody has left.
    Refuse,
}

#[derive(Default)]
struct Members {
    ends: HashMap<Member, Timestamp>,
    by_end: BTreeSet<(Timestamp, Member)>,
    /// Those that have joined, been renewed or been removed since the changes were last taken.
    changed: HashSet<Member>,
}

impl ExpiringSet {
    /// The most memory that a member takes: in two half-empty hash tables and a half-empty tree.
    pub const BYTES_PER_MEMBER: usize = 2 * (2 * size_of::<(Timestamp, Member)>() + size_of::<Member>());

    pub fn new(name: String, when_full: WhenFull) -> Self {
        Self {
            name,
            when_full,
            capacity: 0.into(),
            len: 0.into(),
            members: RwLock::default(),
            notes_changes: false.into(),
            fetched_up_to: 0.into(),
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity.load(Relaxed)
    }

    /// Members beyond it stay until their time.
    pub fn set_capacity(&self, capacity: usize) {
        self.capacity.store(capacity, Relaxed);
    }

    pub fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// How much longer it is a member.
    pub fn remaining(&self, member: Member, now: Timestamp) -> Option<Span> {
        if self.len() == 0 {
            return None;
        }
        self.members.read().ends.get(&member)?.remaining(now)
    }

    /// Makes it a member for `span` from now. A span of zero removes it.
    pub fn set(&self, member: Member, span: Span, now: Timestamp) {
        self.change(&mut self.members.write(), member, span, now);
    }

    /// Makes it a member for at least `span` from now. Gives how much longer it would have been one.
    pub fn extend(&self, member: Member, span: Span, now: Timestamp) -> Option<Span> {
        let mut members = self.members.write();
        let remaining = members.ends.get(&member).and_then(|end| end.remaining(now));
        if span > remaining.unwrap_or_default() {
            self.change(&mut members, member, span, now);
        }
        remaining
    }

    fn change(&self, members: &mut Members, member: Member, span: Span, now: Timestamp) {
        if self.apply(members, member, span, now) && self.notes_changes.load(Relaxed) {
            members.changed.insert(member);
        }
    }

    /// As [`Self::set`], for what is stored already. A change of this node's that is not yet stored wins.
    pub(super) fn restore(&self, member: Member, span: Span, now: Timestamp) {
        let mut members = self.members.write();
        if !members.changed.contains(&member) {
            self.apply(&mut members, member, span, now);
        }
    }

    /// False if nothing changed.
    fn apply(&self, members: &mut Members, member: Member, span: Span, now: Timestamp) -> bool {
        let was_member = members.remove(member);
        let joins = !span.is_zero() && (was_member || self.make_room(members, now));
        if joins {
            members.ends.insert(member, now + span);
            members.by_end.insert((now + span, member));
        }
        self.len.store(members.ends.len(), Relaxed);
        was_member || joins
    }

    fn make_room(&self, members: &mut Members, now: Timestamp) -> bool {
        if members.ends.len() < self.capacity() {
            return true;
        }
        match members.by_end.first() {
            Some(&(end, soonest)) if end <= now || self.when_full == WhenFull::Evict => members.forget(soonest),
            _ => false,
        }
    }

    /// Up to `most` members and how much longer each stays, the longest first.
    pub fn list(&self, most: usize, now: Timestamp) -> Vec<(Member, Span)> {
        let members = self.members.read();
        members.by_end.iter().rev().map_while(|&(end, member)| Some((member, end.remaining(now)?))).take(most).collect()
    }

    /// Up to `most` of the members that have changed, each with what [`Self::restore`] is to be given.
    pub(super) fn take_changes(&self, most: usize, now: Timestamp) -> Vec<(Member, Span)> {
        let Members { ends, changed, .. } = &mut *self.members.write();
        let span = |member| ends.get(&member).map_or(Span::ZERO, |&end| end - now);
        changed.extract_if(|_| true).take(most).map(|member| (member, span(member))).collect()
    }

    /// Has members stored again, after that failed or the store lost them.
    pub(super) fn note_changes(&self, changes: &[(Member, Span)]) {
        self.members.write().changed.extend(changes.iter().map(|&(member, _)| member));
    }

    pub(super) fn sweep(&self, now: Timestamp) {
        let mut members = self.members.write();
        for _ in 0..SWEPT_AT_ONCE {
            match members.by_end.first() {
                Some(&(end, member)) if end <= now => members.forget(member),
                _ => break,
            };
        }
        self.len.store(members.ends.len(), Relaxed);
    }
}

impl Members {
    /// True if it was a member.
    fn remove(&mut self, member: Member) -> bool {
        self.ends.remove(&member).is_some_and(|end| self.by_end.remove(&(end, member)))
    }

    /// Removes it along with any change to it, which keeps the changes bounded too.
    fn forget(&mut self, member: Member) -> bool {
        self.changed.remove(&member);
        self.remove(member)
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Network(network) => network.fmt(f),
            Self::Key(key) => key.fmt(f),
        }
    }
}

impl FromStr for Member {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        text.parse().map(Self::Network).or_else(|_| text.parse().map(Self::Key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithm::{HOUR, SECOND};

    const NOW: Timestamp = Timestamp::after_epoch(HOUR);

    /// A set of three that keys 1 to 5 have asked to join, each for that many seconds.
    fn overfilled(when_full: WhenFull) -> ExpiringSet {
        let set = ExpiringSet::new("test".into(), when_full);
        set.set_capacity(3);
        set.notes_changes.store(true, Relaxed);
        for number in 1..=5 {
            set.set(Member::Key(Key(number)), number * SECOND, NOW);
        }
        set
    }

    fn keys(set: &ExpiringSet, now: Timestamp) -> Vec<u64> {
        (1..=9).filter(|&number| set.remaining(Member::Key(Key(number)), now).is_some()).collect()
    }

    #[test]
    fn a_full_set_evicts_who_would_leave_soonest() {
        let set = overfilled(WhenFull::Evict);
        assert_eq!(keys(&set, NOW), [3, 4, 5]);
        assert_eq!(set.take_changes(9, NOW).len(), 3);
    }

    #[test]
    fn a_full_set_that_refuses_has_room_once_a_member_has_left() {
        let set = overfilled(WhenFull::Refuse);
        assert_eq!(keys(&set, NOW), [1, 2, 3]);
        set.set(Member::Key(Key(2)), HOUR, NOW);
        set.set(Member::Key(Key(9)), HOUR, NOW + SECOND);
        assert_eq!(keys(&set, NOW + 9 * SECOND), [2, 9]);
        set.sweep(NOW + 9 * SECOND);
        assert_eq!(set.len(), 2);
    }

    #[test]
    fn a_removal_is_a_change_and_wins_over_an_older_stored_copy() {
        let set = overfilled(WhenFull::Evict);
        let member = Member::Key(Key(5));
        set.take_changes(9, NOW);
        set.set(member, Span::ZERO, NOW);
        set.restore(member, HOUR, NOW);
        assert_eq!(set.take_changes(9, NOW), [(member, Span::ZERO)]);
    }
}
