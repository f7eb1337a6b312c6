//! The bounds on requests that are being held.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use dashmap::DashMap;
use foldhash::quality::RandomState;
use ipnet::IpNet;

use crate::request::Client;

const MAX_HELD: usize = 10_000;
const MAX_HELD_FOR_ONE: usize = 256;

#[derive(Default)]
pub struct Seats {
    taken: AtomicUsize,
    by_client: DashMap<IpNet, usize, RandomState>,
}

/// Room for one held request. Dropping it gives the room back.
pub struct Seat {
    seats: Arc<Seats>,
    client: Option<IpNet>,
}

impl Seats {
    pub fn take(self: &Arc<Self>, client: Option<Client>) -> Option<Seat> {
        let seat = Seat { seats: self.clone(), client: client.map(|client| client.network) };
        let in_all = self.taken.fetch_add(1, Relaxed) + 1;
        let own =
            seat.client.map_or(0, |client| *self.by_client.entry(client).and_modify(|count| *count += 1).or_insert(1));
        (in_all <= MAX_HELD && own <= MAX_HELD_FOR_ONE).then_some(seat)
    }

    pub fn taken(&self) -> usize {
        self.taken.load(Relaxed)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.seats.taken.fetch_sub(1, Relaxed);
        if let Some(client) = &self.client {
            self.seats.by_client.remove_if_mut(client, |_, count| {
                *count -= 1;
                *count == 0
            });
        }
    }
}
