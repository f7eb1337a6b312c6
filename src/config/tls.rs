//! `[tls]`.

use std::sync::Arc;

use rustls::{
    ServerConfig,
    client::verify_server_name,
    pki_types::ServerName,
    server::{ClientHello, ParsedCertificate, ResolvesServerCert},
    sign::CertifiedKey,
};

use super::{
    Listen, fields,
    node::Node,
    pem::{certified_key, provider},
};

#[derive(Clone, Debug)]
pub struct Tls {
    pub listen: Vec<Listen>,
    pub server: Arc<ServerConfig>,
    /// The port that plain requests are sent to.
    pub redirect: Option<u16>,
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
    certified_key(table.need("cert")?, table.get("key"))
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
