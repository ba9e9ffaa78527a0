//! An HTTP/1.1 client that sends exactly what it is told to.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::{Value, json};

pub const JSON: &str = "Content-Type: application/json";

pub const RUNS: &str = "POST /v1/runs";

pub struct Client(pub BufReader<TcpStream>);

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    head: String,
    pub body: String,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut fields = self.head.lines().filter_map(|line| line.split_once(": "));
        fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("no JSON in {self:?}"))
    }

    #[track_caller]
    pub fn assert_prints(&self, stdout: &str) {
        assert_eq!((self.status, &self.json()["stdout"]), (200, &json!(stdout)), "{self:?}");
    }

    #[track_caller]
    pub fn assert_problem(&self, status: u16, code: &str, detail: &str) {
        let problem = self.json();
        assert_eq!((self.status, &problem["code"]), (status, &json!(code)), "{self:?}");
        assert!(problem["detail"].as_str().unwrap().contains(detail), "{self:?}");
        assert_eq!(self.header("content-type"), Some("application/problem+json"));
        assert_eq!(problem["retryable"], self.header("retry-after").is_some());
    }
}

impl Client {
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(Duration::from_secs(600)))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// `Host` and the body's framing are added unless `headers` has them.
    pub fn send(&mut self, route: &str, headers: &[&str], body: &[u8]) -> io::Result<()> {
        let has = |name| headers.iter().any(|header| header.starts_with(name));
        let length = format!("Content-Length: {}", body.len());
        let mut lines = headers.to_vec();
        lines.extend((!has("Host")).then_some("Host: localhost"));
        lines.extend((!has("Content-Length") && !has("Transfer")).then_some(length.as_str()));
        let head = format!("{route} HTTP/1.1\r\n{}\r\n\r\n", lines.join("\r\n"));
        self.0.get_mut().write_all(&[head.as_bytes(), body].concat())
    }

    /// Leaves a chunked body unread.
    pub fn response(&mut self) -> io::Result<Response> {
        let mut head = String::new();
        while self.0.read_line(&mut head)? > "\r\n".len() {}
        let status = head.split(' ').nth(1).and_then(|code| code.parse().ok());
        let status = status.ok_or(io::ErrorKind::UnexpectedEof)?;
        let mut response = Response { status, head, body: String::new() };
        response.body =
            self.text(response.header("content-length").map_or(0, |it| it.parse().unwrap()))?;
        Ok(response)
    }

    pub fn ask(&mut self, route: &str, headers: &[&str], body: &[u8]) -> io::Result<Response> {
        self.send(route, headers, body)?;
        self.response()
    }

    pub fn text(&mut self, length: usize) -> io::Result<String> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes)?;
        String::from_utf8(bytes).map_err(io::Error::other)
    }

    /// The service sends each event as one chunk.
    pub fn event(&mut self) -> Option<Value> {
        let mut size = String::new();
        self.0.read_line(&mut size).unwrap();
        let size = usize::from_str_radix(size.trim(), 16).unwrap();
        let line = self.text(size + "\r\n".len()).unwrap();
        (size > 0).then(|| serde_json::from_str(&line).unwrap())
    }
}
