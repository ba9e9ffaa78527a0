//! The service's certificate and key.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::config::Tls;
use crate::util::read_file;

#[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds in seconds")]
pub(crate) fn crypto_provider() -> CryptoProvider {
    ring::default_provider()
}

pub(crate) fn acceptor(Tls { certificate, key }: &Tls) -> Result<TlsAcceptor> {
    let no_certificate = || format!("{} has no PEM certificate", certificate.display());
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&read_pem(certificate)?)
        .collect::<Result<_, _>>()
        .with_context(no_certificate)?;
    ensure!(!chain.is_empty(), no_certificate());
    // The parser's error is dropped, since it may quote the key.
    let secret = PrivateKeyDer::from_pem_slice(&read_pem(key)?)
        .map_err(|_| anyhow!("{} has no unencrypted PEM private key", key.display()))?;
    let mut config = ServerConfig::builder_with_provider(crypto_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret))
        .with_context(|| format!("cannot use {certificate:?} with {key:?}"))?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let bytes = read_file(path, 1 << 20)?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}
