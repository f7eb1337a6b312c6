//! What this node knows of Redis: its servers, its clock, and how commands have gone.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use redis::{Cmd, FromRedisValue, RedisError, RedisResult, Script};
use tokio::sync::Notify;

use super::{
    bans::BanCopy,
    connection::{Connection, background_timeout, is_login_refused, with_timeout},
    layout,
    new_keys::NewKeys,
    server::{Server, Servers},
};
use crate::{
    algorithm::{MINUTE, SharedOffset, Span, Timestamp},
    config::{RedisConfig, Topology},
    request::Key,
    store::{Clock, Health, StoreError, Tables, bans::Bans},
};

/// Timeouts in a row that make an outage. One slow reply should not unshare every limit.
const MAX_TIMEOUTS: u32 = 3;

/// For how long the store counts as down after Redis has refused a command.
const DOWN_AFTER_ERROR: Span = Span::from_secs(10);

/// Refusals that the probe gets too, so that they become an outage.
const SHARED_BY_THE_PROBE: [&str; 8] =
    ["OOM", "READONLY", "LOADING", "CLUSTERDOWN", "MASTERDOWN", "MISCONF", "NOREPLICAS", "BUSY"];

pub struct Session {
    pub config: RedisConfig,
    pub clock: Clock,
    /// How far Redis's clock is from ours.
    pub clock_offset: SharedOffset,
    pub servers: ArcSwap<Servers>,
    pub script: &'static str,
    pub script_hash: String,
    pub tables: Tables,
    pub bans: Arc<Bans>,
    pub ban_copy: tokio::sync::Mutex<BanCopy>,
    pub new_keys: NewKeys,
    /// The tables may have changes that Redis could take now.
    pub has_changes: Notify,
    /// Held while they are being sent, so that the last pass does not end before one that is under way.
    pub catching_up: tokio::sync::Mutex<()>,
    /// From the start of any server's outage until all are back, and have this node's changes.
    pub is_in_outage: AtomicBool,
    /// A script may have the Redis keys of only one fingerprint.
    pub is_sharded: AtomicBool,
    /// A server has said that a slot is another's.
    pub was_redirected: AtomicBool,
    errors: AtomicU64,
    refusals: Mutex<Refusals>,
}

/// When Redis last refused a command, and when that was last logged.
#[derive(Default)]
struct Refusals {
    last: Option<Timestamp>,
    logged: Option<Timestamp>,
}

/// Why a command gave no result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    NotRun,
    /// It did not run, because its keys are on different shards.
    CrossSlot,
    /// It may have run.
    NoReply,
}

impl From<Failure> for StoreError {
    fn from(_: Failure) -> Self {
        Self::Unavailable
    }
}

impl Session {
    /// A session that is not yet connected. `script` is what decides requests.
    pub fn new(config: RedisConfig, script: &'static str, clock: Clock, tables: Tables, bans: Arc<Bans>) -> Self {
        Self {
            is_sharded: (config.topology == Topology::Cluster).into(),
            config,
            clock,
            clock_offset: SharedOffset::zero(),
            servers: ArcSwap::default(),
            script,
            script_hash: Script::new(script).get_hash().into(),
            tables,
            bans,
            ban_copy: tokio::sync::Mutex::default(),
            new_keys: NewKeys::default(),
            has_changes: Notify::new(),
            catching_up: tokio::sync::Mutex::default(),
            is_in_outage: false.into(),
            was_redirected: false.into(),
            errors: 0.into(),
            refusals: Mutex::default(),
        }
    }

    /// What Redis's clock reads when ours reads `now`.
    pub fn redis_time(&self, now: Timestamp) -> Timestamp {
        now + self.clock_offset.get()
    }

    pub fn health(&self) -> Health {
        let is_refusing = self.refusals.lock().last.is_some_and(|last| self.clock.now() < last + DOWN_AFTER_ERROR);
        let up = self.servers.load().are_all_up() && !self.is_in_outage.load(Relaxed) && !is_refusing;
        Health { up, errors: self.errors.load(Relaxed) }
    }

    /// The server that has a key, unless it is down.
    pub fn server_of(&self, key: Key) -> Result<Arc<Server>, Failure> {
        let servers = self.servers.load();
        // With one server, the slot need not be worked out.
        let server = match &servers.ranges[..] {
            [(_, only)] => Some(only),
            _ => servers.of_slot(layout::slot_of_key(key)),
        };
        server.filter(|server| server.is_up()).cloned().ok_or(Failure::NotRun)
    }

    /// The server that has the Redis keys with this hash tag, or this name if it has none.
    pub fn server_of_tag(&self, tag: &str) -> Result<Arc<Server>, Failure> {
        self.servers.load().of_slot(layout::slot_of(tag)).cloned().ok_or(Failure::NotRun)
    }

    /// Sends a command that no client's request waits for.
    pub async fn in_background<T: FromRedisValue>(&self, server: &Server, command: &Cmd) -> Result<T, Failure> {
        self.send(server, background_timeout(&self.config), async |connection| connection.query(command).await).await
    }

    /// Has `work` use the server's connection, and draws the consequences if it fails.
    pub async fn send<T>(
        &self,
        server: &Server,
        limit: Duration,
        work: impl AsyncFnOnce(&Connection) -> RedisResult<T>,
    ) -> Result<T, Failure> {
        let connection = server.connection.load_full().ok_or(Failure::NotRun)?;
        if connection.is_closed() {
            self.begin_outage(server, &std::io::Error::other("it closed the connection").into());
            return Err(Failure::NotRun);
        }
        let timeouts = server.timeouts.load(Relaxed);
        let error = match with_timeout(limit, work(&connection)).await {
            Ok(value) => {
                server.timeouts.store(0, Relaxed);
                return Ok(value);
            }
            Err(error) => error,
        };
        self.count_error();
        if let Some(code) = error.code() {
            return Err(self.on_refusal(code, &error));
        }
        let is_in_use = server.connection.load().as_ref().is_some_and(|current| Arc::ptr_eq(current, &connection));
        let is_last_straw = || {
            server.timeouts.compare_exchange(timeouts, timeouts + 1, Relaxed, Relaxed).is_ok()
                && timeouts + 1 >= MAX_TIMEOUTS
        };
        if is_in_use && (!error.is_timeout() || is_last_straw()) {
            self.begin_outage(server, &error);
        }
        Err(Failure::NoReply)
    }

    /// A refusal starts no outage by itself. One that the probe does not share would end it again at once.
    fn on_refusal(&self, code: &str, error: &RedisError) -> Failure {
        match code {
            "CROSSSLOT" => {
                if !self.is_sharded.swap(true, Relaxed) {
                    tracing::warn!(
                        "{:?} is sharded ({error}), so a request's keys are now decided one by one. Write its URL as redis+cluster://",
                        self.config
                    );
                }
                return Failure::CrossSlot;
            }
            _ if self.note_redirection(error) => {}
            _ if SHARED_BY_THE_PROBE.contains(&code) => {}
            _ => {
                let now = self.clock.now();
                let mut refusals = self.refusals.lock();
                refusals.last = Some(now);
                if refusals.logged.is_none_or(|logged| now >= logged + MINUTE) {
                    refusals.logged = Some(now);
                    tracing::warn!(
                        "{:?} refuses some commands ({error}); {} to them.{}",
                        self.config,
                        self.policy(),
                        self.fix_for(error)
                    );
                }
            }
        }
        Failure::NotRun
    }

    /// True if the error only says that a cluster's slot is moving. The slots are then asked for again.
    pub fn note_redirection(&self, error: &RedisError) -> bool {
        let is_redirection =
            self.config.topology == Topology::Cluster && matches!(error.code(), Some("MOVED" | "ASK" | "TRYAGAIN"));
        self.was_redirected.fetch_or(is_redirection, Relaxed);
        is_redirection
    }

    pub fn count_error(&self) {
        self.errors.fetch_add(1, Relaxed);
    }

    pub fn begin_outage(&self, server: &Server, cause: &RedisError) {
        server.connection.store(None);
        self.is_in_outage.store(true, Relaxed);
        if !server.outage_is_logged.swap(true, Relaxed) {
            let whose = if self.config.topology == Topology::Cluster { " to its keys" } else { "" };
            self.log_outage(&server.address, whose, cause);
        }
    }

    pub fn log_outage(&self, address: &str, whose: &str, cause: &RedisError) {
        tracing::warn!(
            "Redis at {address} is not usable ({cause}); {}{whose} until it recovers.{}",
            self.policy(),
            self.fix_for(cause)
        );
    }

    /// Ends the outage, if every server is back.
    pub fn end_outage(&self) {
        let servers = self.servers.load();
        if servers.are_all_up() && self.is_in_outage.swap(false, Relaxed) {
            for (_, server) in &servers.ranges {
                server.outage_is_logged.store(false, Relaxed);
            }
            tracing::info!("{:?} is back; limits are shared again", self.config);
        }
    }

    fn policy(&self) -> String {
        format!("on_error = \"{}\" applies", format!("{:?}", self.config.on_error).to_lowercase())
    }

    /// A sentence after a space, or nothing.
    fn fix_for(&self, error: &RedisError) -> &'static str {
        let lacks_certificate = self.config.tls.as_ref().is_some_and(|tls| tls.own_chain.is_empty());
        match error.code() {
            _ if is_login_refused(error) => " Write its URL as redis://:PASSWORD@host, or redis://USER:PASSWORD@host",
            Some("MOVED" | "ASK") => " It is a cluster: write its URL as redis+cluster://",
            Some("NOPERM") => " Give its user the rights that the manual's page on several nodes lists",
            Some("OOM") => " Raise its `maxmemory`, or lower `max_keys`",
            Some("WRONGTYPE") => " Something else uses these keys: set another `prefix`",
            None if error.to_string().contains("UnknownIssuer") => {
                " Name its authority's certificate as `ca` in [store]"
            }
            None if lacks_certificate && !error.is_connection_refusal() && !error.is_timeout() => {
                " If it wants a client certificate, give `cert` and `key` in [store]"
            }
            _ => "",
        }
    }
}
