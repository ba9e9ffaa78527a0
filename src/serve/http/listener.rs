//! Accepts connections, with or without TLS, and closes them gently.

use std::io;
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
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::connections::{Peer, Registration};
use super::socket::{self, Patience, Socket};
use crate::serve::Service;
use crate::tell;

/// For a request's head, and for each direction of a connection.
const BUFFER_BYTES: usize = 64 << 10;

/// A burst of connections waits here. Past it, a client's kernel tries again only after a second.
const BACKLOG: u32 = 4096;

pub(crate) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Returns when `closing` has been set and every request has been answered.
pub(crate) async fn accept(
    service: Arc<Service>,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    mut closing: watch::Receiver<bool>,
) {
    let router = super::router(&service);
    let timeout = service.config.http.client_timeout();
    let mut tasks = JoinSet::new();
    loop {
        let next = async {
            let (stream, address) = listener.accept().await?;
            io::Result::Ok((stream, service.connections.register(address).await))
        };
        let accepted = tokio::select! {
            _ = closing.changed() => break,
            accepted = next => accepted,
        };
        while tasks.try_join_next().is_some() {}
        match accepted {
            Ok((stream, registration)) => {
                let (router, closing) = (router.clone(), closing.clone());
                let connection =
                    Connection { router, peer: registration.0.clone(), timeout, closing };
                tasks.spawn(connection.open(stream, registration, tls.clone()));
            }
            Err(error) => {
                tell(format_args!("cannot accept a connection: {error}"));
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    while tasks.join_next().await.is_some() {}
}

struct Connection {
    router: Router,
    peer: Arc<Peer>,
    timeout: Duration,
    closing: watch::Receiver<bool>,
}

impl Connection {
    async fn open(self, stream: TcpStream, registration: Registration, tls: Option<TlsAcceptor>) {
        // The server stops looking for the end once a client has sent more than its request.
        let Ok(hung_up) = socket::hang_up(&stream) else { return };
        let peer = self.peer.clone();
        tokio::select! {
            biased;
            () = self.secure(stream, registration, tls) => {}
            () = hung_up => {}
            () = peer.evicted() => {}
        }
    }

    async fn secure(self, stream: TcpStream, registration: Registration, tls: Option<TlsAcceptor>) {
        let patience = Patience::new(self.timeout);
        let socket = Socket::new(stream, registration, patience.clone());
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
