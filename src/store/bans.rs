//! Addresses that an operator has banned.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use arc_swap::ArcSwap;
use ipnet::IpNet;

use crate::{
    algorithm::{Span, Timestamp},
    request::counted_as,
};

pub(super) const MAX_BANS: usize = 10_000;

/// Read by every request and changed by hand, so it is replaced whole and never locked.
#[derive(Default)]
pub(super) struct Bans {
    list: ArcSwap<BanList>,
}

#[derive(Default)]
pub(super) struct BanList {
    pub ends: BTreeMap<IpNet, Timestamp>,
    prefix_lengths: BTreeSet<u8>,
}

impl BanList {
    fn new(ends: BTreeMap<IpNet, Timestamp>) -> Self {
        Self { prefix_lengths: ends.keys().map(IpNet::prefix_len).collect(), ends }
    }
}

impl Bans {
    /// When the last of the bans that cover the address ends. That may have passed.
    pub fn end_for(&self, address: IpAddr) -> Option<Timestamp> {
        let list = self.list.load();
        let end_for = |address| {
            let networks = list.prefix_lengths.iter().filter_map(|&length| IpNet::new(address, length).ok());
            networks.filter_map(|network| list.ends.get(&network.trunc()).copied()).max()
        };
        match counted_as(address) {
            embedded if embedded != address => end_for(address).max(end_for(embedded)),
            _ => end_for(address),
        }
    }

    /// The bans in force, and how much longer each lasts.
    pub fn list(&self, now: Timestamp) -> Vec<(IpNet, Span)> {
        let list = self.list.load();
        list.ends.iter().filter_map(|(&network, end)| Some((network, end.remaining(now)?))).collect()
    }

    /// Bans a network until `end`, or lifts its ban. Bans that have ended are forgotten.
    pub fn set(&self, network: IpNet, end: Option<Timestamp>, now: Timestamp) {
        self.list.rcu(|list| {
            let mut ends = list.ends.clone();
            match end {
                Some(end) => ends.insert(network, end),
                None => ends.remove(&network),
            };
            ends.retain(|_, end| *end > now);
            BanList::new(ends)
        });
    }

    /// The list as it is now. While it stays so, this is the same `Arc`.
    pub fn current(&self) -> Arc<BanList> {
        self.list.load_full()
    }

    pub fn replace(&self, ends: BTreeMap<IpNet, Timestamp>) {
        self.list.store(BanList::new(ends).into());
    }
}
