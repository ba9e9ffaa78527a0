//! Reads request bodies, in bounded memory and time.

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, header};
use bytes::Bytes;
use http_body_util::BodyExt;
use oncevm_executor::{Error, unstable};
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::task::block_in_place;

use super::json::JSON;
use super::problem::{Code, Problem};
use crate::budget::Reservation;
use crate::caller::Caller;
use crate::service::Service;

/// Parsing more than this would hold up the runtime's other tasks.
const MAX_INLINE_BYTES: usize = 64 << 10;

/// An unparsed JSON body, in UTF-8 or with a byte order mark.
pub(crate) struct JsonBytes {
    bytes: Vec<u8>,
    reservation: Reservation,
}

impl JsonBytes {
    /// The value replaces the bytes in memory, so keep the reservation for as long as the value.
    pub(crate) fn parse<T>(
        self,
        parse: fn(&[u8]) -> Result<T, Error>,
    ) -> Result<(T, Reservation), Error> {
        let parse = || parse(&self.bytes);
        let value =
            if self.bytes.len() > MAX_INLINE_BYTES { block_in_place(parse) } else { parse() };
        Ok((value?, self.reservation))
    }
}

/// A small, parsed JSON body. No body counts as an empty object.
pub(crate) struct JsonBody<T>(pub(crate) T);

impl FromRequest<Arc<Service>> for JsonBytes {
    type Rejection = Problem;

    async fn from_request(request: Request, service: &Arc<Service>) -> Result<Self, Problem> {
        let (head, body) = request.into_parts();
        let caller = head.extensions.get().expect("only tenants' routes have a body");
        read_json(caller, &head.headers, body, service.client_timeout()).await
    }
}

impl<T: DeserializeOwned> FromRequest<Arc<Service>> for JsonBody<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, service: &Arc<Service>) -> Result<Self, Problem> {
        if request.body().is_end_stream() {
            return Ok(Self(unstable::parse(b"{}")?));
        }
        Ok(Self(JsonBytes::from_request(request, service).await?.parse(unstable::parse)?.0))
    }
}

async fn read_json(
    caller: &Caller,
    headers: &HeaderMap,
    mut body: Body,
    timeout: Duration,
) -> Result<JsonBytes, Problem> {
    let charset = json_charset(headers)?;
    let limit = caller.request_bytes.min(caller.budget.share() as u64);
    let check = |length: u64| {
        if length > limit {
            let detail = format!("the request is larger than the ceiling of {limit} bytes");
            return Err(Problem::new(Code::RequestTooLarge, detail));
        }
        Ok(())
    };
    check(body.size_hint().lower())?;
    let mut reservation = caller.budget.reserve();
    let mut bytes = Vec::new();
    let receive = async {
        while let Some(frame) = body.frame().await {
            let broken =
                |_| Problem::new(Code::InvalidRequest, "the body is truncated or malformed");
            let data = frame.map_err(broken)?.into_data().unwrap_or_default();
            check((bytes.len() + data.len()) as u64)?;
            if !reservation.grow(data.len()) {
                return Err(Problem::buffers_full());
            }
            bytes.extend_from_slice(&data);
        }
        Ok::<_, Problem>(())
    };
    tokio::time::timeout(timeout, receive).await.map_err(|_| {
        let detail = format!("the body did not arrive within {} ms", timeout.as_millis());
        Problem::new(Code::ClientTooSlow, detail)
    })??;
    Ok(JsonBytes { bytes: normalize_encoding(bytes, &charset), reservation })
}

/// A body of any length and type. Its `Read` is for blocking threads.
pub(crate) struct BodyReader {
    body: Body,
    chunk: Bytes,
    /// For each chunk.
    timeout: Duration,
}

impl BodyReader {
    pub(crate) fn new(body: Body, timeout: Duration) -> Self {
        Self { body, chunk: Bytes::new(), timeout }
    }

    pub(crate) async fn next_chunk(&mut self) -> io::Result<Option<Bytes>> {
        let frame = tokio::time::timeout(self.timeout, self.body.frame()).await?.transpose();
        let broken = |_| io::Error::new(ErrorKind::UnexpectedEof, "the body is truncated");
        Ok(frame.map_err(broken)?.map(|frame| frame.into_data().unwrap_or_default()))
    }
}

impl Read for BodyReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(chunk) = Handle::current().block_on(self.next_chunk())? else { break };
            self.chunk = chunk;
        }
        (&*self.chunk.split_to(into.len().min(self.chunk.len()))).read(into)
    }
}

/// Requires a JSON content type, which a web page cannot send without a CORS preflight.
fn json_charset(headers: &HeaderMap) -> Result<String, Problem> {
    let text =
        |name| headers.get(name).and_then(|it| it.to_str().ok()).map(str::to_ascii_lowercase);
    if text(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(Problem::new(Code::UnsupportedMediaType, "the body must not be compressed"));
    }
    let content_type = text(header::CONTENT_TYPE).unwrap_or_default();
    let mut parts = content_type.split(';').map(str::trim);
    if parts.next() != Some(JSON) {
        let detail = "send the header Content-Type: application/json";
        return Err(Problem::new(Code::UnsupportedMediaType, detail));
    }
    let charset = parts.find_map(|part| part.strip_prefix("charset=")).unwrap_or_default();
    Ok(charset.trim_matches('"').into())
}

/// Detects the encoding from the bytes, since clients often declare the wrong charset.
fn normalize_encoding(bytes: Vec<u8>, charset: &str) -> Vec<u8> {
    match (&bytes[..], charset) {
        ([0xff, 0xfe, ..] | [0xfe, 0xff, ..], _) => bytes,
        // JSON begins with an ASCII character, and has no NUL, so a zero byte means UTF-16.
        ([_, 0, ..], _) => [&[0xff, 0xfe], &bytes[..]].concat(),
        ([0, _, ..], _) => [&[0xfe, 0xff], &bytes[..]].concat(),
        (_, "iso-8859-1" | "latin1") if str::from_utf8(&bytes).is_err() => {
            bytes.into_iter().map(char::from).collect::<String>().into_bytes()
        }
        _ => bytes,
    }
}
