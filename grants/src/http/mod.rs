//! The subset of HTTP/1 needed for one request per connection. Ambiguous input is rejected, and
//! every forwarded message is reframed.

mod body;
mod head;
mod relay;
mod url;

use std::io::{self, ErrorKind};

pub(crate) use body::Body;
pub(crate) use head::{Framing, Headers, MAX_HEAD_BYTES, MAX_HEADERS, Request, Response, is_token};
pub(crate) use relay::{relay_response, send_request};
pub(crate) use url::{Authority, Url};

/// An error response from the gateway.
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

    /// Encodes the response. Proxy clients show only the status line, so the reason goes there too.
    pub(crate) fn response(&self) -> Vec<u8> {
        let plain = |c| if matches!(c, ' '..='~') { c } else { '?' };
        let phrase: String = self.reason.chars().take(200).map(plain).collect();
        json_response(self.status, &phrase, &serde_json::json!({"error": self.reason}).to_string())
    }
}

/// Maps an error in talking to a server.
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

pub(crate) fn json_response(status: u16, phrase: &str, json: &str) -> Vec<u8> {
    let headers = format!("Content-Type: application/json\r\nContent-Length: {}", json.len());
    format!("HTTP/1.1 {status} {phrase}\r\n{headers}\r\nConnection: close\r\n\r\n{json}").into()
}
