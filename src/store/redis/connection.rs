//! Connecting to a single Redis, to the primary that sentinels name, or to a cluster.

use std::{io, sync::Arc, time::Duration};

use redis::{
    AsyncConnectionConfig, Client, Cmd, ErrorKind, FromRedisValue, RedisResult, aio::MultiplexedConnection,
    cluster::ClusterClient, cluster_async::ClusterConnection,
};

use crate::config::{RedisConfig, Topology};

/// The least time allowed for connecting and probing, which no request waits for.
pub const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub enum RedisConnection {
    Single { connection: MultiplexedConnection, address: Arc<str> },
    Cluster(ClusterConnection),
}

impl RedisConnection {
    pub async fn open(config: &RedisConfig) -> RedisResult<Self> {
        let address = match &config.topology {
            Topology::Single => config.nodes.concat(),
            Topology::Sentinel { primary } => find_primary(config, primary).await?,
            Topology::Cluster => {
                let urls = config.nodes.iter().map(|node| config.url(node));
                // No retries: a script whose reply was lost may have run.
                let client = ClusterClient::builder(urls)
                    .retries(0)
                    .connection_timeout(TIMEOUT)
                    .response_timeout(background_timeout(config));
                return Ok(Self::Cluster(client.build()?.get_async_connection().await?));
            }
        };
        Ok(Self::Single { connection: connect(&config.url(&address)).await?, address: address.into() })
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self.clone() {
            Self::Single { mut connection, .. } => command.query_async(&mut connection).await,
            Self::Cluster(mut connection) => command.query_async(&mut connection).await,
        }
    }

    /// Whether the sentinels now name another primary. The old one takes writes for some seconds more.
    pub async fn is_replaced(&self, config: &RedisConfig) -> bool {
        match (self, &config.topology) {
            (Self::Single { address, .. }, Topology::Sentinel { primary }) => {
                find_primary(config, primary).await.is_ok_and(|current| current != **address)
            }
            _ => false,
        }
    }
}

/// The time allowed for a command that no client's request waits for.
pub fn background_timeout(config: &RedisConfig) -> Duration {
    TIMEOUT.max(config.timeout.into())
}

pub async fn with_timeout<T>(limit: Duration, work: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    match tokio::time::timeout(limit, work).await {
        Ok(result) => result,
        Err(_) => Err(io::Error::from(io::ErrorKind::TimedOut).into()),
    }
}

async fn connect(url: &str) -> RedisResult<MultiplexedConnection> {
    let settings = AsyncConnectionConfig::new().set_connection_timeout(Some(TIMEOUT)).set_response_timeout(None);
    Client::open(url)?.get_multiplexed_async_connection_with_config(&settings).await
}

/// The primary's address, from the first sentinel that gives it.
async fn find_primary(config: &RedisConfig, name: &str) -> RedisResult<String> {
    let mut failure = (ErrorKind::InvalidClientConfig, "there is no sentinel").into();
    for url in config.nodes.iter().flat_map(|node| config.sentinel_urls(node)) {
        match with_timeout(TIMEOUT / 2, ask_sentinel(&url, name)).await {
            Ok(address) => return Ok(address),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn ask_sentinel(url: &str, name: &str) -> RedisResult<String> {
    let mut connection = connect(url).await?;
    let primary: Option<(String, u16)> =
        redis::cmd("SENTINEL").arg("get-master-addr-by-name").arg(name).query_async(&mut connection).await?;
    let (host, port) = primary.ok_or((ErrorKind::InvalidClientConfig, "the sentinel knows no primary of that name"))?;
    Ok(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
}
