//! A sliding window that never passes more than its count in any span of its period.

use serde::{Deserialize, Serialize};

use super::{Micros, Usage};

/// The most entries in a log. Up to this count, each request has its own and the window is exact.
const MAX_ENTRIES: usize = 64;

/// Above that count, requests within this part of the period share an entry.
const SLICES: u64 = 60;

/// At most `count` in any span of `period`.
///
/// An entry expires one period after the *last* request in it, so sharing one only ever delays.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub count: u64,
    pub period: Micros,
}

impl Window {
    /// The most entries that a key's log can hold.
    pub fn max_entries(&self) -> u64 {
        self.count.min(MAX_ENTRIES as u64)
    }

    fn live<'a>(&self, usage: &'a Usage, now: Micros) -> &'a [(Micros, u64)] {
        &usage.log[usage.log.partition_point(|&(last, _)| last.saturating_add(self.period) <= now)..]
    }

    pub(super) fn spent(&self, usage: &Usage, now: Micros) -> u64 {
        self.live(usage, now).iter().fold(0, |sum, &(_, cost)| sum.saturating_add(cost))
    }

    pub(super) fn wait(&self, usage: &Usage, now: Micros, cost: u64) -> Micros {
        let Some(mut room) = self.count.checked_sub(cost) else { return self.period };
        // The newest entry that does not fit beside `cost` is the one to wait for.
        for &(last, spent) in self.live(usage, now).iter().rev() {
            match room.checked_sub(spent) {
                Some(left) => room = left,
                None => return last.saturating_add(self.period) - now,
            }
        }
        0
    }

    pub(super) fn expire(&self, usage: &mut Usage, now: Micros) {
        usage.log.drain(..usage.log.len() - self.live(usage, now).len());
    }

    pub(super) fn refund(&self, usage: &mut Usage, now: Micros, cost: u64, charged: Micros) {
        self.expire(usage, now);
        let own = usage.log.iter_mut().find(|(last, _)| *last >= charged).filter(|_| now < charged + self.period);
        own.into_iter().for_each(|(_, spent)| *spent = spent.saturating_sub(cost));
        usage.log.retain(|&(_, spent)| spent > 0);
    }

    pub(super) fn charge(&self, usage: &mut Usage, now: Micros, cost: u64) {
        if cost == 0 {
            return;
        }
        self.expire(usage, now);
        let recent = now < usage.mark.saturating_add(self.period.div_ceil(SLICES));
        let shares = (self.count > MAX_ENTRIES as u64 && recent) || usage.log.len() >= MAX_ENTRIES;
        // Threads read the clock before they take the lock, so `now` can be a little behind.
        let now = usage.log.last().map_or(now, |&(last, _)| now.max(last));
        match usage.log.last_mut() {
            Some(newest) if shares => *newest = (now, newest.1.saturating_add(cost)),
            _ => {
                usage.mark = now;
                usage.log.push((now, cost));
            }
        }
    }
}
