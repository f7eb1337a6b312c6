//! Certificates, and TLS and HTTP/2 clients that trust them.

use std::{
    fs,
    io::{self, BufReader},
    net::{SocketAddr, TcpStream},
    path::PathBuf,
    sync::Arc,
};

use bytes::Bytes;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
    crypto::aws_lc_rs::default_provider, pki_types::PrivateKeyDer,
};
use tempfile::TempDir;
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{Wire, connect};

/// A self-signed certificate, also as files.
pub struct Certificate {
    pair: rcgen::CertifiedKey<rcgen::KeyPair>,
    folder: TempDir,
}

impl Wire {
    /// The server's side of TLS. The handshake comes with the first read.
    pub fn accept_tls(self, settings: &Arc<ServerConfig>) -> Wire<StreamOwned<ServerConnection, TcpStream>> {
        Wire(BufReader::new(StreamOwned::new(ServerConnection::new(settings.clone()).unwrap(), self.0.into_inner())))
    }
}

impl Certificate {
    pub fn new(name: &str) -> Self {
        Self::self_signed(&rcgen::CertificateParams::new([name.to_owned()]).unwrap())
    }

    pub fn self_signed(params: &rcgen::CertificateParams) -> Self {
        let signing_key = rcgen::KeyPair::generate().unwrap();
        let pair = rcgen::CertifiedKey { cert: params.self_signed(&signing_key).unwrap(), signing_key };
        let made = Self { pair, folder: TempDir::new().unwrap() };
        fs::write(made.file("pem"), made.pair.cert.pem()).unwrap();
        fs::write(made.file("key"), made.pair.signing_key.serialize_pem()).unwrap();
        made
    }

    /// `ending` is `pem` or `key`.
    pub fn file(&self, ending: &str) -> PathBuf {
        self.folder.path().join(format!("server.{ending}"))
    }

    pub fn entry(&self) -> String {
        format!("{{ cert = {:?}, key = {:?} }}", self.file("pem"), self.file("key"))
    }

    /// Lines of configuration for a TLS port with this certificate.
    pub fn config(&self) -> String {
        format!("tls.listen = '127.0.0.1:0'; tls.certificates = [{}]", self.entry())
    }

    pub fn server(&self) -> Arc<ServerConfig> {
        let key = PrivateKeyDer::Pkcs8(self.pair.signing_key.serialize_der().into());
        ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![self.pair.cert.der().clone()], key)
            .unwrap()
            .into()
    }

    fn client(&self, protocol: &str) -> Arc<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add(self.pair.cert.der().clone()).unwrap();
        let mut client = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        client.alpn_protocols = vec![protocol.into()];
        client.into()
    }

    pub fn connect(
        &self,
        address: SocketAddr,
        name: &str,
        protocol: &str,
    ) -> Wire<StreamOwned<ClientConnection, TcpStream>> {
        let session = ClientConnection::new(self.client(protocol), name.to_owned().try_into().unwrap()).unwrap();
        Wire(BufReader::new(StreamOwned::new(session, connect(address).0.into_inner())))
    }

    /// Begins TLS with `localhost`.
    pub async fn secure(
        &self,
        stream: tokio::net::TcpStream,
        protocol: &str,
    ) -> io::Result<TlsStream<tokio::net::TcpStream>> {
        TlsConnector::from(self.client(protocol)).connect("localhost".try_into().unwrap(), stream).await
    }

    /// An HTTP/2 connection to `localhost`.
    pub async fn http2(&self, address: SocketAddr) -> h2::client::SendRequest<Bytes> {
        let stream = tokio::net::TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (sender, connection) = h2::client::handshake(self.secure(stream, "h2").await.unwrap()).await.unwrap();
        tokio::spawn(connection);
        sender
    }
}

/// A request for HTTP/2, written as for [`super::head_of`].
pub fn http2_request(request: &str) -> http::Request<()> {
    let mut lines = request.lines();
    let (method, target) = lines.next().unwrap().split_once(' ').unwrap();
    let builder = http::Request::builder().method(method).uri(format!("https://localhost{target}"));
    lines
        .filter_map(|line| line.split_once(": "))
        .fold(builder, |builder, (name, value)| builder.header(name, value))
        .body(())
        .unwrap()
}

/// Sends a request with no body, and reads all of the answer.
pub async fn ask_http2(
    sender: &h2::client::SendRequest<Bytes>,
    request: &str,
) -> Result<http::Response<Vec<u8>>, h2::Error> {
    let (response, _) = sender.clone().ready().await?.send_request(http2_request(request), true)?;
    let ((head, mut stream), mut body) = (response.await?.into_parts(), Vec::new());
    while let Some(data) = stream.data().await.transpose()? {
        stream.flow_control().release_capacity(data.len())?;
        body.extend(data);
    }
    Ok(http::Response::from_parts(head, body))
}
