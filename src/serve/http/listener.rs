//! Accepts connections, with or without TLS, and closes them gently.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::socket::{self, Patience, Socket};
use crate::serve::Service;
use crate::tell;

/// For a request's head, and for each direction of a connection.
const BUFFER_BYTES: usize = 64 << 10;

/// Returns when `closing` has been set and every request has been answered.
pub(crate) async fn accept(
    service: Arc<Service>,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    mut closing: watch::Receiver<bool>,
) {
    let router = super::router(&service);
    let (most, timeout) =
        (service.config.http.max_connections.get(), service.config.http.client_timeout());
    let mut connections = JoinSet::new();
    // Oldest first. They give way at the limit, or anyone could keep tenants and probes out.
    let mut strangers: VecDeque<(AbortHandle, Arc<Peer>)> = VecDeque::new();
    loop {
        let is_full = connections.len() >= most;
        tokio::select! {
            _ = closing.changed() => break,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if !is_full || !strangers.is_empty() => match accepted {
                Ok((stream, address)) => {
                    if is_full || strangers.len() >= most {
                        strangers.retain(|(task, peer)| {
                            !task.is_finished() && !peer.is_known.load(Ordering::Relaxed)
                        });
                    }
                    let peer = Arc::new(Peer { address, is_known: false.into() });
                    let (router, closing) = (router.clone(), closing.clone());
                    let connection = Connection { router, peer: peer.clone(), timeout, closing };
                    let task = connections.spawn(connection.open(stream, tls.clone()));
                    if is_full {
                        // With none to give way, this one is over the limit, and the last for now.
                        let Some((oldest, _)) = strangers.pop_front() else { continue };
                        oldest.abort();
                    }
                    strangers.push_back((task, peer));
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

/// The other end of a connection.
pub(super) struct Peer {
    pub(super) address: SocketAddr,
    /// Whether it has made a request that a tenant may.
    pub(super) is_known: AtomicBool,
}

struct Connection {
    router: Router,
    peer: Arc<Peer>,
    timeout: Duration,
    closing: watch::Receiver<bool>,
}

impl Connection {
    async fn open(self, stream: TcpStream, tls: Option<TlsAcceptor>) {
        // The server stops looking for the end once a client has sent more than its request.
        let Ok(hung_up) = socket::hang_up(&stream) else { return };
        tokio::select! {
            () = self.secure(stream, tls) => {}
            () = hung_up => {}
        }
    }

    async fn secure(self, stream: TcpStream, tls: Option<TlsAcceptor>) {
        let patience = Patience::new(self.timeout);
        let socket = Socket::new(stream, patience.clone());
        let Some(tls) = tls else { return self.serve(socket, patience).await };
        if let Ok(Ok(stream)) = timeout(self.timeout, tls.accept(socket)).await {
            self.serve(stream, patience).await;
        }
    }

    async fn serve(
        mut self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        patience: Patience,
    ) {
        let routes = TowerToHyperService::new(self.router);
        let answer = service_fn(|mut request: hyper::Request<_>| {
            patience.renew();
            request.extensions_mut().insert(self.peer.clone());
            request.extensions_mut().insert(patience.clone());
            routes.call(request)
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(self.timeout).max_buf_size(BUFFER_BYTES);
        // Bodies are then held, and so counted, until they are sent, and never copied.
        http.writev(true);
        let mut connection =
            pin!(http.serve_connection(TokioIo::new(stream), answer).with_upgrades());
        // An error is the client's own business.
        tokio::select! {
            _ = &mut connection => return,
            _ = self.closing.changed() => connection.as_mut().graceful_shutdown(),
        }
        let _ = connection.await;
    }
}
