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

use super::Connection;
use crate::proxy::{
    activity::{Activity, Alarm, Watch},
    exchange::handle,
    head::MAX_BYTES,
    socket::{MAX_BUFFER, Socket},
};

pub const MAX_STREAMS: u32 = 100;

/// A stream's window is a small part of the connection's, so that a few uploads which are being
/// held do not stop the others.
const STREAM_WINDOW: u32 = 256 * 1024;
const CONNECTION_WINDOW: u32 = 4 * 1024 * 1024;

/// Runs each stream on this thread, and resets one whose client takes nothing for `stall`.
#[derive(Clone)]
struct Streams {
    activity: Rc<Activity>,
    stall: Duration,
}

impl<F: Future<Output = ()> + 'static> Executor<F> for Streams {
    fn execute(&self, stream: F) {
        tokio::task::spawn_local(Stream { stream, owner: self.clone(), stalled: None });
    }
}

pin_project_lite::pin_project! {
    struct Stream<F> {
        #[pin]
        stream: F,
        owner: Streams,
        // Running while hyper has a part of the response, and does not ask for the next.
        #[pin]
        stalled: Option<Sleep>,
    }
}

impl<F: Future<Output = ()>> Future for Stream<F> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut this = self.project();
        let polled = this.stream.poll(cx);
        // Only this stream's body can have been polled just now.
        match this.owner.activity.handed_over.take() {
            _ if polled.is_ready() => return polled,
            Some(handed_over) => this.stalled.set(handed_over.then(|| sleep(this.owner.stall))),
            None => {}
        }
        this.stalled.as_pin_mut().map_or(Poll::Pending, |stalled| stalled.poll(cx))
    }
}

pub async fn serve(socket: Socket, connection: Rc<Connection>, watch: &mut Watch) {
    connection.activity.multiplexed.set(true);
    let mut builder = Builder::new(Streams { activity: connection.activity.clone(), stall: watch.timeouts.stall });
    builder.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_BYTES as u32).max_send_buf_size(MAX_BUFFER);
    builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    let service = service_fn(|request| Box::pin(handle(connection.clone(), request)));
    let mut http = pin!(builder.serve_connection(TokioIo::new(socket), service));
    loop {
        tokio::select! {
                    biased;
                    _ = &mut http => return,
                    alarm = watch.alarm() => match alarm {
                        Alarm::Resting => {}
                        // A connection that has made no request has nothing left to send.
        Alarm::Unwanted if connection.activity.requests.get() == 0 => return,
        Alarm::Draining | Alarm::Unwanted => {
                            http.as_mut().graceful_shutdown();
                            connection.activity.closing.set(connection.activity.requests.get() > 0);
                        }
                        Alarm::HeadLate | Alarm::Stalled => return,
                    },
                }
    }
}
