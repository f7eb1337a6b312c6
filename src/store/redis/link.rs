//! The one connection to Redis, and the thread that keeps it up.

use std::{
    io,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use arc_swap::ArcSwapOption;
use ipnet::IpNet;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ErrorKind, FromRedisValue, RedisError, RedisResult, Script, ServerErrorKind,
    aio::MultiplexedConnection, cluster::ClusterClient, cluster_async::ClusterConnection,
};
use tokio::{
    runtime::{self, Handle},
    sync::oneshot,
    time::{sleep, timeout},
};

use super::layout::{self, Operation};
use crate::{
    algorithm::{MILLISECOND, Micros},
    config::{RedisConfig, Topology},
    store::{Charge, Clock, StoreError, bans::Bans},
};

const DECIDE: &str = include_str!("decide.lua");
const BANS: &str = include_str!("bans.lua");
static DECIDE_HASH: LazyLock<String> = LazyLock::new(|| Script::new(DECIDE).get_hash().into());

/// Failures in a row that make an outage. One slow reply should not unshare every limit.
const STRIKES: u64 = 3;

/// How often bans are fetched, which is also the probe.
const PROBE_EVERY: Duration = Duration::from_millis(500);

/// The least time allowed for connecting and probing, which no request waits for.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
enum Connection {
    /// A server, and its address.
    Single(MultiplexedConnection, Arc<str>),
    Cluster(ClusterConnection),
}

impl Connection {
    async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self.clone() {
            Self::Single(mut connection, _) => command.query_async(&mut connection).await,
            Self::Cluster(mut connection) => command.query_async(&mut connection).await,
        }
    }
}

pub struct Link {
    pub config: RedisConfig,
    pub callers_clock: AtomicBool,
    clock: Clock,
    bans: Arc<Bans>,
    /// `None` during an outage, so that no request waits for Redis.
    connection: ArcSwapOption<Connection>,
    /// Redis's time less ours.
    offset: AtomicI64,
    strikes: AtomicU64,
    errors: AtomicU64,
    /// The start of an outage has been logged, and its end has not.
    reported: AtomicBool,
}

/// The thread that drives the connection. It ends when this is dropped.
pub struct Thread {
    pub handle: Handle,
    _stop: oneshot::Sender<()>,
}

impl Link {
    pub fn new(config: RedisConfig, clock: Clock, bans: Arc<Bans>) -> Self {
        let (connection, offset, strikes, errors, reported, callers_clock) = Default::default();
        Self { config, callers_clock, clock, bans, connection, offset, strikes, errors, reported }
    }

    /// Starts the thread, and waits for its first attempt to connect.
    pub fn supervise(self: &Arc<Self>) -> io::Result<Thread> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let (link, handle) = (self.clone(), runtime.handle().clone());
        let ((_stop, stopped), (tried, first_try)) = (oneshot::channel(), mpsc::sync_channel(1));
        runtime.spawn(async move {
            loop {
                link.probe().await;
                let _ = tried.try_send(());
                sleep(PROBE_EVERY).await;
            }
        });
        thread::Builder::new().name("redis".into()).spawn(move || runtime.block_on(stopped))?;
        let _ = first_try.recv_timeout(2 * PATIENCE);
        Ok(Thread { handle, _stop })
    }

    pub fn health(&self) -> (bool, u64) {
        (self.connection.load().is_some(), self.errors.load(Relaxed))
    }

    /// Our `now` on Redis's clock.
    pub fn time(&self, now: Micros) -> Micros {
        now.saturating_add_signed(self.offset.load(Relaxed))
    }

    /// Learns that Redis's clock read `theirs` some time after ours read `sent`.
    ///
    /// That overstates the offset by the trip there, so a copy of a key recovers early, never late.
    pub fn note_time(&self, theirs: Micros, sent: Micros) {
        let offset = theirs as i64 - sent as i64;
        if offset.abs_diff(self.offset.load(Relaxed)) > MILLISECOND || self.callers_clock.load(Relaxed) {
            self.offset.store(offset, Relaxed);
        }
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, StoreError> {
        let connection = self.connection.load_full().ok_or(StoreError::Unavailable)?;
        self.account(&connection, within(self.patience(), connection.query(command)).await)
    }

    /// Runs `decide.lua`. It is sent again only if Redis says that it did not run.
    pub async fn script(
        &self,
        operation: Operation,
        charges: &[Charge<'_>],
        now: Micros,
    ) -> Result<Vec<u8>, StoreError> {
        let command = |name, script: &str| {
            let mut command = redis::cmd(name);
            command.arg(script).arg(charges.len());
            for charge in charges {
                command.arg(layout::key_name(&self.config.prefix, &charge.gauge.table, charge.key));
            }
            command.arg(layout::argument(operation, charges, if self.callers_clock.load(Relaxed) { now } else { 0 }));
            command
        };
        let connection = self.connection.load_full().ok_or(StoreError::Unavailable)?;
        let run = async {
            match connection.query(&command("EVALSHA", &DECIDE_HASH)).await {
                Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                    connection.query(&command("EVAL", DECIDE)).await
                }
                other => other,
            }
        };
        self.account(&connection, within(Duration::from_micros(self.config.timeout), run).await)
    }

    pub async fn ban(&self, network: IpNet, span: Micros) -> Result<(), StoreError> {
        let connection = self.connection.load_full().ok_or(StoreError::Unavailable)?;
        self.account(
            &connection,
            within(self.patience(), self.sync_bans(&connection, Some((network.to_string(), span)))).await,
        )
    }

    fn patience(&self) -> Duration {
        PATIENCE.max(Duration::from_micros(self.config.timeout))
    }

    /// Counts a failure, and gives up on a connection that keeps failing.
    fn account<T>(&self, connection: &Arc<Connection>, result: RedisResult<T>) -> Result<T, StoreError> {
        match result {
            Ok(value) => {
                if self.strikes.load(Relaxed) > 0 {
                    self.strikes.store(0, Relaxed);
                }
                Ok(value)
            }
            Err(error) => {
                self.errors.fetch_add(1, Relaxed);
                let in_use = self.connection.load().as_ref().is_some_and(|current| Arc::ptr_eq(current, connection));
                if in_use && self.strikes.fetch_add(1, Relaxed) + 1 >= STRIKES {
                    self.begin_outage(&error);
                }
                Err(StoreError::Unavailable)
            }
        }
    }

    fn begin_outage(&self, cause: &RedisError) {
        self.connection.store(None);
        if !self.reported.swap(true, Relaxed) {
            let policy = format!("{:?}", self.config.on_error).to_lowercase();
            tracing::warn!(
                "{:?} is not usable ({cause}); on_error = \"{policy}\" applies until it recovers",
                self.config
            );
        }
    }

    /// Connects if there is no connection, and sees that the one there is can write.
    async fn probe(&self) {
        let check = async {
            let connection = match self.connection.load_full() {
                Some(connection) if self.is_primary(&connection).await => connection,
                _ => Arc::new(self.connect().await?),
            };
            // On a cluster this goes to every primary. An outage ends only once Redis is as quick as
            // requests need it to be.
            let allowed =
                if self.reported.load(Relaxed) { Duration::from_micros(self.config.timeout) } else { self.patience() };
            within(allowed, connection.query::<()>(&redis::cmd("PING"))).await?;
            self.sync_bans(&connection, None).await.map(|()| connection)
        };
        match within(self.patience() * (1 + self.config.nodes.len() as u32), check).await {
            Ok(connection) => {
                self.connection.store(Some(connection));
                if self.reported.swap(false, Relaxed) {
                    self.strikes.store(0, Relaxed);
                    tracing::info!("{:?} is back; limits are shared again", self.config);
                }
            }
            Err(error) => {
                self.errors.fetch_add(1, Relaxed);
                self.begin_outage(&error);
            }
        }
    }

    async fn sync_bans(&self, connection: &Connection, change: Option<(String, Micros)>) -> RedisResult<()> {
        let (mut command, sent) = (redis::cmd("EVAL"), self.clock.now());
        command.arg(BANS).arg(1).arg(layout::bans_name(&self.config.prefix)).arg(change);
        let (time, bans): (Micros, Vec<(String, f64)>) = connection.query(&command).await?;
        if !self.callers_clock.load(Relaxed) {
            self.note_time(time, sent);
        }
        self.bans.replace(
            bans.into_iter().filter_map(|(network, until)| Some((network.parse().ok()?, until as Micros))).collect(),
        );
        Ok(())
    }

    /// A replaced primary takes writes for some seconds more, so the sentinels are asked each time.
    async fn is_primary(&self, connection: &Connection) -> bool {
        match (connection, &self.config.topology) {
            (Connection::Single(_, address), Topology::Sentinel { primary }) => {
                self.ask_sentinels(primary).await.ok().is_none_or(|current| current == **address)
            }
            _ => true,
        }
    }

    async fn connect(&self) -> RedisResult<Connection> {
        let address = match &self.config.topology {
            Topology::Single => self.config.nodes.concat(),
            Topology::Sentinel { primary } => self.ask_sentinels(primary).await?,
            Topology::Cluster => {
                let urls = self.config.nodes.iter().map(|node| self.config.url(node));
                // No retries: a script whose reply was lost may have run.
                let client = ClusterClient::builder(urls)
                    .retries(0)
                    .connection_timeout(PATIENCE)
                    .response_timeout(self.patience());
                return Ok(Connection::Cluster(client.build()?.get_async_connection().await?));
            }
        };
        Ok(Connection::Single(open(&self.config.url(&address)).await?, address.into()))
    }

    async fn ask_sentinels(&self, primary: &str) -> RedisResult<String> {
        let ask = async |url: String| {
            let mut question = redis::cmd("SENTINEL");
            let answer: Option<(String, u16)> =
                question.arg("get-master-addr-by-name").arg(primary).query_async(&mut open(&url).await?).await?;
            let (host, port) =
                answer.ok_or((ErrorKind::InvalidClientConfig, "the sentinel knows no primary of that name"))?;
            Ok(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
        };
        let mut answer = Err((ErrorKind::InvalidClientConfig, "there is no sentinel").into());
        for url in self.config.nodes.iter().flat_map(|node| self.config.sentinel_urls(node)) {
            answer = within(PATIENCE / 2, ask(url)).await;
            if answer.is_ok() {
                break;
            }
        }
        answer
    }
}

async fn open(url: &str) -> RedisResult<MultiplexedConnection> {
    let settings = AsyncConnectionConfig::new().set_connection_timeout(Some(PATIENCE)).set_response_timeout(None);
    Client::open(url)?.get_multiplexed_async_connection_with_config(&settings).await
}

async fn within<T>(limit: Duration, work: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    timeout(limit, work).await.unwrap_or_else(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into()))
}
