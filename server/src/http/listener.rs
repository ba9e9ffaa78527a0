//! Accepts connections, with or without TLS, and closes them gently.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::json_line;
use super::problem::{Code, PROBLEM_JSON, Problem};
use super::socket::{self, Patience, Socket};
use crate::Service;
use crate::connections::{Peer, Registration};
use crate::log::log;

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
                log(format_args!("cannot accept a connection: {error}"));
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
        tokio::select! {
            biased;
            () = self.secure(stream, registration, tls) => {}
            () = hung_up => {}
        }
    }

    async fn secure(self, stream: TcpStream, registration: Registration, tls: Option<TlsAcceptor>) {
        let patience = Patience::new(self.timeout);
        let socket = Socket::new(stream, registration, patience.clone());
        let Some(tls) = tls else { return self.serve(socket, patience).await };
        let handshake = tokio::select! {
            biased;
            outcome = timeout(self.timeout, tls.accept(socket)) => outcome,
            () = self.peer.evicted() => return,
        };
        if let Ok(Ok(stream)) = handshake {
            self.serve(stream, patience).await;
        }
    }

    async fn serve(
        mut self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        patience: Patience,
    ) {
        let routes = TowerToHyperService::new(self.router);
        let has_had_request = AtomicBool::new(false);
        let answer = service_fn(|mut request: hyper::Request<_>| {
            has_had_request.store(true, Ordering::Relaxed);
            patience.renew();
            request.extensions_mut().insert(self.peer.clone());
            request.extensions_mut().insert(patience.clone());
            routes.call(request)
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(self.timeout).max_buf_size(BUFFER_BYTES);
        // Bodies are then held, and so counted, until they are sent, and never copied.
        http.writev(true);
        let mut connection = http.serve_connection(TokioIo::new(stream), answer).with_upgrades();
        // An error is the client's own business.
        let is_draining = tokio::select! {
            biased;
            _ = &mut connection => return,
            _ = self.closing.changed() => true,
            () = self.peer.evicted() => false,
        };
        if is_draining {
            Pin::new(&mut connection).graceful_shutdown();
            let _ = connection.await;
        } else if !has_had_request.load(Ordering::Relaxed)
            && let Some(parts) = connection.into_parts()
        {
            refuse(parts.io.into_inner()).await;
        }
    }
}

/// A client that was only slow to send its first request then knows that it can try again.
async fn refuse(mut stream: impl AsyncWrite + Unpin) {
    let body = json_line(&Problem::new(Code::Overloaded, "it has as many connections as it may"));
    let head = format!(
        "HTTP/1.1 429 Too Many Requests\r\ncontent-type: {PROBLEM_JSON}\r\ncontent-length: {}\r\n\
         retry-after: 1\r\nconnection: close\r\n\r\n",
        body.len()
    );
    let send = async {
        stream.write_all(&[head.as_bytes(), &body].concat()).await?;
        stream.flush().await
    };
    // A new connection waits for this one's place.
    let _ = timeout(Duration::ZERO, send).await;
}
