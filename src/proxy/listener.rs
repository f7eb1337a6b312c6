//! Listening sockets, which all threads share, and the loop that accepts from one.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    rc::Rc,
    time::Duration,
};

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::{Worker, connection};
use crate::{config::Listen, request::canonical};

const BACKLOG: i32 = 4096;

pub struct Listener {
    pub socket: TcpListener,
    pub address: SocketAddr,
    pub secure: bool,
}

impl Listener {
    /// Binds one of `all`. SO_REUSEPORT stays off: with it, a second instance would silently take
    /// half the traffic and double every limit.
    pub fn bind(listen: Listen, all: &[Listen], secure: bool) -> io::Result<Self> {
        let v4_is_listed =
            all.iter().any(|other| other.port == listen.port && other.address.is_some_and(|address| address.is_ipv4()));
        let bind = |address: IpAddr| {
            let address = SocketAddr::new(address, listen.port);
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            if address.is_ipv6() {
                socket.set_only_v6(v4_is_listed)?;
            }
            socket.set_reuse_address(true)?;
            socket.set_nonblocking(true)?;
            // Accepted sockets inherit these, which saves the calls for each.
            keep_alive(&(&socket).into())?;
            socket.bind(&address.into())?;
            socket.listen(BACKLOG)?;
            let socket = TcpListener::from(socket);
            Ok(Self { address: socket.local_addr()?, socket, secure })
        };
        let bound: io::Result<Self> = match listen.address {
            Some(address) => bind(address),
            // The host may have no IPv6.
            None => bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|error: io::Error| match error.kind() {
                io::ErrorKind::AddrInUse => Err(error),
                _ => bind(Ipv4Addr::UNSPECIFIED.into()),
            }),
        };
        bound.map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {listen}: {error}")))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { socket: self.socket.try_clone()?, ..*self })
    }
}

/// Sends without delay, and finds a vanished peer within 60 + 4 × 10 seconds.
pub(super) fn keep_alive(socket: &SockRef<'_>) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    // Otherwise a steady, slow reader frees too little of a large buffer to wake us, and looks stalled.
    #[cfg(target_os = "linux")]
    socket.set_tcp_notsent_lowat(256 * 1024)?;
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10)).with_retries(4),
    )
}

/// Serves the listener's connections on this thread, until the future is dropped.
pub async fn accept(listener: Listener, worker: Rc<Worker>) -> io::Result<()> {
    let socket = tokio::net::TcpListener::from_std(listener.socket)?;
    loop {
        let accepted = socket.accept().await;
        let local = worker.local();
        match accepted {
            Ok((stream, peer)) => {
                let policy = &local.site.limiter.client;
                let peer = policy.client(canonical(peer.ip()));
                let bounded = !peer.exempt && !policy.trusted_proxies.contains(peer.address);
                if let Some(slot) = worker
                    .hub
                    .census
                    .admit(bounded.then_some(peer.network), local.site.config.max_connections_per_ip)
                    .await
                {
                    tokio::task::spawn_local(connection::serve(
                        worker.clone(),
                        stream,
                        peer.address,
                        listener.secure,
                        slot,
                    ));
                    // Lets another thread take the next one, so that a burst spreads.
                    tokio::task::yield_now().await;
                }
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            // Out of descriptors or memory. The socket stays readable, so going straight on would spin.
            Err(error) => {
                if worker.hub.fault_lines.allows(local.site.limiter.shared.clock.now()) {
                    tracing::warn!("cannot accept a connection: {error}");
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
