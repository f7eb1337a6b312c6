//! HTTP/1 on a connection: requests, rests between them, a WebSocket, and a gentle close.

use std::{rc::Rc, time::Duration};

use hyper::{server::conn::http1::Builder, service::service_fn, upgrade::Upgraded};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, split},
    time::timeout,
};

use super::Connection;
use crate::proxy::{
    activity::{Alarm, Watch},
    exchange::handle,
    head::{MAX_BYTES, MAX_FIELDS},
    socket::{MAX_BUFFER, Socket},
};

/// How long, in all and between bytes, we go on reading from a client that we have answered.
const LINGER: Duration = Duration::from_secs(30);
const LINGER_SILENCE: Duration = Duration::from_secs(2);

const REQUEST_TIMEOUT: &[u8] = b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";

pub async fn serve(mut socket: Socket, connection: Rc<Connection>, watch: &mut Watch) {
    loop {
        // Boxed, so that hyper's state and buffers are freed while the connection rests.
        let Some(resting) = Box::pin(serve_until_rest(socket, &connection, watch)).await else {
            return;
        };
        socket = resting;
        tokio::select! {
            biased;
            has_input = socket.has_input() => if !has_input { return },
            () = watch.end_of_rest() => return,
        }
    }
}

/// Gives the socket back if the connection is only resting.
async fn serve_until_rest(socket: Socket, connection: &Rc<Connection>, watch: &mut Watch) -> Option<Socket> {
    let mut builder = Builder::new();
    builder.preserve_header_case(true).title_case_headers(true).writev(false).header_read_timeout(None);
    builder.max_headers(MAX_FIELDS).max_header_size(MAX_BYTES).max_buf_size(MAX_BUFFER);
    let mut http =
        builder.serve_connection(TokioIo::new(socket), service_fn(|request| handle(connection.clone(), request)));
    let ending = loop {
        tokio::select! {
            biased;
            result = &mut http => break Ok(result),
            alarm = watch.alarm() => match alarm {
                Alarm::Draining => std::pin::Pin::new(&mut http).graceful_shutdown(),
                alarm => break Err(alarm),
            },
        }
    };
    let parts = http.into_parts();
    let (mut socket, more_was_sent) = (parts.io.into_inner(), !parts.read_buf.trim_ascii().is_empty());
    socket.unread(&parts.read_buf);
    drop((parts.read_buf, parts.service));
    match (ending, connection.tunnel.take()) {
        (Err(Alarm::Resting), _) => return Some(socket),
        (Ok(Ok(())), Some(tunnel)) => {
            let ((app, _ticket), _busy) = (*tunnel, connection.busy());
            tokio::select! {
                () = Box::pin(join(socket, app)) => {}
                _ = watch.end() => {}
            }
        }
        (Err(Alarm::HeadLate), _) if more_was_sent => {
            connection.worker.hub.count_unreadable();
            drop(timeout(LINGER_SILENCE, linger(socket, REQUEST_TIMEOUT)).await);
        }
        (Ok(Err(error)), _) if error.is_parse() => {
            connection.worker.hub.count_unreadable();
            tracing::debug!(peer = %connection.peer, "the request cannot be read: {error}");
            drop(timeout(LINGER, linger(socket, b"")).await);
        }
        (Ok(Ok(())), _) => {
            tokio::select! {
                biased;
                _ = socket.flush() => {}
                _ = watch.end() => return None,
            }
            if more_was_sent || connection.activity.unread.get() {
                drop(timeout(LINGER, linger(socket, b"")).await);
            }
        }
        (Ok(Err(_)) | Err(Alarm::Stalled), _) => socket.reset(),
        _ => {}
    }
    None
}

/// Carries a WebSocket's bytes both ways until either side closes.
async fn join(client: Socket, app: Upgraded) {
    let ((mut from_client, mut to_client), (mut from_app, mut to_app)) = (split(client), split(TokioIo::new(app)));
    tokio::select! {
        _ = copy(&mut from_client, &mut to_app) => {}
        _ = copy(&mut from_app, &mut to_client) => {}
    }
}

/// Says `last_words`, then discards input. Closing a socket with unread input resets it, and a
/// client that is still writing would never get to read our answer.
async fn linger(mut socket: Socket, last_words: &[u8]) {
    let _ = socket.write_all(last_words).await;
    let _ = socket.shutdown().await;
    let mut discarded = vec![0; 16 * 1024];
    while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, socket.read(&mut discarded)).await {}
}
