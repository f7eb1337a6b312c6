//! The probe that starts and ends outages, and finds out whether a server has lost its data.

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    time::Duration,
};

use futures_util::future::join_all;
use redis::RedisResult;
use tokio::time::sleep;

use super::{
    bans, call, catch_up,
    connection::{Connection, background_timeout, with_timeout},
    layout,
    server::{Server, Servers},
    session::Session,
    topology,
};
use crate::{
    algorithm::{MILLISECOND, Offset, Timestamp},
    config::Topology,
    store::random_id,
};

const PROBE_EVERY: Duration = Duration::from_millis(500);

/// A cluster that works is asked for its slots at one probe in so many.
const DISCOVER_EVERY: u64 = 10;

/// A server that was full is back only with room for this much, or each key that expired would end its outage.
const SPARE_BYTES: usize = 256 * 1024;

pub struct Monitor {
    session: Arc<Session>,
    /// Tells this node's markers from the others'.
    node_id: u64,
    /// The number of probes so far. Each writes it into this node's marker on the server.
    round: u64,
    /// By the first slot of the server, which its replica has too when it takes over.
    markers: HashMap<u16, Marker>,
}

struct Marker {
    name: String,
    slot: u16,
    /// The last round that the server took. If it has an earlier one after an outage, it has lost data.
    round: u64,
    /// Set from then until the server is back.
    has_lost_data: AtomicBool,
    was_full: bool,
}

/// What a probe that succeeds finds.
struct Finding {
    /// `None` if the one that requests use has passed.
    new_connection: Option<Arc<Connection>>,
    clock_offset: Offset,
}

impl Monitor {
    pub fn new(session: Arc<Session>) -> Self {
        Self { session, node_id: random_id(), round: 0, markers: HashMap::new() }
    }

    /// `probed` hears of each round.
    pub async fn run(mut self, probed: mpsc::SyncSender<()>) {
        loop {
            self.round += 1;
            let servers = self.servers().await;
            let has_come_back = self.probe_all(&servers).await;
            self.session.servers.store(servers);
            // A failure has been counted and logged, and the next round tries again.
            let _ = bans::sync(&self.session, None).await;
            // An outage can also end by a server's slots passing to the others.
            if has_come_back || (self.session.is_in_outage.load(Relaxed) && self.session.servers.load().are_all_up()) {
                self.session.has_changes.notify_one();
            }
            let _ = probed.try_send(());
            sleep(PROBE_EVERY).await;
        }
    }

    /// The servers as they are now, or as they were if nobody says.
    async fn servers(&self) -> Arc<Servers> {
        let session = &self.session;
        let known = session.servers.load_full();
        // A primary that sentinels have replaced takes writes for some seconds more, so they are always asked.
        let is_settled = session.config.topology == Topology::Cluster
            && known.are_all_up()
            && !session.was_redirected.swap(false, Relaxed)
            && !self.round.is_multiple_of(DISCOVER_EVERY);
        if is_settled {
            return known;
        }
        match topology::discover(&session.config, &known).await {
            Ok(servers) => servers.into(),
            Err(error) => {
                if known.ranges.is_empty() {
                    session.count_error();
                    if !session.is_in_outage.swap(true, Relaxed) {
                        session.log_outage(&session.config.nodes.join(", "), "", &error);
                    }
                }
                known
            }
        }
    }

    /// True if a server has come into use.
    async fn probe_all(&mut self, servers: &Servers) -> bool {
        let each = servers.each();
        for (slots, _) in &each {
            // Resharding can move a marker's slot to another server.
            if !self.markers.get(slots.start()).is_some_and(|marker| slots.contains(&marker.slot)) {
                self.markers.insert(*slots.start(), self.new_marker(slots));
            }
        }
        let findings =
            join_all(each.iter().map(|(slots, server)| self.probe(server, &self.markers[slots.start()]))).await;
        let session = &self.session;
        if let Some(first) = findings.iter().flatten().next() {
            session.clock_offset.follow(first.clock_offset, MILLISECOND);
        }
        let has_come_back = findings.iter().flatten().any(|finding| finding.new_connection.is_some());
        for ((slots, server), finding) in each.into_iter().zip(findings) {
            let Some(marker) = self.markers.get_mut(slots.start()) else { continue };
            match finding {
                Ok(finding) => {
                    marker.round = self.round;
                    marker.was_full = false;
                    if let Some(connection) = finding.new_connection {
                        let has_lost_data = marker.has_lost_data.swap(false, Relaxed);
                        bring_back(session, servers, server, connection, has_lost_data).await;
                    }
                }
                Err(error) => marker.was_full = error.code() == Some("OOM"),
            }
        }
        has_come_back
    }

    fn new_marker(&self, slots: &RangeInclusive<u16>) -> Marker {
        let (name, slot) = layout::marker(&self.session.config.prefix, slots, self.node_id);
        Marker { name, slot, round: 0, has_lost_data: false.into(), was_full: false }
    }

    /// A failure starts an outage at once, without waiting for the other servers' probes.
    async fn probe(&self, server: &Server, marker: &Marker) -> RedisResult<Finding> {
        let session = &self.session;
        let result = with_timeout(2 * background_timeout(&session.config), self.try_probe(server, marker)).await;
        if let Err(error) = &result {
            session.count_error();
            if !session.note_redirection(error) {
                session.begin_outage(server, error);
            }
        }
        result
    }

    async fn try_probe(&self, server: &Server, marker: &Marker) -> RedisResult<Finding> {
        let session = &self.session;
        let config = &session.config;
        let mut new_connection = None;
        let connection = match server.connection.load_full() {
            Some(connection) => connection,
            None => {
                let connection = Arc::new(Connection::to_server(config, &server.address).await?);
                // An outage ends only once the server is as quick as requests need it to be.
                let was_down = server.outage_is_logged.load(Relaxed);
                let allowed = if was_down { config.timeout.into() } else { background_timeout(config) };
                let kept: Option<u64> =
                    with_timeout(allowed, connection.query(redis::cmd("GET").arg(&marker.name))).await?;
                marker.has_lost_data.fetch_or(kept.unwrap_or(0) < marker.round, Relaxed);
                call::load_script(session, &connection).await?;
                new_connection.insert(connection).clone()
            }
        };
        let mut command = redis::cmd("EVAL");
        command.arg(layout::PROBE_SCRIPT).arg(1).arg(&marker.name).arg(self.round);
        if marker.was_full {
            // Redis counts a command's own bytes towards its memory.
            command.arg(vec![0_u8; SPARE_BYTES]);
        }
        let sent = session.clock.now();
        let redis_time: u64 = with_timeout(background_timeout(config), connection.query(&command)).await?;
        // That overstates the offset by the trip there, so a copy of a key recovers early, never late.
        Ok(Finding { new_connection, clock_offset: Offset::between(sent, Timestamp::from_micros(redis_time)) })
    }
}

/// Lets requests use a server that has passed its probe.
async fn bring_back(
    session: &Session,
    servers: &Servers,
    server: &Arc<Server>,
    connection: Arc<Connection>,
    has_lost_data: bool,
) {
    if has_lost_data {
        tracing::warn!(
            "Redis at {} has lost data; it is given the counts and bans that this node last saw",
            server.address
        );
        let has_slot = |slot| servers.of_slot(slot).is_some_and(|owner| Arc::ptr_eq(owner, server));
        catch_up::note_all(session, |key| has_slot(layout::slot_of_key(key))).await;
        if has_slot(layout::slot_of_bans(&session.config.prefix)) {
            session.ban_copy.lock().await.is_lost = true;
        }
    }
    server.timeouts.store(0, Relaxed);
    server.connection.store(Some(connection));
}
