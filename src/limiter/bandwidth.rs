//! Slowing a key's transfers to a `bandwidth`, over all its connections and threads.

mod lane;
#[cfg(test)]
mod tests;

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use dashmap::DashMap;
use foldhash::quality::RandomState;
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use tokio::time::{Sleep, sleep_until};

use self::lane::{Flow, Grant, Lane};
use crate::{
    algorithm::{Bandwidth, Span, Timestamp},
    request::Key,
    store::Clock,
};

#[derive(Clone, Copy)]
pub enum Direction {
    ToApp,
    ToClient,
}

/// What is being slowed, which decides how large its parts are.
#[derive(Clone, Copy)]
pub enum Transfer {
    /// Large parts take less CPU.
    Body,
    /// A large part would be a great many messages at once, which stall an app's event loop.
    WebSocket,
}

/// One rule's keys on this node.
pub struct BandwidthTable {
    /// Open transfers follow a reload too, since they share their lanes with new ones.
    bandwidth: RwLock<Bandwidth>,
    keys: DashMap<Key, Arc<KeyLanes>, RandomState>,
}

/// In the order of [`Direction`].
type KeyLanes = [Mutex<Lane>; 2];

/// Lets one transfer's bytes through as all of its `bandwidth` rules allow.
///
/// While it is pending it has a turn in its key's queue, and others wait behind that. So it must then be
/// polled when it wakes its task, or be told to [step aside](Self::step_aside).
pub struct Pacer {
    shares: SmallVec<[Share; 1]>,
    direction: Direction,
    /// A transfer that is alone gets one part in this time.
    round: Span,
    /// What has been read, and not yet let through.
    unsent: Bytes,
    clock: Clock,
    timer: Option<Pin<Box<Sleep>>>,
}

/// A transfer's part in one key's bandwidth.
pub struct Share {
    table: Arc<BandwidthTable>,
    lanes: Arc<KeyLanes>,
    flow: Flow,
    /// Bytes that this rule has granted, while another holds them back.
    granted: usize,
}

impl BandwidthTable {
    /// The most memory that a key takes: its lanes, and its entry in a half-empty table.
    pub const BYTES_PER_KEY: usize = size_of::<KeyLanes>() + 16 + 2 * size_of::<(Key, Arc<KeyLanes>)>();

    pub fn new(bandwidth: Bandwidth) -> Self {
        Self { bandwidth: bandwidth.into(), keys: DashMap::with_hasher_and_shard_amount(RandomState::default(), 16) }
    }

    pub fn reconfigure(&self, bandwidth: Bandwidth) {
        let previous = std::mem::replace(&mut *self.bandwidth.write(), bandwidth);
        if previous != bandwidth {
            for lanes in &self.keys {
                lanes.iter().for_each(|lane| lane.lock().wake_first());
            }
        }
    }

    pub fn share(self: &Arc<Self>, key: Key) -> Share {
        let lanes = self.keys.entry(key).or_default().clone();
        Share { table: self.clone(), lanes, flow: Flow::default(), granted: 0 }
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    /// Forgets the keys without a transfer that have their whole burst back, and all but `most` of the others.
    pub fn sweep(&self, most: usize, now: Timestamp) {
        let bandwidth = *self.bandwidth.read();
        let mut resting = 0;
        self.keys.retain(|_, lanes| {
            if Arc::strong_count(lanes) > 1 {
                return true;
            }
            let is_fresh = lanes.iter().all(|lane| lane.lock().is_fresh(&bandwidth, now));
            resting += usize::from(!is_fresh);
            !is_fresh && resting <= most
        });
    }
}

impl Pacer {
    pub(super) fn new(shares: SmallVec<[Share; 1]>, direction: Direction, transfer: Transfer, clock: Clock) -> Self {
        let round = Span::from_millis(match transfer {
            Transfer::Body => 1000,
            Transfer::WebSocket => 20,
        });
        Self { shares, direction, round, unsent: Bytes::new(), clock, timer: None }
    }

    /// The bytes that it is holding back.
    pub fn len(&self) -> usize {
        self.unsent.len()
    }

    pub fn is_empty(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Gives it the next bytes. It must be empty.
    pub fn put(&mut self, bytes: Bytes) {
        debug_assert!(self.is_empty());
        self.unsent = bytes;
    }

    /// The next part that may pass. It is empty only if the pacer is.
    pub fn poll_part(&mut self, cx: &mut Context<'_>) -> Poll<Bytes> {
        let mut length = self.unsent.len();
        for index in 0..self.shares.len() {
            if self.shares[index].granted == 0 && length > 0 {
                self.shares[index].granted = ready!(self.poll_grant(cx, index, length));
            }
            length = length.min(self.shares[index].granted);
        }
        for share in &mut self.shares {
            share.granted -= length;
        }
        // What is left of a buffer would keep all of it in memory, even if that is nothing.
        Poll::Ready(if length == self.unsent.len() {
            std::mem::take(&mut self.unsent)
        } else {
            self.unsent.split_to(length)
        })
    }

    fn poll_grant(&mut self, cx: &mut Context<'_>, index: usize, wanted: usize) -> Poll<usize> {
        let Share { table, lanes, flow, .. } = &mut self.shares[index];
        loop {
            let now = self.clock.now();
            let mut lane = lanes[self.direction as usize].lock();
            let bandwidth = *table.bandwidth.read();
            let grant = lane.ask(flow, wanted as u64, &bandwidth, self.round, now, cx.waker());
            drop(lane);
            let due = match grant {
                Grant::Now(bytes) => return Poll::Ready(bytes as usize),
                Grant::AfterOthers => return Poll::Pending,
                Grant::At(time) => self.clock.instant(time),
                // Being late by less than the burst takes nothing from the speed.
                Grant::AloneAt(time) => {
                    let tick = (Duration::from(self.round) / 40).min(Duration::from(bandwidth.burst) / 4);
                    self.clock.round_down(self.clock.instant(time) + tick, tick)
                }
            };
            let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(due)));
            if timer.deadline() != due {
                timer.as_mut().reset(due);
            }
            ready!(timer.as_mut().poll(cx));
        }
    }

    /// Gives up its turn, because the transfer now waits for something else.
    pub fn step_aside(&mut self) {
        for share in self.shares.iter_mut().filter(|share| share.flow.is_waiting()) {
            share.lanes[self.direction as usize].lock().leave(&mut share.flow);
        }
    }
}

impl Drop for Pacer {
    fn drop(&mut self) {
        self.step_aside();
    }
}
