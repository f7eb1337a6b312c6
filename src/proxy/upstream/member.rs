//! One URL of an upstream as all threads see it: its addresses, and whether it can be reached.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use crossbeam_utils::atomic::AtomicCell;
use rustls::ClientConfig;
use tokio::{
    net::{TcpStream, UnixStream, lookup_host},
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::resolver::Resolver;
use crate::{
    algorithm::{Span, Timestamp},
    config::{Endpoint, Member},
    proxy::transport::{Io, set_tcp_options},
};

/// How long a member that could not be reached is passed over.
const PASSED_OVER: Span = Span::from_secs(5);

#[derive(Default)]
pub struct MemberState {
    /// Every request reads it, and only connecting writes it.
    down_until: AtomicCell<Option<Timestamp>>,
    resolver: Resolver,
}

impl MemberState {
    pub fn is_up(&self, now: Timestamp) -> bool {
        self.down_until.load().is_none_or(|until| until <= now)
    }

    pub fn on_connected(&self) {
        self.down_until.store(None);
    }

    pub fn on_unreachable(&self, now: Timestamp) {
        self.down_until.store(Some(now + PASSED_OVER));
        self.resolver.expire();
    }

    /// Opens a connection, TLS included, within `limit`.
    pub async fn connect(
        &self,
        member: &Member,
        tls: Option<&Arc<ClientConfig>>,
        limit: Duration,
    ) -> io::Result<Box<dyn Io>> {
        let connect = async {
            let stream: Box<dyn Io> = match &member.endpoint {
                Endpoint::Unix(path) => Box::new(UnixStream::connect(path).await?),
                Endpoint::Tcp { host, port } => {
                    let stream = connect_to_any(&self.resolve(host, *port).await?, limit).await?;
                    match member.tls_name.clone().zip(tls) {
                        Some((name, tls)) => Box::new(TlsConnector::from(tls.clone()).connect(name, stream).await?),
                        None => Box::new(stream),
                    }
                }
            };
            Ok(stream)
        };
        timeout(limit, connect).await?
    }

    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        let look_up = || {
            let name = (host.to_owned(), port);
            // Tokio resolves on its blocking threads.
            async move { Ok(lookup_host(name).await?.collect()) }
        };
        self.resolver.addresses(look_up).await
    }
}

async fn connect_to_any(addresses: &[SocketAddr], limit: Duration) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("the name has no address");
    for address in addresses {
        // Each has its share of the time, so that one that swallows packets hides no other.
        match timeout(limit / addresses.len().min(3) as u32, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => {
                set_tcp_options((&stream).into())?;
                return Ok(stream);
            }
            Ok(Err(error)) => failure = error,
            Err(late) => failure = late.into(),
        }
    }
    Err(failure)
}
