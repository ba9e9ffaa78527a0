//! Reads a request's body, in bounded memory and time.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::{HeaderMap, header};
use bytes::Bytes;
use http_body_util::BodyExt;
use tokio::runtime::Handle;

use super::JSON;
use super::problem::{Code, Problem};
use crate::budget::Charge;
use crate::call::Caller;

/// A JSON body, as UTF-8 or with a byte order mark.
pub(crate) async fn read(
    caller: &Caller,
    headers: &HeaderMap,
    mut body: Body,
    patience: Duration,
) -> Result<(Vec<u8>, Charge), Problem> {
    let charset = charset_of_json(headers)?;
    let limit = caller.request_bytes.min(caller.budget.share as u64);
    let check = |length: u64| match length <= limit {
        true => Ok(()),
        false => {
            let detail = format!("the request is larger than the ceiling of {limit} bytes");
            Err(Problem::new(Code::RequestTooLarge, detail))
        }
    };
    check(body.size_hint().lower())?;
    let mut charge = caller.budget.charge();
    let mut bytes = Vec::new();
    let receive = async {
        while let Some(frame) = body.frame().await {
            let broken =
                |_| Problem::new(Code::InvalidRequest, "the body is cut short or badly framed");
            let data = frame.map_err(broken)?.into_data().unwrap_or_default();
            check((bytes.len() + data.len()) as u64)?;
            if !charge.grow(data.len()) {
                return Err(Problem::buffers_are_full());
            }
            bytes.extend_from_slice(&data);
        }
        Ok::<_, Problem>(())
    };
    tokio::time::timeout(patience, receive).await.map_err(|_| {
        let detail = format!("the body did not arrive within {} ms", patience.as_millis());
        Problem::new(Code::ClientTooSlow, detail)
    })??;
    Ok((recode(bytes, &charset), charge))
}

/// A body of any length and type, for a blocking thread to read as it arrives.
pub(crate) struct Inflow {
    body: Body,
    piece: Bytes,
    /// For each piece.
    patience: Duration,
}

impl Inflow {
    pub(crate) fn new(body: Body, patience: Duration) -> Self {
        Self { body, piece: Bytes::new(), patience }
    }
}

impl Read for Inflow {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            let next = async { tokio::time::timeout(self.patience, self.body.frame()).await };
            let Some(frame) = Handle::current().block_on(next)? else { break };
            let broken = |_| io::Error::new(ErrorKind::UnexpectedEof, "the body is cut short");
            self.piece = frame.map_err(broken)?.into_data().unwrap_or_default();
        }
        (&*self.piece.split_to(into.len().min(self.piece.len()))).read(into)
    }
}

/// A web page can post a form or plain text unasked, but not JSON.
fn charset_of_json(headers: &HeaderMap) -> Result<String, Problem> {
    let text =
        |name| headers.get(name).and_then(|it| it.to_str().ok()).map(str::to_ascii_lowercase);
    if text(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(Problem::new(Code::UnsupportedMediaType, "the body must not be compressed"));
    }
    let content_type = text(header::CONTENT_TYPE).unwrap_or_default();
    let mut parts = content_type.split(';').map(str::trim);
    if parts.next() != Some(JSON) {
        return Err(Problem::new(
            Code::UnsupportedMediaType,
            "send the header Content-Type: application/json",
        ));
    }
    let charset = parts.find_map(|part| part.strip_prefix("charset=")).unwrap_or_default();
    Ok(charset.trim_matches('"').into())
}

/// The bytes decide, since clients often name a charset that they do not use.
fn recode(bytes: Vec<u8>, charset: &str) -> Vec<u8> {
    match (&bytes[..], charset) {
        ([0xff, 0xfe, ..] | [0xfe, 0xff, ..], _) => bytes,
        // JSON begins with an ASCII character, and holds no NUL.
        ([_, 0, ..], _) => [&[0xff, 0xfe], &bytes[..]].concat(),
        ([0, _, ..], _) => [&[0xfe, 0xff], &bytes[..]].concat(),
        (_, "iso-8859-1" | "latin1") if str::from_utf8(&bytes).is_err() => {
            bytes.into_iter().map(char::from).collect::<String>().into_bytes()
        }
        _ => bytes,
    }
}
