//! What things take, in bytes. Hyper and rustls do not say, so these come from measuring resident
//! memory: the benchmark's `counted` row puts their sums beside what is really taken.

use std::ops::Range;

const KB: usize = 1024;

/// A client's connection with no buffers: its task, its socket and its account.
pub const CONNECTION: usize = 4 * KB;

/// A TLS session, with the buffer that it keeps for small records.
pub const TLS: usize = 10 * KB;

/// Hyper's state and its first buffers, for HTTP/1 with a client.
pub const HTTP1: usize = 24 * KB;

/// The same for HTTP/2, with its tables of headers.
pub const HTTP2: usize = 36 * KB;

/// What an HTTP/2 connection keeps for each of the most streams that it has had at once.
pub const STREAM_SLOT: usize = KB;

/// A connection to an app, with hyper's state and its first buffers.
pub const APP_CONNECTION: usize = 20 * KB;

/// An open request: its task and its parsed head.
pub const REQUEST: usize = 4 * KB;

/// What is left of that once it has its response.
pub const RESPONSE: usize = KB;

/// Each header field's share of the maps that hold it.
pub const FIELD: usize = 160;

/// A WebSocket's relay, beyond its two connections.
pub const TUNNEL: usize = 2 * KB;

/// What a connection with one ordinary request holds, from its first byte to a download. When room is
/// made these all weigh the same, or a few more headers would make a new request the first to go.
pub const ORDINARY: Range<usize> = CONNECTION + HTTP1..96 * KB;
