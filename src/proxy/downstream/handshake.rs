//! What comes before HTTP on a connection: a PROXY header, and TLS.

use std::{io, net::IpAddr, rc::Rc};

use proxy_header::{ParseConfig, ProxyHeader};
use tokio::{io::AsyncReadExt, net::TcpStream};
use tokio_rustls::TlsAcceptor;

use super::{encrypted::Encrypted, state::ConnectionState};
use crate::{config::Config, proxy::transport::Io, request::canonical};

/// The longest PROXY header that is read. Those of real balancers are a few hundred bytes.
const MAX_PROXY_HEADER: usize = 4096;

/// The other end of a connection, as the PROXY header gives it if there was one.
#[derive(Clone, Copy)]
pub struct Peer {
    pub address: IpAddr,
    /// It speaks TLS, to us or to the balancer.
    pub is_secure: bool,
}

/// A connection that is ready for HTTP.
pub struct Opened {
    pub stream: Box<dyn Io>,
    pub peer: Peer,
    pub is_http2: bool,
}

/// Whether the first bytes of a connection are a PROXY header. Leading line ends may have been dropped.
pub fn is_proxy_header(bytes: &[u8]) -> bool {
    let bytes = bytes.trim_ascii_start();
    [&b"PROXY TCP"[..], b"PROXY UNKNOWN", b"\0\r\nQUIT\n"].iter().any(|start| bytes.starts_with(start))
}

/// `None` if it fails, which is logged. `on_proxy_header` is called if one stands where TLS should begin.
pub async fn handshake(
    stream: TcpStream,
    address: IpAddr,
    tls: bool,
    config: &Config,
    state: Rc<ConnectionState>,
    on_proxy_header: impl FnOnce(),
) -> Option<Opened> {
    match try_handshake(stream, Peer { address, is_secure: tls }, tls, config, state, on_proxy_header).await {
        Ok(opened) => Some(opened),
        Err(error) => {
            tracing::debug!(peer = %address, "the connection did not open: {error}");
            None
        }
    }
}

/// Its steps are boxed, so that a plain connection does not carry their buffers all its life.
async fn try_handshake(
    mut stream: TcpStream,
    mut peer: Peer,
    tls: bool,
    config: &Config,
    state: Rc<ConnectionState>,
    on_proxy_header: impl FnOnce(),
) -> io::Result<Opened> {
    if config.proxy_protocol && config.policy.client.trusted_proxies.contains(peer.address) {
        let header = Box::pin(read_proxy_header(&mut stream)).await?;
        if let Some(proxied) = header.proxied_address() {
            peer.address = canonical(proxied.source.ip());
        }
        peer.is_secure |= header.ssl().is_some_and(|ssl| ssl.client_ssl());
    }
    if tls {
        let mut start = [0; 16];
        let length = stream.peek(&mut start).await?;
        if is_proxy_header(&start[..length]) {
            on_proxy_header();
        }
        return Box::pin(accept_tls(Encrypted { stream, state }, peer, config)).await;
    }
    Ok(Opened { stream: Box::new(stream), peer, is_http2: false })
}

pub(super) async fn accept_tls(stream: impl Io + 'static, peer: Peer, config: &Config) -> io::Result<Opened> {
    let settings = config.tls.as_ref().ok_or(io::ErrorKind::Unsupported)?.server.clone();
    let stream = Box::new(TlsAcceptor::from(settings).accept(stream).await?);
    let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    Ok(Opened { stream, peer, is_http2 })
}

/// Peeks before it reads, so that it takes no byte beyond the header.
async fn read_proxy_header(stream: &mut TcpStream) -> io::Result<ProxyHeader<'static>> {
    let mut buffer = [0; MAX_PROXY_HEADER];
    let mut taken = 0;
    loop {
        let seen = taken + stream.peek(&mut buffer[taken..]).await?;
        match ProxyHeader::parse(&buffer[..seen], ParseConfig::default()) {
            Ok((header, length)) => {
                let header = header.into_owned();
                stream.read_exact(&mut buffer[taken..length.max(taken)]).await?;
                return Ok(header);
            }
            Err(proxy_header::Error::BufferTooShort) if taken < seen && seen < MAX_PROXY_HEADER => {
                taken += stream.read_exact(&mut buffer[taken..seen]).await?;
            }
            Err(_) => return Err(io::Error::other("a trusted proxy sent no valid PROXY header")),
        }
    }
}
