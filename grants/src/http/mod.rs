//! As much of HTTP/1 as one request on a connection needs. Whatever two parsers could read
//! differently is refused, and every message is framed anew on its way through.

mod body;
mod head;
mod relay;
mod url;

use std::io::{self, ErrorKind};

pub(crate) use body::{Body, Framing};
pub(crate) use head::{Headers, MAX_HEAD_BYTES, MAX_HEADERS, Request, Response, is_token};
pub(crate) use relay::{relay_response, send_request};
pub(crate) use url::{Authority, Url};

/// The most that is moved at once, and so that fits in one frame to a guest.
pub(crate) const CHUNK_BYTES: usize = 60 << 10;

/// Why a request gets no other answer.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) status: u16,
    pub(crate) reason: String,
}

impl Failure {
    pub(crate) fn new(status: u16, reason: impl ToString) -> Self {
        Self { status, reason: reason.to_string() }
    }

    pub(crate) fn bad_request(reason: impl ToString) -> Self {
        Self::new(400, reason)
    }

    pub(crate) fn forbidden(reason: impl ToString) -> Self {
        Self::new(403, reason)
    }

    /// A client of a proxy shows only the status line, so the reason is there too.
    pub(crate) fn answer(&self) -> Vec<u8> {
        let plain = |c| if matches!(c, ' '..='~') { c } else { '?' };
        let phrase: String = self.reason.chars().take(200).map(plain).collect();
        json_answer(self.status, &phrase, &serde_json::json!({"error": self.reason}).to_string())
    }
}

/// An error on the way to a server, or back.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::QuotaExceeded => Self::new(429, error),
            ErrorKind::TimedOut | ErrorKind::WouldBlock => {
                Self::new(504, "the server did not answer in time")
            }
            _ => Self::new(502, error),
        }
    }
}

pub(crate) fn json_answer(status: u16, phrase: &str, json: &str) -> Vec<u8> {
    let headers = format!("Content-Type: application/json\r\nContent-Length: {}", json.len());
    format!("HTTP/1.1 {status} {phrase}\r\n{headers}\r\nConnection: close\r\n\r\n{json}").into()
}

fn malformed(problem: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem.to_string())
}
