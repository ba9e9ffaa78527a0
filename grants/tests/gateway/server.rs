//! An HTTP server on loopback. The executor's and the service's tests share this file.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

pub(crate) struct Mock {
    pub(crate) address: SocketAddr,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// `answer` gets each whole request, and writes to its connection.
    pub(crate) fn start(answer: impl Fn(&str, &TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { address: listener.local_addr().unwrap(), requests: Arc::default() };
        let shared = Arc::new((answer, mock.requests.clone()));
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

    pub(crate) fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub(crate) fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

/// `status` may go on with more headers.
pub(crate) fn reply(mut stream: &TcpStream, status: &str, body: impl AsRef<[u8]>) {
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
