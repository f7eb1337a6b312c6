//! Accepting connections, and taking each from its first byte to its close.

use std::{
    future::poll_fn,
    io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    rc::{Rc, Weak},
    task::Poll,
    time::Duration,
};

use ipnet::IpNet;
use socket2::SockRef;
use tokio::{
    net::{TcpListener, TcpStream},
    task::{spawn_local, yield_now},
    time::{sleep, timeout},
};

use super::{
    connection::{Connection, Handler},
    handshake::{Opened, handshake},
    http1, http2,
    limits::{Admitted, TurnedAway},
    listener::Listener,
    socket::Socket,
    state::ConnectionState,
    timer::{CHECK_EVERY, ConnectionTimer},
};
use crate::{
    config::Config,
    proxy::{
        capacity::{Registration, Standing, Turn, sizes},
        transport::shrink_buffers,
    },
    request::canonical,
};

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
        handler.capacity().resumed().await;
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

/// Starts a task for the connection once there is room, or closes it.
async fn start_connection<H: Handler>(handler: Rc<H>, stream: TcpStream, peer: IpAddr, tls: bool) {
    let config = handler.config();
    let client = bounded_client(peer, &config);
    let account = handler.capacity().open_account(client);
    match handler.connection_limits().acquire(account, client, config.max_connections_per_ip).await {
        Ok(admitted) => {
            if admitted.account.sockets_are_tight() {
                shrink_buffers(&stream);
            }
            let told = handler.clone();
            let open = async move |config: &Config, state| {
                handshake(stream, peer, tls, config, state, || told.on_unexpected_proxy_header(peer)).await
            };
            spawn_local(serve(handler, open, tls, admitted));
        }
        Err(TurnedAway::NoRoom) if !tls => drop(SockRef::from(&stream).send(http1::NO_ROOM)),
        Err(_) => {}
    }
    // Lets another thread take the next one, so that a burst spreads.
    yield_now().await;
}

/// The client whose connections are added up with this peer's. Trusted and exempt peers have none.
pub(super) fn bounded_client(peer: IpAddr, config: &Config) -> Option<IpNet> {
    let policy = &config.policy.client;
    let client = policy.client(peer);
    if client.exempt || policy.trusted_proxies.contains(peer) { None } else { Some(client.network) }
}

/// Serves one connection, which `open` takes through its handshakes.
pub(super) async fn serve<H: Handler>(
    handler: Rc<H>,
    open: impl AsyncFnOnce(&Config, Rc<ConnectionState>) -> Option<Opened>,
    tls: bool,
    admitted: Admitted,
) {
    let account = admitted.account.clone();
    let registration = account.register().await;
    let mut connection = Weak::new();
    {
        let _memory = account.memory(sizes::CONNECTION + if tls { sizes::TLS } else { 0 });
        let state = Rc::new(ConnectionState::new(&account));
        let mut serving = pin!(serve_until_closed(handler, open, admitted, &state, &registration, &mut connection));
        poll_fn(|cx| {
            match account.turn(cx) {
                Turn::Paused => return Poll::Pending,
                turn => state.set_may_read(turn == Turn::Full),
            }
            let was_evicted = registration.is_evicted();
            let polled = serving.as_mut().poll(cx);
            // All others wait for an evicted connection. So it has one turn to end well, or to be spared.
            if was_evicted && registration.is_evicted() { Poll::Ready(()) } else { polled }
        })
        .await;
    }
    if registration.is_evicted() {
        // Its streams, and its connections to apps, end in tasks of their own.
        yield_now().await;
        yield_now().await;
        registration.on_closed();
    }
    if connection.strong_count() > 0 {
        Box::pin(outlast_followed_requests(connection, &registration)).await;
    }
}

/// `opened_as` is set to the connection, which lives on while any of its requests does.
async fn serve_until_closed<H: Handler>(
    handler: Rc<H>,
    open: impl AsyncFnOnce(&Config, Rc<ConnectionState>) -> Option<Opened>,
    Admitted { account, descriptor: _descriptor, count }: Admitted,
    state: &Rc<ConnectionState>,
    registration: &Registration,
    opened_as: &mut Weak<Connection<H>>,
) {
    let config = handler.config();
    let mut timer =
        ConnectionTimer::new(state.clone(), registration, handler.connection_limits().clone(), config.timeouts);
    let opened = tokio::select! {
        biased;
        opened = open(&config, state.clone()) => opened,
        () = timer.expired() => None,
    };
    let Some(Opened { stream, peer, is_http2 }) = opened else { return };
    // A PROXY header may have named another peer.
    account.set_client(bounded_client(peer.address, &config));
    if config.policy.client.trusted_proxies.contains(peer.address) {
        timer.on_trusted_proxy();
    }
    // A connection must not keep a configuration alive that a reload has replaced.
    drop(config);
    let socket = Socket::new(stream, state.clone());
    let connection = Rc::new(Connection::new(handler, peer, account, state.clone(), count));
    *opened_as = Rc::downgrade(&connection);
    if is_http2 {
        Box::pin(http2::serve(socket, &connection, &mut timer)).await;
    } else {
        http1::serve(socket, &connection, &mut timer).await;
    }
}

/// Requests that are followed after their client has gone still take room, so they can still be evicted.
async fn outlast_followed_requests<H: Handler>(connection: Weak<Connection<H>>, registration: &Registration) {
    registration.set_standing(Standing::Active, tokio::time::Instant::now());
    while connection.upgrade().is_some_and(|connection| connection.is_following()) {
        if timeout(CHECK_EVERY, registration.evicted()).await.is_ok() {
            if let Some(connection) = connection.upgrade() {
                connection.abandon_followed_requests();
            }
            yield_now().await;
            return;
        }
    }
}
