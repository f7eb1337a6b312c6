//! The bound on how many keys this node makes in Redis, so that a flood of invented ones cannot fill it.

use std::{collections::HashMap, sync::atomic::Ordering::Relaxed};

use parking_lot::Mutex;

use crate::{
    algorithm::{MINUTE, SECOND, Timestamp},
    store::Table,
};

/// By the rule's name.
#[derive(Default)]
pub struct NewKeys(Mutex<HashMap<String, Period>>);

struct Period {
    ends: Timestamp,
    made: usize,
    /// The table's count when the period started.
    evictions: u64,
    logged_at: Option<Timestamp>,
}

impl NewKeys {
    /// Whether the rule may have another key in Redis. If not, the log says so once a minute.
    ///
    /// A table that evicts nothing holds every live key that this node has made, which is bound enough.
    /// So clients whose keys often expire and come back do not use the room up.
    pub fn has_room(&self, table: &Table, now: Timestamp) -> bool {
        self.with_period(table, now, |period| {
            if period.made < table.max_keys.load(Relaxed) || table.evictions() == period.evictions {
                return true;
            }
            if period.logged_at.is_none_or(|logged_at| now >= logged_at + MINUTE) {
                period.logged_at = Some(now);
                tracing::warn!(
                    rule = %table.name,
                    "this node has made max_keys keys in Redis within the rule's period; it counts further new keys in its own memory"
                );
            }
            false
        })
    }

    pub fn count(&self, table: &Table, now: Timestamp) {
        self.with_period(table, now, |period| period.made += 1);
    }

    fn with_period<T>(&self, table: &Table, now: Timestamp, work: impl FnOnce(&mut Period) -> T) -> T {
        // It is the longest of any tier's, and a key outlives its counts by a second.
        let ends = || now + table.longest_period() + SECOND;
        let start = |logged_at| Period { ends: ends(), made: 0, evictions: table.evictions(), logged_at };
        let mut periods = self.0.lock();
        let period = match periods.get_mut(&table.name) {
            Some(period) => period,
            None => periods.entry(table.name.clone()).or_insert_with(|| start(None)),
        };
        if now >= period.ends {
            *period = start(period.logged_at);
        }
        work(period)
    }
}
