//! Accepting connections, and taking each from its first byte to its close.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    rc::Rc,
    time::Duration,
};

use tokio::{
    net::{TcpListener, TcpStream},
    task::{spawn_local, yield_now},
    time::sleep,
};

use super::{
    connection::{Connection, Handler},
    handshake::{Opened, handshake},
    http1, http2,
    listener::Listener,
    socket::Socket,
    state::ConnectionState,
    timer::ConnectionTimer,
};
use crate::{config::Config, limiter::ClientCountGuard, request::canonical};

/// The pause after an error in accepting. The socket stays readable, so going straight on would spin.
pub const ERROR_PAUSE: Duration = Duration::from_millis(100);

/// Serves the listener's connections on this thread, until the future is dropped.
pub async fn accept<H: Handler>(listener: Listener, handler: Rc<H>) -> io::Result<()> {
    let socket = TcpListener::from_std(listener.socket)?;
    accept_from(async || socket.accept().await, listener.secure, handler).await
}

pub(super) async fn accept_from<H: Handler>(
    mut next: impl AsyncFnMut() -> io::Result<(TcpStream, SocketAddr)>,
    tls: bool,
    handler: Rc<H>,
) -> ! {
    loop {
        match next().await {
            Ok((stream, peer)) => start_connection(handler.clone(), stream, canonical(peer.ip()), tls).await,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            // Descriptors or memory have run out.
            Err(error) => {
                handler.on_accept_error(&error);
                sleep(ERROR_PAUSE).await;
            }
        }
    }
}

/// Starts a task for the connection once there is room, or closes it if its peer has too many.
async fn start_connection<H: Handler>(handler: Rc<H>, stream: TcpStream, peer: IpAddr, tls: bool) {
    let config = handler.config();
    let policy = &config.policy.client;
    let client = policy.client(peer);
    let is_bounded = !client.exempt && !policy.trusted_proxies.contains(peer);
    let network = is_bounded.then_some(client.network);
    let Some(counted) = handler.connection_limits().acquire(network, config.max_connections_per_ip).await else {
        return;
    };
    spawn_local(serve(handler, async move |config| handshake(stream, peer, tls, config).await, counted));
    // Lets another thread take the next one, so that a burst spreads.
    yield_now().await;
}

/// Serves one connection, which `open` takes through its handshakes.
pub(super) async fn serve<H: Handler>(
    handler: Rc<H>,
    open: impl AsyncFnOnce(&Config) -> Option<Opened>,
    counted: ClientCountGuard,
) {
    let config = handler.config();
    let state = Rc::<ConnectionState>::default();
    let mut timer = ConnectionTimer::new(state.clone(), handler.connection_limits().clone(), config.timeouts);
    let opened = tokio::select! {
        biased;
        opened = open(&config) => opened,
        () = timer.expired() => None,
    };
    // A connection must not keep a configuration alive that a reload has replaced.
    drop(config);
    let Some(Opened { stream, peer, is_http2 }) = opened else { return };
    let socket = Socket::new(stream, state.clone());
    let connection = Rc::new(Connection::new(handler, peer, state, counted));
    if is_http2 {
        Box::pin(http2::serve(socket, connection, &mut timer)).await;
    } else {
        http1::serve(socket, connection, &mut timer).await;
    }
}
