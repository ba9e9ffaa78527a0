//! Accepts connections, with or without TLS, and closes them gently.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::socket::{Patience, Socket};
use crate::serve::Service;
use crate::serve::config::Tls;
use crate::tell;

/// For a request's head, and for each direction of a connection.
const BUFFER_BYTES: usize = 64 << 10;

#[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds in seconds")]
pub(crate) fn crypto() -> CryptoProvider {
    ring::default_provider()
}

pub(crate) fn tls_acceptor(Tls { certificate, key }: &Tls) -> Result<TlsAcceptor, String> {
    let read = |path: &std::path::Path| {
        let bytes = crate::read_file(path, 1 << 20)?;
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

/// Returns when `closing` has been set and every request has been answered.
pub(crate) async fn accept(
    service: Arc<Service>,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    mut closing: watch::Receiver<bool>,
) {
    let router = super::router(&service);
    let mut connections = JoinSet::new();
    loop {
        // At the limit, others wait in the kernel's backlog.
        let has_room = connections.len() < service.config.http.max_connections.get();
        tokio::select! {
            _ = closing.changed() => break,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if has_room => match accepted {
                Ok((stream, peer)) => {
                    let timeout = service.config.http.client_timeout();
                    let connection = Connection { router: router.clone(), peer, timeout, closing: closing.clone() };
                    connections.spawn(connection.open(stream, tls.clone()));
                }
                Err(error) => {
                    tell(format_args!("cannot accept a connection: {error}"));
                    sleep(Duration::from_millis(100)).await;
                }
            },
        }
    }
    drop(listener);
    while connections.join_next().await.is_some() {}
}

struct Connection {
    router: Router,
    peer: SocketAddr,
    timeout: Duration,
    closing: watch::Receiver<bool>,
}

impl Connection {
    async fn open(self, stream: TcpStream, tls: Option<TlsAcceptor>) {
        let patience = Patience::new(self.timeout);
        let socket = Socket::new(stream, patience.clone());
        let Some(tls) = tls else { return self.serve(socket, patience).await };
        if let Ok(Ok(stream)) = timeout(self.timeout, tls.accept(socket)).await {
            self.serve(stream, patience).await;
        }
    }

    async fn serve(mut self, stream: impl AsyncRead + AsyncWrite + Unpin, patience: Patience) {
        let routes = TowerToHyperService::new(self.router);
        let answer = service_fn(|mut request: hyper::Request<_>| {
            patience.renew();
            request.extensions_mut().insert(self.peer);
            routes.call(request)
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(self.timeout).max_buf_size(BUFFER_BYTES);
        // Bodies are then held, and so counted, until they are sent, and never copied.
        http.writev(true);
        let mut connection = pin!(http.serve_connection(TokioIo::new(stream), answer));
        // An error is the client's own business.
        tokio::select! {
            _ = &mut connection => return,
            _ = self.closing.changed() => connection.as_mut().graceful_shutdown(),
        }
        let _ = connection.await;
    }
}
