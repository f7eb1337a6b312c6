//! What connections to clients and to apps have in common.

use std::{io, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
};

use super::capacity::Allocation;

/// The most that hyper may buffer in each direction of a connection. Only a large head takes that much.
pub const MAX_BUFFER: usize = 128 * 1024;

/// The most bytes in a request's head.
pub const MAX_HEAD_BYTES: usize = 64 * 1024;

/// The most header fields in a request or a response.
pub const MAX_FIELDS: usize = 256;

/// TCP, TLS or a Unix socket.
pub trait Io: AsyncRead + AsyncWrite + Unpin {
    /// The TCP stream beneath, if there is one.
    fn tcp(&self) -> Option<&TcpStream>;
}

/// A connection to an app that no longer speaks HTTP.
pub struct Upgraded {
    pub stream: Box<dyn Io>,
    /// What the app sent straight after its 101.
    pub unread: Vec<u8>,
    pub _allocations: [Allocation; 2],
}

impl Io for TcpStream {
    fn tcp(&self) -> Option<&TcpStream> {
        Some(self)
    }
}

impl Io for UnixStream {
    fn tcp(&self) -> Option<&TcpStream> {
        None
    }
}

impl<S: Io> Io for tokio_rustls::server::TlsStream<S> {
    fn tcp(&self) -> Option<&TcpStream> {
        self.get_ref().0.tcp()
    }
}

impl<S: Io> Io for tokio_rustls::client::TlsStream<S> {
    fn tcp(&self) -> Option<&TcpStream> {
        self.get_ref().0.tcp()
    }
}

/// Makes a socket send without delay, and find a vanished peer within 60 + 4 × 10 seconds.
pub fn set_tcp_options(socket: SockRef<'_>) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    // Otherwise a steady, slow reader frees too little of a large buffer to wake us, and looks stalled.
    #[cfg(target_os = "linux")]
    socket.set_tcp_notsent_lowat(64 * 1024)?;
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10)).with_retries(4),
    )
}

/// Keeps the kernel's buffers for a socket small. Left alone, they can grow to megabytes.
pub fn shrink_buffers(stream: &TcpStream) {
    let socket = SockRef::from(stream);
    let _ = socket.set_recv_buffer_size(24 * 1024);
    #[cfg(target_os = "linux")]
    let _ = socket.set_tcp_notsent_lowat(8 * 1024);
}
