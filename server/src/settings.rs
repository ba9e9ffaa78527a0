//! The part of the configuration that a reload replaces.

use std::net::SocketAddr;

use anyhow::{Result, bail};
use tokio_rustls::TlsAcceptor;

use crate::config::Config;
use crate::tls;

/// A request uses those that were in force when it came.
pub(crate) struct Settings {
    pub(crate) config: Config,
    pub(crate) tls: Option<TlsAcceptor>,
}

impl Settings {
    /// Reads the certificate, and refuses what would be unsafe on `address`.
    pub(crate) fn new(config: Config, address: SocketAddr) -> Result<Self> {
        if !address.ip().to_canonical().is_loopback() && config.tenants.is_empty() {
            bail!(
                "will not listen on {address} without tokens, since anyone could then run code. Add \
                 a tenant to the configuration (`oncevm token` shows how), or listen on loopback"
            );
        }
        config.check_secrets_need_tokens()?;
        Ok(Self { tls: config.tls.as_ref().map(tls::acceptor).transpose()?, config })
    }
}
