//! One key's bytes in one direction, and which of its transfers goes next. It has no clock and no lock of its own.
//!
//! Bytes are paid for with time, as from a token bucket. Transfers that wait are served by start-time fair
//! queueing (Goyal and others, 1996): the one that has had fewest bytes goes first. So they share evenly
//! whatever the sizes of their frames. Parts shrink as more transfers wait, so a new one waits for half a round at most.
//! Nothing is paid for in advance, so a transfer that is broken off wastes nothing.

use std::{collections::BTreeMap, task::Waker};

use crate::algorithm::{Bandwidth, Span, Timestamp};

/// However many transfers share a lane, a part has this many bytes, or as many as the whole round.
const SMALLEST_PART: u64 = 1024;

pub struct Lane {
    /// The time up to which all has been spent. The time since then is what it has saved.
    spent_until: Timestamp,
    /// Only the first has a timer. The others are woken as they become the first.
    waiting: BTreeMap<Turn, Waker>,
    /// The position of the transfer that was served last. One that joins starts there.
    position: u64,
    next_number: u64,
}

/// One transfer, as a lane knows it.
#[derive(Default)]
pub struct Flow {
    /// Where it started, plus its bytes since.
    position: u64,
    turn: Option<Turn>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    position: u64,
    /// In order of arrival.
    number: u64,
}

pub enum Grant {
    /// So many bytes, at least one, may pass.
    Now(u64),
    /// The transfer is first, and is to ask again then.
    At(Timestamp),
    /// The same, and it may ask a little late. Where others wait, that would make their shares uneven.
    AloneAt(Timestamp),
    /// It is woken when it is first.
    AfterOthers,
}

impl Default for Lane {
    fn default() -> Self {
        Self { spent_until: Timestamp::EPOCH, waiting: BTreeMap::new(), position: 0, next_number: 0 }
    }
}

impl Flow {
    pub fn is_waiting(&self) -> bool {
        self.turn.is_some()
    }
}

impl Lane {
    pub fn is_fresh(&self, bandwidth: &Bandwidth, now: Timestamp) -> bool {
        now - self.spent_until >= bandwidth.burst
    }

    /// Asks for up to `wanted` bytes. Unless they are granted now, the flow waits until it asks again or leaves.
    pub fn ask(
        &mut self,
        flow: &mut Flow,
        wanted: u64,
        bandwidth: &Bandwidth,
        round: Span,
        now: Timestamp,
        waker: &Waker,
    ) -> Grant {
        // Only time in which nobody waits is bounded by the burst, so a part may be larger than that.
        if self.waiting.is_empty() {
            self.spent_until = self.spent_until.max(now - bandwidth.burst);
        }
        let sharers = self.waiting.len() as u64 + u64::from(!flow.is_waiting());
        let turn = *flow.turn.get_or_insert_with(|| {
            self.next_number += 1;
            Turn { position: flow.position.max(self.position), number: self.next_number }
        });
        if self.waiting.first_key_value().is_some_and(|(&first, _)| first < turn) {
            self.waiting.insert(turn, waker.clone());
            return Grant::AfterOthers;
        }

        // Smaller parts take more CPU, but even out sooner.
        let in_round = (bandwidth.bytes_in(round) / sharers.min(2)).max(1);
        let saved = bandwidth.bytes_in(now - self.spent_until);
        let bytes = (in_round.max(saved) / sharers).max(SMALLEST_PART.min(in_round)).min(wanted);
        let due = self.spent_until + bandwidth.time_for(bytes);
        if due > now {
            self.waiting.insert(turn, waker.clone());
            return if sharers == 1 { Grant::AloneAt(due) } else { Grant::At(due) };
        }
        self.spent_until = due;
        self.position = self.position.max(turn.position);
        // New transfers all start at one position, so a steady flow of them would keep the others waiting for ever.
        if flow.position == 0 {
            self.position += bytes.div_ceil(sharers);
        }
        flow.position = turn.position + bytes;
        self.leave(flow);
        Grant::Now(bytes)
    }

    /// Has the transfer that is first ask again.
    pub fn wake_first(&self) {
        if let Some((_, waker)) = self.waiting.first_key_value() {
            waker.wake_by_ref();
        }
    }

    pub fn leave(&mut self, flow: &mut Flow) {
        let Some(turn) = flow.turn.take() else { return };
        self.waiting.remove(&turn);
        match self.waiting.first_key_value() {
            Some((&first, waker)) if turn < first => waker.wake_by_ref(),
            Some(_) => {}
            // An emptied tree keeps its root, which is larger than all the rest of a key.
            None => self.waiting = BTreeMap::new(),
        }
    }
}
