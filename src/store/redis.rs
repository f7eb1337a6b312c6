//! Counts and bans that nodes share through Redis.

mod layout;
mod link;

use std::{io, sync::Arc};

use ipnet::IpNet;
use smallvec::smallvec;
use tokio::task::JoinHandle;

use self::{
    layout::{Entry, Operation},
    link::Link,
};
use super::{
    Charge, Clock, Gauge, Mode, Ruling, Rulings, Standing, StoreError, Table, Terms, bans::Bans, judge::Record,
};
use crate::{
    algorithm::{Micros, SECOND},
    config::{OnError, RedisConfig, Topology},
    request::Key,
};

/// How long a node answers a refused key from memory, and so how late it can learn of a reset.
const TRUST: Micros = SECOND;

pub(super) struct Redis {
    link: Arc<Link>,
    runtime: link::Thread,
}

impl Redis {
    pub fn start(config: &RedisConfig, clock: Clock, bans: Arc<Bans>) -> io::Result<Self> {
        let link = Arc::new(Link::new(config.clone(), clock, bans));
        Ok(Self { runtime: link.supervise()?, link })
    }

    pub fn on_error(&self) -> OnError {
        self.link.config.on_error
    }

    pub fn health(&self) -> (bool, u64) {
        self.link.health()
    }

    pub fn time(&self, now: Micros) -> Micros {
        self.link.time(now)
    }

    /// Runs scripts on the callers' `now`, so that a test can compare them with the tables.
    #[cfg(test)]
    pub fn use_callers_clock(&self) {
        self.link.callers_clock.store(true, std::sync::atomic::Ordering::Relaxed);
    }

    pub async fn decide(&self, charges: &[Charge<'_>], terms: Terms, now: Micros) -> Result<Rulings, StoreError> {
        if let Some(rulings) = remembered_refusal(charges, terms, self.time(now)) {
            return Ok(rulings);
        }
        if self.link.config.topology != Topology::Cluster {
            return run(&self.link, Operation::Decide(terms), charges, now).await;
        }
        // A script reaches one shard, so each key has its own. Keys that clients have in common come
        // last: a flooder's own rule then refuses it before a shared budget is touched.
        let mut order: Vec<usize> = (0..charges.len()).collect();
        order.sort_by_key(|&index| (charges[index].common, charges[index].key));
        let (mut terms, mut taken, mut failure) = (terms, Vec::new(), None);
        let mut rulings: Rulings = smallvec![Ruling::PASS; charges.len()];
        for indices in order.chunk_by(|&a, &b| charges[a].key == charges[b].key) {
            let group: Vec<_> = indices.iter().map(|&index| charges[index]).collect();
            let answers = match run(&self.link, Operation::Decide(terms), &group, now).await {
                Ok(answers) => answers,
                Err(error) => {
                    (terms.may_pass, failure) = (false, Some(error));
                    break;
                }
            };
            terms.may_pass = terms.passes(&group, &answers);
            for (&index, answer) in indices.iter().zip(answers) {
                rulings[index] = answer;
                taken.extend((terms.may_pass && charges[index].is_taken(answer.standing)).then_some(charges[index]));
            }
        }
        for group in taken.chunk_by(|a, b| a.key == b.key).filter(|_| !terms.may_pass) {
            // A refund that is lost errs on the strict side.
            let _ = run(&self.link, Operation::Refund { age: 0 }, group, now).await;
        }
        failure.map_or(Ok(rulings), Err)
    }

    pub fn settle(
        &self,
        gauge: Gauge,
        key: Key,
        cost: u64,
        now: Micros,
        reservation: impl Send + 'static,
    ) -> JoinHandle<()> {
        let link = self.link.clone();
        self.runtime.handle.spawn(async move {
            if run(&link, Operation::Settle, &[bare_charge(&gauge, key, cost)], now).await.is_err() {
                gauge.settle(key, cost, link.time(now));
            }
            drop(reservation);
        })
    }

    pub fn refund(&self, gauge: Gauge, key: Key, cost: u64, age: Micros, now: Micros) -> JoinHandle<()> {
        let link = self.link.clone();
        self.runtime.handle.spawn(async move {
            drop(run(&link, Operation::Refund { age }, &[bare_charge(&gauge, key, cost)], now).await)
        })
    }

    /// Copies a key from Redis to its table.
    pub async fn refresh(&self, gauge: &Gauge, key: Key, now: Micros) -> Result<(), StoreError> {
        run(&self.link, Operation::Read, &[bare_charge(gauge, key, 0)], now).await.map(drop)
    }

    pub async fn remove(&self, table: &Table, key: Key) -> Result<bool, StoreError> {
        self.link.query(redis::cmd("DEL").arg(layout::key_name(&self.link.config.prefix, table, key))).await
    }

    pub async fn ban(&self, network: IpNet, span: Micros) -> Result<(), StoreError> {
        self.link.ban(network, span).await
    }
}

fn bare_charge(gauge: &Gauge, key: Key, cost: u64) -> Charge<'_> {
    Charge { gauge, key, cost, mode: Mode::Prepaid, ban_for: 0, dry_run: false, common: false }
}

/// The rulings, if the request is stopped anyway, or what Redis said a moment ago is enough to stop it.
///
/// Other nodes can only have spent more since, so Redis would refuse it too.
fn remembered_refusal(charges: &[Charge<'_>], terms: Terms, now: Micros) -> Option<Rulings> {
    let mut certain = !terms.may_pass;
    let judge = |charge: &Charge<'_>| {
        charge.gauge.lock(charge.key, now).read(|record| {
            let ruling = record.judge(charge, now);
            // Only Redis can start a ban.
            let refused =
                ruling.standing == Standing::Banned || (ruling.standing == Standing::Exhausted && charge.ban_for == 0);
            let trusted = refused && record.trusted_until > now;
            certain |= trusted && !charge.dry_run;
            if trusted { ruling } else { record.judge(&Charge { ban_for: 0, ..*charge }, now) }
        })
    };
    let rulings: Rulings = charges.iter().map(judge).map(|ruling| Ruling { first: false, ..ruling }).collect();
    certain.then_some(rulings)
}

/// Runs the script, and copies the state that it leaves into the tables.
async fn run(link: &Link, operation: Operation, charges: &[Charge<'_>], now: Micros) -> Result<Rulings, StoreError> {
    let reply = link.script(operation, charges, now).await?;
    let (time, entries) = layout::read_reply(&reply, charges).ok_or(StoreError::Unavailable)?;
    link.note_time(time, now);
    let copy = |(charge, Entry { standing, wait, usage, banned_until }): (&Charge<'_>, Entry)| {
        let (refused, mut first) = (standing >= Standing::Exhausted, false);
        charge.gauge.update(charge.key, time, |record| {
            first = refused && !record.refused;
            let still_refused = record.refused && !record.is_fresh(&charge.gauge.meter, time);
            let trusted_until = if refused { time + TRUST } else { 0 };
            *record =
                Record { usage, meter: record.meter, refused: refused || still_refused, banned_until, trusted_until };
        });
        Ruling { standing, wait, first }
    };
    Ok(charges.iter().zip(entries).map(copy).collect())
}
