//! What comes before HTTP on a connection: a PROXY header, and TLS.

use std::{io, net::IpAddr};

use proxy_header::{ParseConfig, ProxyHeader};
use tokio::{io::AsyncReadExt, net::TcpStream};
use tokio_rustls::TlsAcceptor;

use super::{Site, socket::Io};
use crate::request::canonical;

/// The longest PROXY header that is read. Those of real balancers are a few hundred bytes.
const MAX_HEADER: usize = 4096;

pub struct Opened {
    pub stream: Box<dyn Io>,
    pub peer: IpAddr,
    /// The client speaks TLS, to us or to the balancer.
    pub secure: bool,
    pub http2: bool,
}

pub async fn open(mut stream: TcpStream, mut peer: IpAddr, tls: bool, site: &Site) -> io::Result<Opened> {
    let mut secure = tls;
    if site.config.proxy_protocol && site.limiter.client.trusted_proxies.contains(peer) {
        let header = Box::pin(read_proxy_header(&mut stream)).await?;
        peer = header.proxied_address().map_or(peer, |proxied| canonical(proxied.source.ip()));
        secure |= header.ssl().is_some_and(|ssl| ssl.client_ssl());
    }
    if !tls {
        return Ok(Opened { stream: Box::new(stream), peer, secure, http2: false });
    }
    let settings = site.config.tls.as_ref().ok_or(io::ErrorKind::Unsupported)?.server.clone();
    let stream = Box::new(Box::pin(TlsAcceptor::from(settings).accept(stream)).await?);
    Ok(Opened { http2: stream.get_ref().1.alpn_protocol() == Some(b"h2"), stream, peer, secure })
}

/// Peeks before it reads, so that it takes no byte beyond the header.
async fn read_proxy_header(stream: &mut TcpStream) -> io::Result<ProxyHeader<'static>> {
    let (mut buffer, mut taken) = ([0; MAX_HEADER], 0);
    loop {
        let seen = taken + stream.peek(&mut buffer[taken..]).await?;
        let (header, end) = match ProxyHeader::parse(&buffer[..seen], ParseConfig::default()) {
            Ok((header, length)) => (Some(header.into_owned()), length),
            Err(proxy_header::Error::BufferTooShort) if taken < seen && seen < MAX_HEADER => (None, seen),
            Err(_) => return Err(io::Error::other("a trusted proxy sent no valid PROXY header")),
        };
        taken += stream.read_exact(&mut buffer[taken..end.max(taken)]).await?;
        if let Some(header) = header {
            return Ok(header);
        }
    }
}
