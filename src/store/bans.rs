//! Addresses that an operator has banned.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use arc_swap::ArcSwap;
use ipnet::IpNet;

use crate::algorithm::Micros;

pub(super) const MAX_BANS: usize = 10_000;

/// Read by every request and changed by hand, so it is replaced whole and never locked.
#[derive(Default)]
pub(super) struct Bans {
    list: ArcSwap<List>,
    /// Since the last save.
    pub changed: AtomicBool,
}

#[derive(Default)]
struct List {
    until: BTreeMap<IpNet, Micros>,
    prefix_lengths: BTreeSet<u8>,
}

impl List {
    fn new(until: BTreeMap<IpNet, Micros>) -> Self {
        Self { prefix_lengths: until.keys().map(IpNet::prefix_len).collect(), until }
    }
}

impl Bans {
    pub fn remaining(&self, address: IpAddr, now: Micros) -> Option<Micros> {
        let list = self.list.load();
        let networks = list.prefix_lengths.iter().filter_map(|&length| IpNet::new(address, length).ok());
        networks.filter_map(|network| list.until.get(&network.trunc())).max()?.checked_sub(now).filter(|&span| span > 0)
    }

    pub fn list(&self, now: Micros) -> Vec<(IpNet, Micros)> {
        self.list
            .load()
            .until
            .iter()
            .filter(|&(_, &until)| until > now)
            .map(|(&network, until)| (network, until - now))
            .collect()
    }

    pub fn set(&self, network: IpNet, until: Micros, now: Micros) {
        self.list.rcu(|list| {
            let mut bans = list.until.clone();
            bans.insert(network, until);
            bans.retain(|_, until| *until > now);
            List::new(bans)
        });
        self.changed.store(true, Relaxed);
    }

    pub fn replace(&self, until: BTreeMap<IpNet, Micros>) {
        self.list.store(List::new(until).into());
    }
}
