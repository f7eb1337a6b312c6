//! HTTP/2 on a connection. Every stream is a request of its own.

use std::{
    cell::RefCell,
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::FutureExt;
use hyper::{rt::Executor, server::conn::http2::Builder, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, Sleep, sleep};

use super::{
    connection::{Connection, Handler, MAX_STREAMS},
    socket::Socket,
    state::{ConnectionState, WaitsFor},
    timer::{Alarm, ConnectionTimer},
};
use crate::proxy::{
    capacity::{Account, Turn, sizes},
    request_body::STREAM_WINDOW,
    transport::{MAX_BUFFER, MAX_HEAD_BYTES},
};

/// Room for every stream's window. With less, uploads that the app is not reading yet could use it all,
/// and those that it is reading would never end. What each stream holds is counted on its own.
const CONNECTION_WINDOW: u32 = MAX_STREAMS * STREAM_WINDOW;

/// The slowest client, in bytes a second, that gets to take all that the kernel holds for it before an
/// idle connection is closed. Anything that it sent after the close would have that discarded.
const SLOWEST_CLIENT: u64 = 32 * 1024;
const KERNEL_BUFFER: u64 = 128 * 1024;

pub async fn serve<H: Handler>(socket: Socket, connection: &Rc<Connection<H>>, timer: &mut ConnectionTimer<'_>) {
    let state = &connection.state;
    state.on_http2();
    let account = connection.account.clone();
    let mut builder =
        Builder::new(StreamExecutor { account, state: state.clone(), stall_timeout: timer.stall_timeout() });
    builder
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .max_send_buf_size(MAX_BUFFER);
    builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    let memory = RefCell::new(connection.account.memory(sizes::HTTP2));
    let service = service_fn(|request| {
        memory.borrow_mut().raise_to(sizes::HTTP2 + sizes::STREAM_SLOT * state.open() as usize);
        Box::pin(connection.serve_request(request))
    });
    let mut http = pin!(builder.serve_connection(TokioIo::new(socket), service));
    loop {
        let alarm = tokio::select! {
            biased;
            _ = &mut http => return,
            alarm = timer.alarm() => alarm,
        };
        match alarm {
            Alarm::Idle => {}
            Alarm::Draining => http.as_mut().graceful_shutdown(),
            Alarm::HeadTimeout | Alarm::StallTimeout => return,
            Alarm::Unwanted | Alarm::Evicted => {
                // Hyper would now wait for the answer to a ping, which a client need never send.
                http.as_mut().graceful_shutdown();
                if (&mut http).now_or_never().is_some() || alarm == Alarm::Evicted {
                    return;
                }
                let to_take = Duration::from_millis(1000 * state.written().min(KERNEL_BUFFER) / SLOWEST_CLIENT);
                let taken_at: Instant = timer.since() + to_take;
                tokio::select! {
                    biased;
                    _ = &mut http => return,
                    is_in_use = timer.in_use_by(taken_at) => if !is_in_use { return },
                }
            }
        }
    }
}

/// Runs each stream on this thread, and resets one whose client takes nothing for `stall_timeout`.
#[derive(Clone)]
struct StreamExecutor {
    account: Rc<Account>,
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
        if this.executor.account.turn(cx) != Turn::Full {
            // Once its connection has gone, ending is all that it has to do.
            return if this.executor.state.is_closed() { Poll::Ready(()) } else { Poll::Pending };
        }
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
