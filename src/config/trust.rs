//! What the certificate of an `https://` upstream or of Redis is checked against.

use std::{cell::OnceCell, sync::Arc};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
    sign::{CertifiedKey, SingleCertAndKey},
};

use super::{
    node::Node,
    pem::{chain, provider},
};

/// The system's roots, which are read once for a whole file.
#[derive(Default)]
pub(super) struct Trust {
    system: OnceCell<Arc<RootCertStore>>,
}

impl Trust {
    /// Settings that trust the system's roots, and what is in `ca`, and show `own` to a server that asks.
    pub fn client(
        &self,
        server: Node<'_>,
        ca: Option<Node<'_>>,
        own: Option<Arc<CertifiedKey>>,
    ) -> Option<Arc<ClientConfig>> {
        let mut roots = self.system.get_or_init(system_roots).clone();
        let mut listed = Vec::new();
        if let Some(ca) = ca {
            listed = chain(ca)?;
            ca.check(listed.iter().try_for_each(|root| Arc::make_mut(&mut roots).add(root.clone())))?;
        }
        server.require(!roots.is_empty(), "this system has no CA roots: install ca-certificates, or give `ca`")?;
        let by_roots = server.check(WebPkiServerVerifier::builder_with_provider(roots, provider()).build())?;
        let builder =
            server.check(ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions())?;
        let verifier = Arc::new(Verifier { by_roots, listed });
        let builder = builder.dangerous().with_custom_certificate_verifier(verifier);
        Some(Arc::new(match own {
            Some(own) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own))),
            None => builder.with_no_client_auth(),
        }))
    }
}

fn system_roots() -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.into()
}

/// The usual checks, except that a certificate which is itself listed in `ca` needs no issuer.
///
/// `openssl req -x509` marks its certificate as an authority's, which the usual checks refuse in a
/// server, and by default gives it no name that they read.
#[derive(Debug)]
struct Verifier {
    by_roots: Arc<WebPkiServerVerifier>,
    listed: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.by_roots.verify_server_cert(end_entity, intermediates, name, ocsp, now) {
            // Dates are checked first, so any other error means that they hold.
            Err(Error::InvalidCertificate(error)) if self.listed.contains(end_entity) && !is_about_dates(&error) => {
                match verify_server_name(&ParsedCertificate::try_from(end_entity)?, name) {
                    Err(error) if !names_nobody(&error) => Err(error),
                    _ => Ok(ServerCertVerified::assertion()),
                }
            }
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.by_roots.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.by_roots.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.by_roots.supported_verify_schemes()
    }
}

fn is_about_dates(error: &CertificateError) -> bool {
    use CertificateError::{Expired, ExpiredContext, NotValidYet, NotValidYetContext};
    matches!(error, Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. })
}

fn names_nobody(error: &Error) -> bool {
    matches!(
        error,
        Error::InvalidCertificate(CertificateError::NotValidForNameContext { presented, .. }) if presented.is_empty()
    )
}
