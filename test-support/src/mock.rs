//! An HTTP server on loopback.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use oncevm_grants::Network;

pub struct Mock {
    pub address: SocketAddr,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// Calls `handler` with each complete request and its connection.
    pub fn start(handler: impl Fn(&str, &TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { address: listener.local_addr().unwrap(), requests: Arc::default() };
        let shared = Arc::new((handler, mock.requests.clone()));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || {
                    let request = read_request(&stream);
                    shared.1.lock().unwrap().push(request.clone());
                    shared.0(&request, &stream);
                });
            }
        });
        mock
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

/// Writes a response. `status` may be followed by more header lines.
pub fn reply(mut stream: &TcpStream, status: &str, body: impl AsRef<[u8]>) {
    let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n", body.as_ref().len());
    let _ = stream.write_all(&[head.as_bytes(), body.as_ref()].concat());
}

fn read_request(stream: &TcpStream) -> String {
    let (mut reader, mut text) = (BufReader::new(stream), String::new());
    while reader.read_line(&mut text).unwrap_or(0) > "\r\n".len() {}
    let head = text.to_lowercase();
    if let Some(length) = head.lines().find_map(|line| line.strip_prefix("content-length: ")) {
        let _ = reader.take(length.parse().unwrap()).read_to_string(&mut text);
    } else if head.contains("transfer-encoding: chunked") {
        while !text.ends_with("\n0\r\n\r\n") && reader.read_line(&mut text).unwrap_or(0) > 0 {}
    }
    text
}

/// A network in which every name has a public address, and every connection reaches one server.
pub struct OneServer(pub SocketAddr);

impl Network for OneServer {
    fn resolve(&self, _: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        Ok(vec![([1, 1, 1, 1], port).into()])
    }

    fn connect(&self, _: SocketAddr, _: Duration) -> io::Result<TcpStream> {
        TcpStream::connect(self.0)
    }
}
