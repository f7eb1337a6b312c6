//! The one connection to Redis that all threads use, through outages and reconnections.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use arc_swap::ArcSwapOption;
use ipnet::IpNet;
use redis::{Cmd, ErrorKind, RedisError, RedisResult, Script, ServerErrorKind};
use tokio::{runtime, sync::oneshot, task::JoinHandle, time::sleep};

use super::{
    clock::RedisClock,
    connection::{RedisConnection, TIMEOUT, background_timeout, with_timeout},
    layout::{self, Operation},
};
use crate::{
    algorithm::{Span, Timestamp},
    config::RedisConfig,
    store::{Charge, Clock, Health, StoreError, bans::Bans},
};

/// Failures in a row that make an outage. One slow reply should not unshare every limit.
const MAX_FAILURES: u64 = 3;

/// How often bans are fetched, which is also the probe.
const PROBE_EVERY: Duration = Duration::from_millis(500);

pub struct Session {
    pub config: RedisConfig,
    pub redis_clock: RedisClock,
    /// `None` during an outage, so that no request waits for Redis.
    pub connection: ArcSwapOption<RedisConnection>,
    script: &'static str,
    script_hash: String,
    clock: Clock,
    bans: Arc<Bans>,
    failures_in_a_row: AtomicU64,
    errors: AtomicU64,
    /// The start of an outage has been logged, and its end has not.
    outage_is_logged: AtomicBool,
}

/// The thread that drives the connection. It ends when this is dropped.
pub struct SessionThread {
    runtime: runtime::Handle,
    _stop: oneshot::Sender<()>,
}

impl SessionThread {
    pub fn start() -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        thread::Builder::new().name("redis".into()).spawn(move || runtime.block_on(stopped))?;
        Ok(Self { runtime: handle, _stop: stop })
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        self.runtime.spawn(task)
    }
}

impl Session {
    /// A session that is not yet connected. `script` is what [`Self::run_script`] runs.
    pub fn new(config: RedisConfig, script: &'static str, clock: Clock, bans: Arc<Bans>) -> Self {
        Self {
            config,
            redis_clock: RedisClock::default(),
            connection: ArcSwapOption::empty(),
            script,
            script_hash: Script::new(script).get_hash().into(),
            clock,
            bans,
            failures_in_a_row: 0.into(),
            errors: 0.into(),
            outage_is_logged: false.into(),
        }
    }

    /// Probes for as long as `thread` lives, and waits briefly for the first probe.
    pub fn keep_connected(self: &Arc<Self>, thread: &SessionThread) {
        let session = self.clone();
        let (probed, first_probe) = mpsc::sync_channel(1);
        thread.spawn(async move {
            loop {
                session.probe().await;
                let _ = probed.try_send(());
                sleep(PROBE_EVERY).await;
            }
        });
        let _ = first_probe.recv_timeout(2 * TIMEOUT);
    }

    pub fn health(&self) -> Health {
        Health { up: self.connection.load().is_some(), errors: self.errors.load(Relaxed) }
    }

    /// The script is sent again only if Redis says that it did not run.
    pub async fn run_script(&self, operation: Operation, charges: &[Charge<'_>]) -> Result<Vec<u8>, StoreError> {
        let connection = self.current_connection()?;
        let run = async {
            match connection.query(&self.script_command("EVALSHA", &self.script_hash, operation, charges)).await {
                Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                    connection.query(&self.script_command("EVAL", self.script, operation, charges)).await
                }
                other => other,
            }
        };
        self.track(&connection, with_timeout(self.config.timeout.into(), run).await)
    }

    fn script_command(&self, name: &str, script: &str, operation: Operation, charges: &[Charge<'_>]) -> Cmd {
        let mut command = redis::cmd(name);
        command.arg(script).arg(charges.len());
        for charge in charges {
            command.arg(layout::key_name(&self.config.prefix, &charge.handle.table, charge.key));
        }
        command.arg(layout::argument(operation, charges));
        command
    }

    /// Deletes a key. True if there was one.
    pub async fn delete(&self, name: String) -> Result<bool, StoreError> {
        let connection = self.current_connection()?;
        let result =
            with_timeout(background_timeout(&self.config), connection.query(redis::cmd("DEL").arg(name))).await;
        self.track(&connection, result)
    }

    pub async fn set_ban(&self, network: IpNet, span: Option<Span>) -> Result<(), StoreError> {
        let connection = self.current_connection()?;
        // The script lifts a ban by setting one that ends at once.
        let sync = self.sync_bans(&connection, Some((network, span.unwrap_or_default())));
        self.track(&connection, with_timeout(background_timeout(&self.config), sync).await)
    }

    fn current_connection(&self) -> Result<Arc<RedisConnection>, StoreError> {
        self.connection.load_full().ok_or(StoreError::Unavailable)
    }

    /// Counts a failure, and gives up on a connection that keeps failing.
    fn track<T>(&self, connection: &Arc<RedisConnection>, result: RedisResult<T>) -> Result<T, StoreError> {
        match result {
            Ok(value) => {
                // It is read first, so that busy threads share its cache line.
                if self.failures_in_a_row.load(Relaxed) > 0 {
                    self.failures_in_a_row.store(0, Relaxed);
                }
                Ok(value)
            }
            Err(error) => {
                self.errors.fetch_add(1, Relaxed);
                let in_use = self.connection.load().as_ref().is_some_and(|current| Arc::ptr_eq(current, connection));
                if in_use && self.failures_in_a_row.fetch_add(1, Relaxed) + 1 >= MAX_FAILURES {
                    self.begin_outage(&error);
                }
                Err(StoreError::Unavailable)
            }
        }
    }

    fn begin_outage(&self, cause: &RedisError) {
        self.connection.store(None);
        if !self.outage_is_logged.swap(true, Relaxed) {
            let policy = format!("{:?}", self.config.on_error).to_lowercase();
            tracing::warn!(
                "{:?} is not usable ({cause}); on_error = \"{policy}\" applies until it recovers",
                self.config
            );
        }
    }

    /// Starts or ends an outage, by whether Redis works now.
    async fn probe(&self) {
        let allowed = background_timeout(&self.config) * (1 + self.config.nodes.len() as u32);
        match with_timeout(allowed, self.working_connection()).await {
            Ok(connection) => {
                self.connection.store(Some(connection));
                if self.outage_is_logged.swap(false, Relaxed) {
                    self.failures_in_a_row.store(0, Relaxed);
                    tracing::info!("{:?} is back; limits are shared again", self.config);
                }
            }
            Err(error) => {
                self.errors.fetch_add(1, Relaxed);
                self.begin_outage(&error);
            }
        }
    }

    /// The present connection or a new one, once it has shown that it can write.
    async fn working_connection(&self) -> RedisResult<Arc<RedisConnection>> {
        let connection = match self.connection.load_full() {
            Some(connection) if !connection.is_replaced(&self.config).await => connection,
            _ => Arc::new(RedisConnection::open(&self.config).await?),
        };
        // An outage ends only once Redis is as quick as requests need it to be.
        let in_outage = self.outage_is_logged.load(Relaxed);
        let allowed = if in_outage { self.config.timeout.into() } else { background_timeout(&self.config) };
        // On a cluster this goes to every primary.
        with_timeout(allowed, connection.query::<()>(&redis::cmd("PING"))).await?;
        self.sync_bans(&connection, None).await?;
        Ok(connection)
    }

    /// Makes one change to the operators' bans, if one is given, and fetches them all.
    async fn sync_bans(&self, connection: &RedisConnection, change: Option<(IpNet, Span)>) -> RedisResult<()> {
        let mut command = redis::cmd("EVAL");
        command.arg(layout::BANS_SCRIPT).arg(1).arg(layout::bans_name(&self.config.prefix));
        if let Some((network, span)) = change {
            command.arg(network.to_string()).arg(span.as_micros());
        }
        let sent = self.clock.now();
        let (redis_time, bans): (u64, Vec<(String, f64)>) = connection.query(&command).await?;
        self.redis_clock.observe(Timestamp::from_micros(redis_time), sent);
        let read = |(network, end): (String, f64)| Some((network.parse().ok()?, Timestamp::from_micros(end as u64)));
        self.bans.replace(bans.into_iter().filter_map(read).collect());
        Ok(())
    }
}
