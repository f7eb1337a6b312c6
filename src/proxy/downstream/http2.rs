//! HTTP/2 on a connection. Every stream is a request of its own.

use std::{
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll},
    time::Duration,
};

use hyper::{rt::Executor, server::conn::http2::Builder, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::time::{Sleep, sleep};

use super::{
    connection::{Connection, Handler, MAX_STREAMS},
    head::MAX_HEAD_BYTES,
    socket::Socket,
    state::{ConnectionState, WaitsFor},
    timer::{Alarm, ConnectionTimer},
};
use crate::proxy::transport::MAX_BUFFER;

/// A stream's window is a small part of the connection's, so that a few uploads which are being
/// held do not stop the others.
const STREAM_WINDOW: u32 = 256 * 1024;
const CONNECTION_WINDOW: u32 = 4 * 1024 * 1024;

pub async fn serve<H: Handler>(socket: Socket, connection: Rc<Connection<H>>, timer: &mut ConnectionTimer) {
    let state = &connection.state;
    state.on_http2();
    let mut builder = Builder::new(StreamExecutor { state: state.clone(), stall_timeout: timer.stall_timeout() });
    builder
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .max_send_buf_size(MAX_BUFFER);
    builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    let service = service_fn(|request| Box::pin(H::handle(connection.clone(), request)));
    let mut http = pin!(builder.serve_connection(TokioIo::new(socket), service));
    loop {
        let alarm = tokio::select! {
            biased;
            _ = &mut http => return,
            alarm = timer.alarm() => alarm,
        };
        match alarm {
            Alarm::Idle => {}
            // A connection that has made no request has nothing left to send.
            Alarm::Unwanted if !state.has_had_a_request() => return,
            Alarm::Draining | Alarm::Unwanted => {
                http.as_mut().graceful_shutdown();
                state.on_go_away();
            }
            Alarm::HeadTimeout | Alarm::StallTimeout => return,
        }
    }
}

/// Runs each stream on this thread, and resets one whose client takes nothing for `stall_timeout`.
#[derive(Clone)]
struct StreamExecutor {
    state: Rc<ConnectionState>,
    stall_timeout: Duration,
}

impl<F: Future<Output = ()> + 'static> Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        tokio::task::spawn_local(StreamTask { stream, executor: self.clone(), stall_timer: None });
    }
}

pin_project_lite::pin_project! {
    struct StreamTask<F> {
        #[pin]
        stream: F,
        executor: StreamExecutor,
        // Runs while the response waits for the client.
        #[pin]
        stall_timer: Option<Sleep>,
    }
}

impl<F: Future<Output = ()>> Future for StreamTask<F> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut this = self.project();
        let polled = this.stream.poll(cx);
        // Only this stream's body can have been polled just now.
        let progress = this.executor.state.take_response_progress();
        if polled.is_ready() {
            return polled;
        }
        match progress {
            Some(WaitsFor::Client) => this.stall_timer.set(Some(sleep(this.executor.stall_timeout))),
            Some(WaitsFor::App) => this.stall_timer.set(None),
            None => {}
        }
        this.stall_timer.as_pin_mut().map_or(Poll::Pending, |timer| timer.poll(cx))
    }
}
