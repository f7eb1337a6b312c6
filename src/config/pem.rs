//! Certificates and keys in the files that a configuration names.

use std::sync::Arc;

use rustls::{
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};

use super::node::Node;

/// It is always named, since an app that uses the layer may have several and no default.
pub(super) fn provider() -> Arc<CryptoProvider> {
    aws_lc_rs::default_provider().into()
}

/// A chain and its key, which is in the same file if no other is given.
pub(super) fn certified_key(cert: Node<'_>, key: Option<Node<'_>>) -> Option<Arc<CertifiedKey>> {
    let chain = chain(cert)?;
    let key = key.unwrap_or(cert);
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
