//! Rejected requests and host faults, as RFC 9457 problem details.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use oncevm_executor::Error;
use oncevm_executor::unstable::PAUSED;
use schemars::JsonSchema;
use serde::Serialize;

use super::json::{Json, json_line};
use crate::audit::QuotaExceeded;
use crate::budget::BuffersFull;
use crate::log::log;
use crate::text::error_message;

pub(crate) const PROBLEM_JSON: &str = "application/problem+json";
/// A detail may quote the request.
const MAX_DETAIL_CHARS: usize = 1000;

pub(crate) type JsonResult<T> = Result<Json<T>, Problem>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Code {
    InvalidRequest,
    Unauthorized,
    Forbidden,
    NotFound,
    UnknownImage,
    UnknownSandbox,
    UnknownSnapshot,
    SandboxEnded,
    SandboxPaused,
    QuotaExceeded,
    GuestRefused,
    MethodNotAllowed,
    ClientTooSlow,
    RequestTooLarge,
    UnsupportedMediaType,
    Overloaded,
    RateLimited,
    HostFault,
    ImageBuildFailed,
    BadGateway,
    ImageNotReady,
    NotReady,
}

impl Code {
    /// The name, the status, and the seconds after which the same request may succeed.
    fn properties(self) -> (&'static str, StatusCode, Option<u64>) {
        match self {
            Self::InvalidRequest => ("invalid_request", StatusCode::BAD_REQUEST, None),
            Self::Unauthorized => ("unauthorized", StatusCode::UNAUTHORIZED, None),
            Self::Forbidden => ("forbidden", StatusCode::FORBIDDEN, None),
            Self::NotFound => ("not_found", StatusCode::NOT_FOUND, None),
            Self::UnknownImage => ("unknown_image", StatusCode::NOT_FOUND, None),
            Self::UnknownSandbox => ("unknown_sandbox", StatusCode::NOT_FOUND, None),
            Self::UnknownSnapshot => ("unknown_snapshot", StatusCode::NOT_FOUND, None),
            Self::SandboxPaused => ("sandbox_paused", StatusCode::CONFLICT, None),
            Self::QuotaExceeded => ("quota_exceeded", StatusCode::CONFLICT, None),
            Self::SandboxEnded => ("sandbox_ended", StatusCode::GONE, None),
            Self::GuestRefused => ("guest_refused", StatusCode::CONFLICT, None),
            Self::MethodNotAllowed => ("method_not_allowed", StatusCode::METHOD_NOT_ALLOWED, None),
            Self::ClientTooSlow => ("client_too_slow", StatusCode::REQUEST_TIMEOUT, Some(1)),
            Self::RequestTooLarge => ("request_too_large", StatusCode::PAYLOAD_TOO_LARGE, None),
            Self::UnsupportedMediaType => {
                ("unsupported_media_type", StatusCode::UNSUPPORTED_MEDIA_TYPE, None)
            }
            Self::Overloaded => ("overloaded", StatusCode::TOO_MANY_REQUESTS, Some(1)),
            Self::RateLimited => ("rate_limited", StatusCode::TOO_MANY_REQUESTS, Some(1)),
            Self::HostFault => ("host_fault", StatusCode::INTERNAL_SERVER_ERROR, Some(1)),
            Self::ImageBuildFailed => {
                ("image_build_failed", StatusCode::INTERNAL_SERVER_ERROR, None)
            }
            Self::BadGateway => ("bad_gateway", StatusCode::BAD_GATEWAY, None),
            Self::ImageNotReady => ("image_not_ready", StatusCode::SERVICE_UNAVAILABLE, Some(5)),
            Self::NotReady => ("not_ready", StatusCode::SERVICE_UNAVAILABLE, Some(1)),
        }
    }

    pub(crate) fn name(self) -> &'static str {
        self.properties().0
    }
}

/// Why a request failed.
#[derive(Clone, Serialize, JsonSchema)]
pub(crate) struct Problem {
    /// The reason phrase of the HTTP status.
    title: &'static str,
    pub(crate) status: u16,
    /// A stable name, such as `invalid_request` or `overloaded`.
    code: &'static str,
    /// A human-readable explanation.
    pub(crate) detail: String,
    /// The field of the request that is invalid.
    #[serde(skip_serializing_if = "Option::is_none")]
    field: Option<String>,
    /// Whether the same request may succeed later. `Retry-After` then says when.
    retryable: bool,
    #[serde(skip)]
    pub(crate) kind: Code,
    /// How an operation in the guest has failed.
    #[serde(skip)]
    pub(crate) guest_error: Option<ErrorKind>,
    #[serde(skip)]
    retry_seconds: Option<u64>,
}

impl Problem {
    pub(crate) fn new(kind: Code, detail: impl Display) -> Self {
        let (code, status, retry_seconds) = kind.properties();
        Self {
            title: status.canonical_reason().unwrap_or_default(),
            status: status.as_u16(),
            code,
            detail: truncate(&detail.to_string()),
            field: None,
            retryable: retry_seconds.is_some(),
            kind,
            guest_error: None,
            retry_seconds,
        }
    }

    pub(crate) fn stopped() -> Self {
        Self::new(Code::NotReady, "the service stopped before it could serve this request")
    }

    pub(crate) fn paused() -> Self {
        Self::new(Code::SandboxPaused, "the sandbox is paused; resume it first")
    }

    pub(crate) fn buffers_full() -> Self {
        Self::new(Code::Overloaded, "the service's buffers are full")
    }

    /// For an action that was not performed because its audit record could not be written.
    pub(crate) fn audit_failure(what: &str, error: &io::Error) -> Self {
        if QuotaExceeded::is_cause_of(error) {
            return Self::audit_quota_exceeded();
        }
        let cause = format!("cannot record {what}: {error}");
        Self::logged(Code::HostFault, cause, &format!("{what} could not be recorded"))
    }

    fn audit_quota_exceeded() -> Self {
        Self { retry_seconds: Some(60), ..Self::new(Code::Overloaded, QuotaExceeded) }
    }

    /// Not retryable, since the code may have run.
    pub(crate) fn panicked() -> Self {
        let problem = Self::new(Code::HostFault, "the service failed; its log has the cause");
        Self { retryable: false, retry_seconds: None, ..problem }
    }

    pub(crate) fn invalid(field: &str, problem: impl Display) -> Self {
        Self {
            field: Some(truncate(field)),
            ..Self::new(Code::InvalidRequest, format_args!("{field}: {problem}"))
        }
    }

    /// Logs the cause and keeps it from the client, since it may name the host's files.
    fn logged(kind: Code, cause: impl Display, detail: &str) -> Self {
        log(cause);
        Self::new(kind, format_args!("{detail}; the service's log has the cause"))
    }
}

fn truncate(text: &str) -> String {
    text.chars().take(MAX_DETAIL_CHARS).collect()
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let message = error_message(&error);
        match &error {
            Error::InvalidRequest { field, .. } => {
                Self { field: Some(truncate(field)), ..Self::new(Code::InvalidRequest, message) }
            }
            Error::UnknownImage { .. } | Error::Image(oncevm_image::Error::Lookup { .. }) => {
                Self::new(Code::UnknownImage, message)
            }
            Error::UnknownSandbox { .. } => Self::new(Code::UnknownSandbox, message),
            Error::UnknownSnapshot { .. } => Self::new(Code::UnknownSnapshot, message),
            Error::QuotaExceeded { .. } => Self::new(Code::QuotaExceeded, message),
            Error::SandboxEnded { reason, .. } if reason == PAUSED => Self::paused(),
            Error::SandboxEnded { .. } => Self::new(Code::SandboxEnded, message),
            Error::Guest { kind: ErrorKind::NotFound, .. } => Self::new(Code::NotFound, message),
            Error::Guest { kind, .. } => {
                Self { guest_error: Some(*kind), ..Self::new(Code::GuestRefused, message) }
            }
            Error::Changes { .. } => Self::new(Code::GuestRefused, message),
            // The only stream that the service passes to the executor is the request body.
            Error::File { cause, .. } if cause.kind() == ErrorKind::TimedOut => {
                Self::new(Code::ClientTooSlow, message)
            }
            Error::File { .. } => Self::new(Code::InvalidRequest, message),
            Error::Overloaded { .. } => Self::new(Code::Overloaded, message),
            Error::Os { cause, .. } if cause.get_ref().is_some_and(|it| it.is::<BuffersFull>()) => {
                Self::buffers_full()
            }
            Error::Os { cause, .. } if QuotaExceeded::is_cause_of(cause) => {
                Self::audit_quota_exceeded()
            }
            Error::RateLimited { retry_after, .. } => {
                let retry_seconds = Some(retry_after.as_secs() + 1);
                Self { retry_seconds, ..Self::new(Code::RateLimited, message) }
            }
            Error::Cancelled => Self::stopped(),
            Error::ImageNotReady { .. } => Self::new(Code::ImageNotReady, message),
            Error::BuildFailed { .. } => {
                Self::logged(Code::ImageBuildFailed, message, "the image could not be built")
            }
            _ => Self::logged(
                Code::HostFault,
                message,
                "the host failed, and the code had no effect",
            ),
        }
    }
}

impl From<tokio::task::JoinError> for Problem {
    fn from(panic: tokio::task::JoinError) -> Self {
        log(panic);
        Self::panicked()
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = self.kind.properties().1;
        let mut response =
            (status, [(header::CONTENT_TYPE, PROBLEM_JSON)], json_line(&self)).into_response();
        let headers = response.headers_mut();
        headers.extend(self.retry_seconds.map(|seconds| (header::RETRY_AFTER, seconds.into())));
        if status == StatusCode::UNAUTHORIZED {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response.extensions_mut().insert(self.kind);
        // Another protocol's adapter gives it another form.
        response.extensions_mut().insert(self);
        response
    }
}
