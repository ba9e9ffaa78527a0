//! Request and response bodies, in bounded memory and time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::{Body, HttpBody};
use axum::http::{HeaderMap, header};
use bytes::Bytes;
use http_body_util::BodyExt;

use super::JSON;
use super::problem::{Code, Problem};
use crate::serve::Service;

/// Each connection may hold this much whatever others do, so that large bodies cannot lock small
/// ones out.
const ALWAYS_ALLOWED: usize = 64 << 10;

/// The bytes of all bodies that are in memory.
pub(crate) struct Budget {
    limit: usize,
    used: AtomicUsize,
}

/// A part of the budget, until it is dropped.
pub(super) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }

    pub(super) fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    /// A response is never refused, but counts until it has been sent.
    pub(super) fn hold(self: &Arc<Self>, bytes: Vec<u8>) -> Bytes {
        struct Held(Vec<u8>, #[expect(dead_code, reason = "it only has to be dropped")] Charge);
        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let mut charge = Charge { budget: self.clone(), bytes: 0 };
        charge.add(bytes.len());
        Bytes::from_owner(Held(bytes, charge))
    }
}

impl Charge {
    /// Returns what is in use after it.
    fn add(&mut self, bytes: usize) -> usize {
        self.bytes += bytes;
        self.budget.used.fetch_add(bytes, Ordering::Relaxed) + bytes
    }

    fn grow(&mut self, bytes: usize) -> Result<(), Problem> {
        // Twice the limit is reached only by responses that nobody reads. Then no more are made.
        let factor = if self.bytes + bytes <= ALWAYS_ALLOWED { 2 } else { 1 };
        if self.add(bytes) > self.budget.limit * factor {
            return Err(Problem::new(Code::Overloaded, "the service's buffers are full"));
        }
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// A JSON body, as UTF-8 or with a byte order mark.
pub(super) async fn read(
    service: &Service,
    headers: &HeaderMap,
    mut body: Body,
    ceiling: u64,
) -> Result<(Vec<u8>, Charge), Problem> {
    let charset = charset_of_json(headers)?;
    let limit = ceiling.min(service.budget.limit as u64);
    let check = |length: u64| match length <= limit {
        true => Ok(()),
        false => {
            let detail = format!("the request is larger than the ceiling of {limit} bytes");
            Err(Problem::new(Code::RequestTooLarge, detail))
        }
    };
    check(body.size_hint().lower())?;
    let mut charge = Charge { budget: service.budget.clone(), bytes: 0 };
    let mut bytes = Vec::new();
    let receive = async {
        while let Some(frame) = body.frame().await {
            let broken =
                |_| Problem::new(Code::InvalidRequest, "the body is cut short or badly framed");
            let data = frame.map_err(broken)?.into_data().unwrap_or_default();
            check((bytes.len() + data.len()) as u64)?;
            charge.grow(data.len())?;
            bytes.extend_from_slice(&data);
        }
        Ok::<_, Problem>(())
    };
    let patience = service.config.http.client_timeout();
    tokio::time::timeout(patience, receive).await.map_err(|_| {
        let detail = format!("the body did not arrive within {} ms", patience.as_millis());
        Problem::new(Code::ClientTooSlow, detail)
    })??;
    Ok((recode(bytes, &charset), charge))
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
