//! HTTP/1 on a connection: requests, pauses between them, a WebSocket, and a lingering close.

use std::{pin::Pin, rc::Rc, time::Duration};

use hyper::{server::conn::http1::Builder, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, split},
    time::timeout,
};

use super::{
    connection::{Connection, Handler, Tunnel},
    head::MAX_HEAD_BYTES,
    socket::Socket,
    timer::{Alarm, ConnectionTimer},
};
use crate::proxy::transport::{MAX_BUFFER, MAX_FIELDS};

/// How long, in all and between bytes, we go on reading from a client that we have answered.
const LINGER: Duration = Duration::from_secs(30);
const LINGER_SILENCE: Duration = Duration::from_secs(2);

const REQUEST_TIMEOUT: &[u8] = b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";

/// Why hyper has stopped serving the connection.
enum Ending {
    /// The last response is sent, or the client has closed.
    Finished,
    Failed(hyper::Error),
    Alarm(Alarm),
}

pub async fn serve<H: Handler>(mut socket: Socket, connection: Rc<Connection<H>>, timer: &mut ConnectionTimer) {
    // Boxed, so that hyper's state and buffers are freed while the connection is idle.
    while let Some(idle) = Box::pin(serve_until_idle(socket, &connection, timer)).await {
        socket = idle;
        tokio::select! {
            biased;
            has_input = socket.wait_for_input() => if !has_input { return },
            () = timer.idle_expired() => return,
        }
    }
}

/// Gives the socket back if the connection is idle, and `None` once it is closed.
async fn serve_until_idle<H: Handler>(
    socket: Socket,
    connection: &Rc<Connection<H>>,
    timer: &mut ConnectionTimer,
) -> Option<Socket> {
    let mut builder = Builder::new();
    builder.preserve_header_case(true).title_case_headers(true).writev(false).header_read_timeout(None);
    builder.max_headers(MAX_FIELDS).max_header_size(MAX_HEAD_BYTES).max_buf_size(MAX_BUFFER);
    let service = service_fn(|request| H::handle(connection.clone(), request));
    let mut http = builder.serve_connection(TokioIo::new(socket), service);
    let ending = loop {
        let alarm = tokio::select! {
            biased;
            result = &mut http => break result.map_or_else(Ending::Failed, |()| Ending::Finished),
            alarm = timer.alarm() => alarm,
        };
        match alarm {
            Alarm::Draining => Pin::new(&mut http).graceful_shutdown(),
            alarm => break Ending::Alarm(alarm),
        }
    };
    let parts = http.into_parts();
    let mut socket = parts.io.into_inner();
    let has_unparsed_input = !parts.read_buf.trim_ascii().is_empty();
    socket.put_back(&parts.read_buf);
    drop(parts.read_buf);

    match (ending, connection.take_tunnel()) {
        (Ending::Alarm(Alarm::Idle), _) => return Some(socket),
        (Ending::Finished, Some(tunnel)) => {
            let _busy = connection.state.busy();
            tokio::select! {
                () = Box::pin(relay(socket, *tunnel)) => {}
                () = timer.expired() => {}
            }
        }
        (Ending::Finished, None) => {
            tokio::select! {
                biased;
                _ = socket.flush() => {}
                () = timer.expired() => return None,
            }
            if has_unparsed_input || connection.state.has_unread_body() {
                linger(socket, b"", LINGER).await;
            }
        }
        (Ending::Alarm(Alarm::HeadTimeout), _) if has_unparsed_input => {
            connection.handler.on_unreadable_head();
            linger(socket, REQUEST_TIMEOUT, LINGER_SILENCE).await;
        }
        (Ending::Failed(error), _) if error.is_parse() => {
            connection.handler.on_unreadable_head();
            tracing::debug!(peer = %connection.peer.address, "the request cannot be read: {error}");
            linger(socket, b"", LINGER).await;
        }
        (Ending::Failed(_) | Ending::Alarm(Alarm::StallTimeout), _) => socket.reset(),
        (Ending::Alarm(_), _) => {}
    }
    None
}

/// Carries a WebSocket's bytes both ways until either side closes. Its ticket lasts that long.
async fn relay(client: Socket, Tunnel { app, ticket: _ticket }: Tunnel) {
    let (mut from_client, mut to_client) = split(client);
    let (mut from_app, mut to_app) = split(TokioIo::new(app));
    tokio::select! {
        _ = copy(&mut from_client, &mut to_app) => {}
        _ = copy(&mut from_app, &mut to_client) => {}
    }
}

/// Sends `response`, then discards input for up to `limit`. Closing a socket with unread input
/// resets it, and a client that is still writing would never get to read what we sent.
async fn linger(mut socket: Socket, response: &[u8], limit: Duration) {
    let send_and_discard = async {
        let _ = socket.write_all(response).await;
        let _ = socket.shutdown().await;
        let mut discarded = vec![0; 16 * 1024];
        while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, socket.read(&mut discarded)).await {}
    };
    let _ = timeout(limit, send_and_discard).await;
}
