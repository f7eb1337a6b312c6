//! HTTP/1 on a connection: requests, pauses between them, a WebSocket, and a lingering close.

use std::{future::poll_fn, pin::Pin, rc::Rc, task::Poll, time::Duration};

use bytes::Bytes;
use futures_util::FutureExt;
use hyper::{server::conn::http1::Builder, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{io::AsyncWriteExt, task::yield_now, time::timeout};

use super::{
    connection::{Connection, Handler},
    handshake::is_proxy_header,
    http1_socket::{Http1Socket, LineWatch},
    relay::relay,
    socket::Socket,
    timer::{Alarm, ConnectionTimer},
};
use crate::proxy::{
    capacity::sizes,
    transport::{MAX_BUFFER, MAX_FIELDS, MAX_HEAD_BYTES},
};

/// How long, in all and between bytes, we go on reading from a client that we have answered.
const LINGER: Duration = Duration::from_secs(30);
const LINGER_SILENCE: Duration = Duration::from_secs(2);

const REQUEST_TIMEOUT: &[u8] = b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";
pub const NO_ROOM: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n";

/// Why hyper has stopped serving the connection.
enum Ending {
    /// The last response is sent, or the client has closed.
    Finished,
    Failed(hyper::Error),
    Alarm(Alarm),
    /// The next request's target may need mending.
    OddTarget,
}

pub async fn serve<H: Handler>(mut socket: Socket, connection: &Rc<Connection<H>>, timer: &mut ConnectionTimer<'_>) {
    let watch = LineWatch::default();
    loop {
        watch.mend(&mut socket);
        // Boxed, so that hyper's state and buffers are freed while the connection is idle.
        let ending;
        (socket, ending) = Box::pin(run_hyper(socket, connection, &watch, timer)).await;
        match ending {
            Ending::OddTarget => {}
            Ending::Alarm(Alarm::Idle) => {
                tokio::select! {
                    biased;
                    has_input = socket.wait_for_input() => if !has_input { return },
                    () = timer.idle_expired() => if !connection.state.has_input_waiting() { return },
                }
                timer.on_input();
                // It has been spared, and now waits its turn like the others.
                if connection.state.has_input_waiting() {
                    yield_now().await;
                }
            }
            ending => return Box::pin(finish(socket, ending, connection, timer)).await,
        }
    }
}

/// Serves requests. It gives the socket back, with what hyper had read and not used.
async fn run_hyper<H: Handler>(
    socket: Socket,
    connection: &Rc<Connection<H>>,
    watch: &LineWatch,
    timer: &mut ConnectionTimer<'_>,
) -> (Socket, Ending) {
    let mut builder = Builder::new();
    // With vectored writes hyper keeps a response's part until it is written, and makes no copy of it.
    builder.preserve_header_case(true).title_case_headers(true).writev(true).header_read_timeout(None);
    builder.max_headers(MAX_FIELDS).max_header_size(MAX_HEAD_BYTES).max_buf_size(MAX_BUFFER);
    let socket = Http1Socket::new(socket, connection.account.memory(sizes::HTTP1), watch);
    let service = service_fn(|request| connection.serve_request(request));
    let mut http = builder.serve_connection(TokioIo::new(socket), service);
    let ending = loop {
        let served = poll_fn(|cx| match http.poll_unpin(cx) {
            Poll::Ready(result) => Poll::Ready(result.map_or_else(Ending::Failed, |()| Ending::Finished)),
            // Hyper may still have the end of the last response to write.
            Poll::Pending if watch.has_withheld() && !connection.state.is_write_blocked() => {
                Poll::Ready(Ending::OddTarget)
            }
            Poll::Pending => Poll::Pending,
        });
        let alarm = tokio::select! {
            biased;
            ending = served => break ending,
            alarm = timer.alarm() => alarm,
        };
        match alarm {
            Alarm::Draining => Pin::new(&mut http).graceful_shutdown(),
            alarm => break Ending::Alarm(alarm),
        }
    };
    let parts = http.into_parts();
    let mut socket = parts.io.into_inner().into_inner();
    socket.put_back(&parts.read_buf);
    (socket, ending)
}

/// Takes a connection that is done with HTTP to its close.
async fn finish<H: Handler>(
    mut socket: Socket,
    ending: Ending,
    connection: &Connection<H>,
    timer: &mut ConnectionTimer<'_>,
) {
    let state = &connection.state;
    let has_unparsed_input = !socket.unread.trim_ascii().is_empty();
    match (ending, connection.take_tunnel()) {
        // Hyper does not wait for a 101 to be written. If it has not been, the client cannot follow.
        (Ending::Finished, Some(tunnel)) if !state.is_write_blocked() => {
            let _busy = state.busy();
            tokio::select! {
                biased;
                () = relay(socket, *tunnel, &connection.account) => {}
                () = timer.tunnel_expired() => {}
            }
        }
        (Ending::Finished, None) if has_unparsed_input || state.has_unread_body() => {
            linger(socket, b"", LINGER, timer).await;
        }
        (Ending::Alarm(Alarm::HeadTimeout), _) if has_unparsed_input => {
            connection.handler.on_unreadable_head();
            linger(socket, REQUEST_TIMEOUT, LINGER_SILENCE, timer).await;
        }
        (Ending::Failed(error), _) if error.is_parse() => {
            connection.handler.on_unreadable_head();
            if state.requests() == 0 && is_proxy_header(&socket.unread) {
                connection.handler.on_unexpected_proxy_header(connection.peer.address);
            }
            tracing::debug!(peer = %connection.peer.address, "the request cannot be read: {error}");
            linger(socket, b"", LINGER, timer).await;
        }
        (Ending::Alarm(Alarm::Evicted), _) if state.is_unanswered() && !state.is_write_blocked() => {
            socket.write_all(NO_ROOM).now_or_never();
        }
        (Ending::Alarm(Alarm::Evicted), _) if timer.was_responding() => socket.reset_on_close(),
        (Ending::Failed(_) | Ending::Alarm(Alarm::StallTimeout), _) => socket.reset_on_close(),
        _ => {}
    }
}

/// Sends `response`, then discards input for up to `limit`. Closing a socket with unread input
/// resets it, and a client that is still writing would never get to read what we sent.
async fn linger(mut socket: Socket, response: &[u8], limit: Duration, timer: &mut ConnectionTimer<'_>) {
    let send_and_discard = async {
        socket.unread = Bytes::new();
        let _ = socket.write_all(response).await;
        let _ = socket.shutdown().await;
        while let Ok(true) = timeout(LINGER_SILENCE, socket.wait_for_input()).await {
            socket.unread = Bytes::new();
        }
    };
    tokio::select! {
        biased;
        _ = timeout(limit, send_and_discard) => {}
        () = timer.evicted_while_ending() => {}
    }
}
