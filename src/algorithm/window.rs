//! A sliding window that never passes more than its count in any span of its period.

use serde::{Deserialize, Serialize};

use super::{Span, Timestamp, Usage};

/// The most entries in a log. Up to this count, each request has its own and the window is exact.
const MAX_ENTRIES: usize = 64;

/// Above that count, requests within this part of the period share an entry.
const SLICES: u64 = 60;

/// At most `count` in any span of `period`.
///
/// An entry expires one period after the *last* request in it, so sharing one only ever delays.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Window {
    pub count: u64,
    pub period: Span,
}

/// One or more requests in a window's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowEntry {
    /// When the last of them came.
    pub last: Timestamp,
    pub cost: u64,
}

impl Window {
    /// The most entries that a key's log can hold.
    pub fn max_entries(&self) -> u64 {
        self.count.min(MAX_ENTRIES as u64)
    }

    fn live<'a>(&self, usage: &'a Usage, now: Timestamp) -> &'a [WindowEntry] {
        &usage.log[usage.log.partition_point(|entry| entry.last + self.period <= now)..]
    }

    pub(super) fn spent(&self, usage: &Usage, now: Timestamp) -> u64 {
        self.live(usage, now).iter().fold(0, |sum, entry| sum.saturating_add(entry.cost))
    }

    pub(super) fn wait(&self, usage: &Usage, now: Timestamp, cost: u64) -> Span {
        let Some(mut room) = self.count.checked_sub(cost) else { return self.period };
        // The newest entry that does not fit beside `cost` is the one to wait for.
        for entry in self.live(usage, now).iter().rev() {
            match room.checked_sub(entry.cost) {
                Some(left) => room = left,
                None => return entry.last + self.period - now,
            }
        }
        Span::ZERO
    }

    pub(super) fn expire(&self, usage: &mut Usage, now: Timestamp) {
        usage.log.drain(..usage.log.len() - self.live(usage, now).len());
    }

    pub(super) fn refund(&self, usage: &mut Usage, now: Timestamp, cost: u64, charged: Timestamp) {
        self.expire(usage, now);
        if now < charged + self.period
            && let Some(own) = usage.log.iter_mut().find(|entry| entry.last >= charged)
        {
            own.cost = own.cost.saturating_sub(cost);
        }
        usage.log.retain(|entry| entry.cost > 0);
    }

    pub(super) fn split_off(&self, usage: &mut Usage, now: Timestamp, mut cost: u64) -> Usage {
        self.expire(usage, now);
        let mut newer = Usage { mark: usage.mark, log: Vec::new() };
        while cost > 0
            && let Some(entry) = usage.log.pop()
        {
            let part = entry.cost.min(cost);
            cost -= part;
            newer.log.push(WindowEntry { cost: part, ..entry });
            if part < entry.cost {
                usage.log.push(WindowEntry { cost: entry.cost - part, ..entry });
            }
        }
        newer.log.reverse();
        newer
    }

    pub(super) fn add(&self, usage: &mut Usage, other: &Usage, now: Timestamp) {
        self.expire(usage, now);
        usage.mark = usage.mark.max(other.mark);
        usage.log.extend(self.live(other, now));
        usage.log.sort_by_key(|entry| entry.last);
        // Where there are too many entries, the two that are closest in time become one.
        while usage.log.len() > MAX_ENTRIES {
            let gap = |&index: &usize| usage.log[index + 1].last - usage.log[index].last;
            let index = (0..usage.log.len() - 1).min_by_key(gap).unwrap_or_default();
            let earlier = usage.log.remove(index);
            usage.log[index].cost = usage.log[index].cost.saturating_add(earlier.cost);
        }
    }

    pub(super) fn charge(&self, usage: &mut Usage, now: Timestamp, cost: u64) {
        if cost == 0 {
            return;
        }
        self.expire(usage, now);
        let slice = Span::from_micros(self.period.as_micros().div_ceil(SLICES));
        let recent = now < Timestamp::from_micros(usage.mark) + slice;
        let shares = (self.count > MAX_ENTRIES as u64 && recent) || usage.log.len() >= MAX_ENTRIES;
        // Threads read the clock before they take the lock, so `now` can be a little behind.
        let last = usage.log.last().map_or(now, |newest| now.max(newest.last));
        match usage.log.last_mut() {
            Some(newest) if shares => *newest = WindowEntry { last, cost: newest.cost.saturating_add(cost) },
            _ => {
                usage.mark = last.as_micros();
                usage.log.push(WindowEntry { last, cost });
            }
        }
    }
}
