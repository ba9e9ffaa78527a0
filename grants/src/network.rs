//! How the host reaches servers.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::Proxy;
use crate::http::Authority;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The limit per host name.
const MAX_ADDRESSES_TRIED: usize = 4;

/// Resolves names and connects, for every grant. The default methods use the host's resolver and
/// sockets.
pub trait Network: Send + Sync {
    /// The addresses of a name.
    fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        Ok((host, port).to_socket_addrs()?.collect())
    }

    /// The host's own addresses, which are not part of the public web.
    fn own_addresses(&self) -> io::Result<Vec<IpAddr>> {
        Ok(if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect())
    }

    /// Connects to an address. For egress, the address has already passed the grant's rules.
    fn connect(&self, address: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
        TcpStream::connect_timeout(&address, timeout)
    }
}

pub(crate) struct System;

impl Network for System {}

pub(crate) trait Stream: Read + Write {}

impl<T: Read + Write> Stream for T {}

/// A server, and where it is.
#[derive(Clone)]
pub(crate) struct Destination {
    pub(crate) server: Authority,
    /// `None` if only the proxy resolves its name.
    pub(crate) addresses: Option<Vec<SocketAddr>>,
}

/// Reaches servers, directly or through the operator's proxy.
#[derive(Clone)]
pub(crate) struct Dialer {
    pub(crate) network: Arc<dyn Network>,
    pub(crate) proxy: Option<Arc<Proxy>>,
}

impl Dialer {
    pub(crate) fn locate(&self, server: &Authority) -> io::Result<Destination> {
        let is_for_proxy = self.proxy.as_ref().is_some_and(|it| it.resolves(&server.host));
        let addresses = (!is_for_proxy).then(|| self.resolve(server)).transpose()?;
        Ok(Destination { server: server.clone(), addresses })
    }

    /// Also returns the server's address, if the host knows it.
    pub(crate) fn connect(
        &self,
        Destination { server, addresses }: &Destination,
    ) -> io::Result<(TcpStream, Option<SocketAddr>)> {
        let connected = match (addresses, &self.proxy) {
            (None, Some(proxy)) => self.tunnel(proxy, &server.to_string()).map(|it| (it, None)),
            _ => first_success(addresses.as_deref().unwrap_or_default(), |address| {
                let socket = match &self.proxy {
                    Some(proxy) if proxy.carries(&server.host, address.ip()) => {
                        let target = SocketAddr::new(address.ip().to_canonical(), address.port());
                        self.tunnel(proxy, &target.to_string())
                    }
                    _ => self.dial(address),
                };
                Ok((socket?, Some(address)))
            }),
        };
        connected.map_err(|error| io::Error::new(error.kind(), format!("cannot connect: {error}")))
    }

    fn resolve(&self, server: &Authority) -> io::Result<Vec<SocketAddr>> {
        match server.address() {
            Some(address) => Ok(vec![(address, server.port).into()]),
            None => (self.network.resolve(&server.host, server.port))
                .map_err(|error| io::Error::other(format!("cannot resolve its name: {error}"))),
        }
    }

    fn dial(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let socket = self.network.connect(address, CONNECT_TIMEOUT)?;
        let _ = socket.set_nodelay(true);
        Ok(socket)
    }

    fn tunnel(&self, proxy: &Proxy, target: &str) -> io::Result<TcpStream> {
        let open = || {
            let socket = first_success(&self.resolve(&proxy.server)?, |it| self.dial(it))?;
            proxy.open_tunnel(&socket, target).map(|()| socket)
        };
        open().map_err(|error| io::Error::new(error.kind(), format!("the host's proxy: {error}")))
    }
}

fn first_success<T>(
    addresses: &[SocketAddr],
    connect: impl Fn(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let mut last = io::Error::other("its name has no address");
    for address in addresses.iter().take(MAX_ADDRESSES_TRIED) {
        match connect(*address) {
            Ok(connected) => return Ok(connected),
            Err(error) => last = error,
        }
    }
    Err(last)
}

/// Trusts the host's certificates, or those that `SSL_CERT_FILE` or `SSL_CERT_DIR` names.
pub(crate) fn start_tls<'a>(
    stream: impl Stream + 'a,
    server: &Authority,
) -> io::Result<Box<dyn Stream + 'a>> {
    static CONFIG: LazyLock<Result<Arc<ClientConfig>, rustls::Error>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds in seconds")]
        let provider = rustls::crypto::ring::default_provider();
        let builder = ClientConfig::builder_with_provider(provider.into());
        let builder = builder.with_safe_default_protocol_versions()?;
        Ok(builder.with_root_certificates(roots).with_no_client_auth().into())
    });
    let name = ServerName::try_from(server.host.clone()).map_err(io::Error::other)?;
    let session = CONFIG.clone().and_then(|config| ClientConnection::new(config, name));
    Ok(Box::new(StreamOwned::new(session.map_err(io::Error::other)?, stream)))
}
