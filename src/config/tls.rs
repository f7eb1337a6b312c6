//! `[tls]`.

use std::sync::Arc;

use rustls::{
    ServerConfig,
    client::verify_server_name,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::{ClientHello, ParsedCertificate, ResolvesServerCert},
    sign::CertifiedKey,
};

use super::{Listen, fields, node::Node};

#[derive(Clone, Debug)]
pub struct Tls {
    pub listen: Vec<Listen>,
    pub server: Arc<ServerConfig>,
    /// The port that plain requests are sent to.
    pub redirect: Option<u16>,
}

pub(super) fn provider() -> Arc<CryptoProvider> {
    aws_lc_rs::default_provider().into()
}

pub(super) fn read(node: Node<'_>) -> Option<Tls> {
    let table = node.table(fields::TLS)?;
    let listen = table.read("listen", |node| node.each(|item| item.parse())).unwrap_or(vec![Listen::everywhere(8443)]);
    let redirect = table.read("redirect", |node| match node.text()?.to_ascii_lowercase().as_str() {
        "true" => Some(443),
        "false" => None,
        _ => node.integer(1..=u16::MAX),
    });
    let certificates = BySni(table.need("certificates")?.each(certificate)?);
    let builder = node.check(ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions())?;
    let mut server = builder.with_no_client_auth().with_cert_resolver(Arc::new(certificates));
    server.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
    Some(Tls { listen, server: server.into(), redirect })
}

fn certificate(node: Node<'_>) -> Option<Arc<CertifiedKey>> {
    let table = node.table(fields::CERTIFICATE)?;
    let cert = table.need("cert")?;
    let chain = chain(cert)?;
    let key = table.get("key").unwrap_or(cert);
    let private = PrivateKeyDer::from_pem_slice(key.file()?.as_bytes());
    let private = key.check(
        private.map_err(|_| "this file holds no private key in PEM form; an encrypted key must be decrypted first"),
    )?;
    let pair = CertifiedKey::from_der(chain, private, &provider()).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => "this key does not belong to the first certificate in `cert`".into(),
        other => format!("this certificate and key cannot be used: {other}"),
    });
    key.check(pair).map(Arc::new)
}

pub(super) fn chain(node: Node<'_>) -> Option<Vec<CertificateDer<'static>>> {
    let chain: Option<Vec<_>> = CertificateDer::pem_slice_iter(node.file()?.as_bytes()).map(Result::ok).collect();
    node.check(chain.filter(|chain| !chain.is_empty()).ok_or("this file holds no certificate in PEM form"))
}

/// Picks the first certificate that is valid for the name asked for, wildcards included.
#[derive(Debug)]
struct BySni(Vec<Arc<CertifiedKey>>);

impl ResolvesServerCert for BySni {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().and_then(|name| ServerName::try_from(name).ok());
        let fits = |pair: &&Arc<CertifiedKey>| {
            let parsed = pair.end_entity_cert().and_then(ParsedCertificate::try_from);
            name.as_ref().is_some_and(|name| parsed.and_then(|parsed| verify_server_name(&parsed, name)).is_ok())
        };
        self.0.iter().find(fits).or(self.0.first()).cloned()
    }
}
