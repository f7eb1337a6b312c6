//! HTTP/2 on a connection. Every stream is a request of its own.

use std::{pin::pin, rc::Rc};

use hyper::{rt::Executor, server::conn::http2::Builder, service::service_fn};
use hyper_util::rt::TokioIo;

use super::Connection;
use crate::proxy::{
    activity::{Alarm, Watch},
    exchange::handle,
    head::MAX_BYTES,
    socket::{MAX_BUFFER, Socket},
};

pub const MAX_STREAMS: u32 = 100;

/// A stream's window is a small part of the connection's, so that a few uploads which are being
/// held do not stop the others.
const STREAM_WINDOW: u32 = 256 * 1024;
const CONNECTION_WINDOW: u32 = 4 * 1024 * 1024;

#[derive(Clone)]
struct ThisThread;

impl<F: Future<Output: 'static> + 'static> Executor<F> for ThisThread {
    fn execute(&self, stream: F) {
        tokio::task::spawn_local(stream);
    }
}

pub async fn serve(socket: Socket, connection: Rc<Connection>, watch: &mut Watch) {
    connection.activity.multiplexed.set(true);
    let mut builder = Builder::new(ThisThread);
    builder.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_BYTES as u32).max_send_buf_size(MAX_BUFFER);
    builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    let service = service_fn(|request| Box::pin(handle(connection.clone(), request)));
    let mut http = pin!(builder.serve_connection(TokioIo::new(socket), service));
    // The client is told to go, and is cut off if it is still unwanted at the next alarm.
    let mut told_to_go = false;
    loop {
        tokio::select! {
            biased;
            _ = &mut http => return,
            alarm = watch.alarm() => match alarm {
                Alarm::Resting => {}
                Alarm::Draining => http.as_mut().graceful_shutdown(),
                Alarm::Unwanted if !told_to_go => {
                    http.as_mut().graceful_shutdown();
                    told_to_go = true;
                }
                Alarm::Unwanted | Alarm::HeadLate | Alarm::Stalled => return,
            },
        }
    }
}
