//! The service's certificate and key.

use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::config::Tls;

#[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds in seconds")]
pub(crate) fn crypto() -> CryptoProvider {
    ring::default_provider()
}

pub(crate) fn tls_acceptor(Tls { certificate, key }: &Tls) -> Result<TlsAcceptor, String> {
    let read = |path: &std::path::Path| {
        let bytes = crate::util::read_file(path, 1 << 20)?;
        Ok::<_, String>(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
    };
    let chain: Result<Vec<_>, pem::Error> =
        CertificateDer::pem_slice_iter(&read(certificate)?).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    let chain =
        chain.ok_or_else(|| format!("{} holds no PEM certificate", certificate.display()))?;
    let secret = PrivateKeyDer::from_pem_slice(&read(key)?)
        .map_err(|_| format!("{} holds no unencrypted PEM private key", key.display()))?;
    let mut config = ServerConfig::builder_with_provider(crypto().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret))
        .map_err(|error| format!("cannot use {certificate:?} with {key:?}: {error}"))?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config).into())
}
