//! A connection to one server or sentinel.

use std::{io, pin::pin, time::Duration};

use redis::{
    AsyncConnectionConfig, Cmd, ErrorKind, FromRedisValue, RedisConnectionInfo, RedisError, RedisResult,
    aio::MultiplexedConnection,
};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    task::JoinHandle,
    time::timeout,
};
use tokio_rustls::TlsConnector;

use crate::config::{Login, RedisConfig};

/// The least time allowed for connecting and probing, which no request waits for.
pub const TIMEOUT: Duration = Duration::from_secs(1);

/// The most scripts that one server is given at once. It runs that many in a few milliseconds.
pub const MAX_IN_FLIGHT: usize = 256;

/// Commands are pipelined on it. Dropping it closes it.
pub struct Connection {
    commands: MultiplexedConnection,
    driver: JoinHandle<()>,
}

impl Connection {
    pub async fn to_server(config: &RedisConfig, address: &str) -> RedisResult<Self> {
        Self::open(config, address, config.logins.iter(), config.database).await
    }

    /// A sentinel may have no password, or the servers' own.
    pub async fn to_sentinel(config: &RedisConfig, address: &str) -> RedisResult<Self> {
        Self::open(config, address, [&None].into_iter().chain(&config.logins), 0).await
    }

    /// Tries each login until one is accepted, and gives the first refusal if none is.
    async fn open(
        config: &RedisConfig,
        address: &str,
        logins: impl Iterator<Item = &Option<Login>>,
        database: u32,
    ) -> RedisResult<Self> {
        let mut refusal = None;
        for login in logins {
            let mut info = RedisConnectionInfo::default().set_db(database.into()).set_skip_set_lib_name();
            if let Some(login) = login {
                info = info.set_password(&login.password);
                if let Some(user) = &login.user {
                    info = info.set_username(user);
                }
            }
            match Self::log_in(config, address, &info).await {
                Err(error) if is_login_refused(&error) => drop(refusal.get_or_insert(error)),
                other => return other,
            }
        }
        Err(refusal.unwrap_or_else(|| (ErrorKind::InvalidClientConfig, "there is no login").into()))
    }

    async fn log_in(config: &RedisConfig, address: &str, info: &RedisConnectionInfo) -> RedisResult<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let connection = match &config.tls {
            Some(tls) => {
                let host = host_of(address).trim_matches(['[', ']']);
                let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
                Self::over(TlsConnector::from(tls.client.clone()).connect(name, stream).await?, info).await?
            }
            None => Self::over(stream, info).await?,
        };
        connection.query::<()>(&redis::cmd("PING")).await?;
        Ok(connection)
    }

    async fn over(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        info: &RedisConnectionInfo,
    ) -> RedisResult<Self> {
        // With room for all, no command waits to be queued, and so none is overtaken.
        let settings =
            AsyncConnectionConfig::new().set_response_timeout(None).set_pipeline_buffer_size(2 * MAX_IN_FLIGHT);
        let (commands, driver) = MultiplexedConnection::new_with_config(info, stream, settings).await?;
        Ok(Self { commands, driver: tokio::spawn(driver) })
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        command.query_async(&mut self.commands.clone()).await
    }

    pub fn is_closed(&self) -> bool {
        self.driver.is_finished()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

pub fn host_of(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host)
}

pub fn is_login_refused(error: &RedisError) -> bool {
    error.kind() == ErrorKind::AuthenticationFailed || error.code() == Some("NOAUTH")
}

/// The time allowed for a command that no client's request waits for.
pub fn background_timeout(config: &RedisConfig) -> Duration {
    TIMEOUT.max(config.timeout.into())
}

/// The limit is counted in parts, so that a pause of this process, however long, uses up only one.
pub async fn with_timeout<T>(limit: Duration, work: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    const PARTS: u32 = 8;
    let mut work = pin!(work);
    for _ in 0..PARTS {
        if let Ok(result) = timeout(limit / PARTS, &mut work).await {
            return result;
        }
    }
    Err(io::Error::from(io::ErrorKind::TimedOut).into())
}
