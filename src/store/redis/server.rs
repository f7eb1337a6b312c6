//! The primaries that hold the keys: one, or one for each shard of a cluster. Each has its own outages.

use std::{
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32},
    },
};

use arc_swap::ArcSwapOption;
use tokio::sync::Semaphore;

use super::connection::{Connection, MAX_IN_FLIGHT};

pub struct Server {
    pub address: String,
    /// `None` during an outage, so that no request waits for it.
    pub connection: ArcSwapOption<Connection>,
    /// A script waits here for its turn, and its timeout starts only then.
    pub turns: Semaphore,
    /// Timeouts since the last reply. Those of commands that were in flight together count as one.
    pub timeouts: AtomicU32,
    /// The start of its outage has been logged, and the end has not.
    pub outage_is_logged: AtomicBool,
}

/// Which server has which keys.
#[derive(Default)]
pub struct Servers {
    /// In the order of their slots. A server may have several ranges.
    pub ranges: Vec<(RangeInclusive<u16>, Arc<Server>)>,
}

impl Server {
    pub fn new(address: String) -> Self {
        Self {
            address,
            connection: ArcSwapOption::empty(),
            turns: Semaphore::new(MAX_IN_FLIGHT),
            timeouts: 0.into(),
            outage_is_logged: false.into(),
        }
    }

    pub fn is_up(&self) -> bool {
        self.connection.load().is_some()
    }
}

impl Servers {
    pub fn of_slot(&self, slot: u16) -> Option<&Arc<Server>> {
        let (slots, server) = self.ranges.get(self.ranges.partition_point(|(slots, _)| *slots.end() < slot))?;
        slots.contains(&slot).then_some(server)
    }

    /// Each server once, with the first of its ranges.
    pub fn each(&self) -> Vec<&(RangeInclusive<u16>, Arc<Server>)> {
        let mut each: Vec<&(_, Arc<Server>)> = Vec::new();
        for range in &self.ranges {
            if !each.iter().any(|known| Arc::ptr_eq(&known.1, &range.1)) {
                each.push(range);
            }
        }
        each
    }

    pub fn are_all_up(&self) -> bool {
        !self.ranges.is_empty() && self.ranges.iter().all(|(_, server)| server.is_up())
    }

    pub fn are_all_down(&self) -> bool {
        !self.ranges.iter().any(|(_, server)| server.is_up())
    }
}
