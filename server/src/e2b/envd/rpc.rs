//! The Connect protocol, with its JSON codec.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use bytes::{Buf, BytesMut};
use futures_util::{Stream, StreamExt, stream};
use oncevm_executor::unstable::parse;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::access::SandboxAccess;
use crate::budget::{Budget, Reservation};
use crate::caller::Caller;
use crate::e2b::errors::{CONNECT_JSON, END_OF_STREAM, failed_stream, frame};
use crate::e2b::wire::{Answer, unsupported};
use crate::http::{BodyReader, Code, Problem, WriteTimeout};
use crate::service::Service;

const HEADER_BYTES: usize = 5;
/// A stream says something this often, so that no proxy takes it for idle.
const KEEPALIVE: Duration = Duration::from_secs(25);

/// A call whose request is framed, because that or its response is a stream.
pub(super) struct Call {
    pub(super) deadline: Option<Instant>,
    body: BodyReader,
    received: BytesMut,
    /// For the last message.
    reservation: Option<Reservation>,
    max_bytes: u64,
    budget: Arc<Budget>,
    write_timeout: WriteTimeout,
}

impl FromRequest<Arc<Service>> for Call {
    type Rejection = Problem;

    async fn from_request(request: Request, service: &Arc<Service>) -> Result<Self, Problem> {
        let (head, body) = request.into_parts();
        if head.headers.get(header::CONTENT_TYPE).is_none_or(|it| it != CONNECT_JSON) {
            return Err(unsupported(format_args!("a stream that is not {CONNECT_JSON}")));
        }
        let caller: &Caller = head.extensions.get().expect("the route is a tenant's");
        Ok(Self {
            deadline: deadline(&head.headers)?,
            body: BodyReader::new(body, service.client_timeout().max(2 * KEEPALIVE)),
            received: BytesMut::new(),
            reservation: None,
            max_bytes: caller.request_bytes,
            budget: caller.budget.clone(),
            write_timeout: head.extensions.get().cloned().expect("the listener adds it"),
        })
    }
}

fn deadline(headers: &HeaderMap) -> Result<Option<Instant>, Problem> {
    let Some(value) = headers.get("connect-timeout-ms") else { return Ok(None) };
    let milliseconds = value.to_str().ok().and_then(|text| text.parse::<u64>().ok());
    let invalid = || Problem::invalid("Connect-Timeout-Ms", "it must be a whole number");
    let limit = Some(milliseconds.ok_or_else(invalid)?).filter(|it| *it > 0);
    Ok(limit.and_then(|it| Instant::now().checked_add(Duration::from_millis(it))))
}

/// How long a stream may wait for its next event, or an error if its time is up.
pub(super) fn time_to_wait(deadline: Option<Instant>) -> Result<Duration, Problem> {
    let left = deadline.map_or(KEEPALIVE, |it| it.saturating_duration_since(Instant::now()));
    if left.is_zero() {
        return Err(Problem::new(Code::ClientTooSlow, "the call has reached its timeout"));
    }
    Ok(left.min(KEEPALIVE))
}

impl Call {
    pub(super) async fn only_message<T: DeserializeOwned>(&mut self) -> Result<T, Problem> {
        let message = self.next_message().await?;
        // A request that is left unread would close its connection.
        match (message, self.fill(1).await?) {
            (Some(message), false) => Ok(message),
            _ => Err(Problem::invalid("request", "it must have exactly one message")),
        }
    }

    pub(super) async fn next_message<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Problem> {
        if !self.fill(1).await? {
            return Ok(None);
        }
        let truncated = || Problem::invalid("request", "a message is truncated");
        self.fill(HEADER_BYTES).await?.then_some(()).ok_or_else(truncated)?;
        let (flags, length) = (self.received.get_u8(), self.received.get_u32() as usize);
        if flags != 0 {
            return Err(unsupported("compressed messages"));
        } else if length as u64 > self.max_bytes {
            let detail =
                format!("the request is larger than the ceiling of {} bytes", self.max_bytes);
            return Err(Problem::new(Code::RequestTooLarge, detail));
        } else if !self.reservation.insert(self.budget.reserve()).grow(length) {
            return Err(Problem::buffers_full());
        }
        self.fill(length).await?.then_some(()).ok_or_else(truncated)?;
        Ok(Some(parse(&self.received.split_to(length))?))
    }

    /// Returns false if the request ends before it has given this many more bytes.
    async fn fill(&mut self, length: usize) -> Result<bool, Problem> {
        while self.received.len() < length {
            match self.body.next_chunk().await.map_err(|it| Problem::invalid("request", it))? {
                Some(chunk) => self.received.extend_from_slice(&chunk),
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Sends each group of messages, and then the end of the stream. The first error ends it too.
    pub(super) fn respond(
        self,
        groups: impl Stream<Item = Result<Vec<Value>, Problem>> + Send + 'static,
    ) -> Response {
        let Self { budget, write_timeout, .. } = self;
        let frames = stream::unfold(Some(Box::pin(groups)), async |groups| {
            let mut groups = groups?;
            Some(match groups.next().await {
                Some(Ok(all)) => (all.iter().flat_map(|it| frame(0, it)).collect(), Some(groups)),
                Some(Err(problem)) => (failed_stream(&problem), None),
                None => (frame(END_OF_STREAM, &json!({})), None),
            })
        });
        let tracked = frames.map(move |bytes| {
            // A stream may last any time, as long as the client keeps reading.
            write_timeout.reset();
            Ok::<_, Infallible>(budget.track(bytes))
        });
        ([(header::CONTENT_TYPE, CONNECT_JSON)], Body::from_stream(tracked)).into_response()
    }
}

/// Answers a unary call from a thread that may block.
pub(super) async fn blocking(
    access: SandboxAccess,
    work: impl FnOnce(&SandboxAccess) -> Result<Value, Problem> + Send + 'static,
) -> Answer {
    Ok(access.blocking(work).await?.into_response())
}
