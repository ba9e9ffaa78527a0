//! Accepts connections, with or without TLS, and closes them gracefully.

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

use super::json::json_line;
use super::problem::{Code, PROBLEM_JSON, Problem};
use super::socket::{self, Socket, WriteTimeout};
use crate::connections::{Peer, Registration};
use crate::log::log;
use crate::service::Service;

/// The maximum size of a request's headers, and of each direction's buffer.
const BUFFER_BYTES: usize = 64 << 10;

/// The first byte of every TLS connection.
const TLS_HANDSHAKE: u8 = 0x16;

/// Large enough for bursts: when it overflows, a client retransmits only after a second.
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
    router: Router,
    listener: TcpListener,
    mut closing: watch::Receiver<bool>,
) {
    let timeout = service.client_timeout();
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
                let connection = Connection {
                    router,
                    peer: registration.0.clone(),
                    timeout,
                    closing,
                    lacks_tls: false,
                };
                tasks.spawn(connection.open(stream, registration, service.settings().tls.clone()));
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

/// Marks a plain request to a service that has TLS.
#[derive(Clone)]
pub(super) struct LacksTls;

struct Connection {
    router: Router,
    peer: Arc<Peer>,
    timeout: Duration,
    closing: watch::Receiver<bool>,
    lacks_tls: bool,
}

impl Connection {
    async fn open(self, stream: TcpStream, registration: Registration, tls: Option<TlsAcceptor>) {
        // hyper stops watching for EOF once a client has sent more than its request.
        let Ok(closed) = socket::closed_by_peer(&stream) else { return };
        tokio::select! {
            biased;
            () = self.handshake(stream, registration, tls) => {}
            () = closed => {}
        }
    }

    async fn handshake(
        mut self,
        stream: TcpStream,
        registration: Registration,
        tls: Option<TlsAcceptor>,
    ) {
        let mut first = [0];
        if tls.is_some() {
            tokio::select! {
                biased;
                peeked = timeout(self.timeout, stream.peek(&mut first)) => {
                    let Ok(Ok(1)) = peeked else { return };
                }
                () = self.peer.evicted() => return,
            }
            self.lacks_tls = first != [TLS_HANDSHAKE];
        }
        let write_timeout = WriteTimeout::new(self.timeout);
        let socket = Socket::new(stream, registration, write_timeout.clone());
        let Some(tls) = tls.filter(|_| !self.lacks_tls) else {
            return self.serve(socket, write_timeout).await;
        };
        let handshake = tokio::select! {
            biased;
            outcome = timeout(self.timeout, tls.accept(socket)) => outcome,
            () = self.peer.evicted() => return,
        };
        if let Ok(Ok(stream)) = handshake {
            self.serve(stream, write_timeout).await;
        }
    }

    async fn serve(
        mut self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        write_timeout: WriteTimeout,
    ) {
        let routes = TowerToHyperService::new(self.router);
        let has_had_request = AtomicBool::new(false);
        let service = service_fn(|mut request: hyper::Request<_>| {
            has_had_request.store(true, Ordering::Relaxed);
            write_timeout.reset();
            request.extensions_mut().insert(self.peer.clone());
            request.extensions_mut().insert(write_timeout.clone());
            if self.lacks_tls {
                request.extensions_mut().insert(LacksTls);
            }
            routes.call(request)
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(self.timeout).max_buf_size(BUFFER_BYTES);
        // With vectored writes hyper never copies a body, so it stays in the budget until sent.
        http.writev(true);
        let mut connection = http.serve_connection(TokioIo::new(stream), service).with_upgrades();
        // Connection errors are caused by the client, and are not logged.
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
            send_overloaded(parts.io.into_inner()).await;
        }
    }
}

/// Tells a client that was evicted before its first request that it may retry.
async fn send_overloaded(mut stream: impl AsyncWrite + Unpin) {
    let body = json_line(&Problem::new(Code::Overloaded, "the service has too many connections"));
    let head = format!(
        "HTTP/1.1 429 Too Many Requests\r\ncontent-type: {PROBLEM_JSON}\r\ncontent-length: {}\r\n\
         retry-after: 1\r\nconnection: close\r\n\r\n",
        body.len()
    );
    let send = async {
        stream.write_all(&[head.as_bytes(), &body].concat()).await?;
        stream.flush().await
    };
    // Do not wait: a new connection needs this one's slot.
    let _ = timeout(Duration::ZERO, send).await;
}
