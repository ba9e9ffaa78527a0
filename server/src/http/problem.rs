//! Refusals and host faults, as RFC 9457 problem details.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::time::Duration;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use oncevm_executor::Error;
use schemars::JsonSchema;
use serde::Serialize;

use crate::audit::ShareUsed;
use crate::call::Congested;
use crate::log::log;

pub(crate) const PROBLEM_JSON: &str = "application/problem+json";
/// A detail may quote the request.
const LONGEST_DETAIL: usize = 1000;

#[derive(Clone, Copy)]
pub(crate) enum Code {
    InvalidRequest,
    Unauthorized,
    Forbidden,
    NotFound,
    UnknownImage,
    UnknownSandbox,
    SandboxEnded,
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
    fn facts(self) -> (&'static str, StatusCode, Option<u64>) {
        match self {
            Self::InvalidRequest => ("invalid_request", StatusCode::BAD_REQUEST, None),
            Self::Unauthorized => ("unauthorized", StatusCode::UNAUTHORIZED, None),
            Self::Forbidden => ("forbidden", StatusCode::FORBIDDEN, None),
            Self::NotFound => ("not_found", StatusCode::NOT_FOUND, None),
            Self::UnknownImage => ("unknown_image", StatusCode::NOT_FOUND, None),
            Self::UnknownSandbox => ("unknown_sandbox", StatusCode::NOT_FOUND, None),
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
        self.facts().0
    }
}

/// Why a request was not carried out.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Problem {
    /// The phrase of the HTTP status.
    title: &'static str,
    status: u16,
    /// A stable name, such as `invalid_request` or `overloaded`.
    code: &'static str,
    /// What is wrong, for a person.
    detail: String,
    /// The request's field that is at fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    field: Option<String>,
    /// Whether the same request may succeed later. `Retry-After` then says when.
    retryable: bool,
    #[serde(skip)]
    kind: Code,
    #[serde(skip)]
    retry_seconds: Option<u64>,
}

impl Problem {
    pub(crate) fn new(kind: Code, detail: impl Display) -> Self {
        let (code, status, retry_seconds) = kind.facts();
        Self {
            title: status.canonical_reason().unwrap_or_default(),
            status: status.as_u16(),
            code,
            detail: shorten(&detail.to_string()),
            field: None,
            retryable: retry_seconds.is_some(),
            kind,
            retry_seconds,
        }
    }

    pub(crate) fn buffers_are_full() -> Self {
        Self::new(Code::Overloaded, "the service's buffers are full")
    }

    /// For something that is not done, since the audit log did not take its record.
    pub(crate) fn unrecorded(what: &str, error: &io::Error) -> Self {
        if ShareUsed::caused(error) {
            return Self::audit_share_used();
        }
        let cause = format!("cannot record {what}: {error}");
        Self::hidden(Code::HostFault, cause, &format!("{what} could not be recorded"))
    }

    fn audit_share_used() -> Self {
        Self { retry_seconds: Some(60), ..Self::new(Code::Overloaded, ShareUsed) }
    }

    /// The code may have run.
    pub(crate) fn panicked() -> Self {
        let problem = Self::new(Code::HostFault, "the service failed; its log has the cause");
        Self { retryable: false, retry_seconds: None, ..problem }
    }

    pub(crate) fn invalid(field: &str, problem: impl Display) -> Self {
        Self {
            field: Some(shorten(field)),
            ..Self::new(Code::InvalidRequest, format_args!("{field}: {problem}"))
        }
    }

    /// The cause goes to the operator, since it may name the host's files.
    pub(crate) fn hidden(kind: Code, cause: impl Display, detail: &str) -> Self {
        log(cause);
        Self::new(kind, format_args!("{detail}; the service's log has the cause"))
    }

    fn retry_after(self, wait: Duration) -> Self {
        Self { retry_seconds: Some(wait.as_secs() + 1), ..self }
    }
}

fn shorten(text: &str) -> String {
    text.chars().take(LONGEST_DETAIL).collect()
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        match &error {
            Error::InvalidRequest { field, .. } => {
                Self { field: Some(shorten(field)), ..Self::new(Code::InvalidRequest, error) }
            }
            Error::UnknownImage { .. } | Error::Image(oncevm_image::Error::Lookup { .. }) => {
                Self::new(Code::UnknownImage, error)
            }
            Error::SandboxEnded { .. } => Self::new(Code::SandboxEnded, error),
            Error::Guest { kind: ErrorKind::NotFound, .. } => Self::new(Code::NotFound, error),
            Error::Guest { .. } => Self::new(Code::GuestRefused, error),
            // The service gives no file of its own, so this is about the request's body.
            Error::File { cause, .. } if cause.kind() == ErrorKind::TimedOut => {
                Self::new(Code::ClientTooSlow, error)
            }
            Error::File { .. } => Self::new(Code::InvalidRequest, error),
            Error::Overloaded { .. } => Self::new(Code::Overloaded, error),
            Error::Os { cause, .. } if cause.get_ref().is_some_and(|it| it.is::<Congested>()) => {
                Self::buffers_are_full()
            }
            Error::Os { cause, .. } if ShareUsed::caused(cause) => Self::audit_share_used(),
            Error::RateLimited { retry_after, .. } => {
                Self::new(Code::RateLimited, &error).retry_after(*retry_after)
            }
            Error::ImageNotReady { .. } => Self::new(Code::ImageNotReady, error),
            Error::BuildFailed { .. } => {
                Self::hidden(Code::ImageBuildFailed, error, "the image could not be built")
            }
            _ => {
                Self::hidden(Code::HostFault, error, "the host failed, and the code had no effect")
            }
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
        let status = self.kind.facts().1;
        let mut response =
            (status, [(header::CONTENT_TYPE, PROBLEM_JSON)], super::json_line(&self))
                .into_response();
        let headers = response.headers_mut();
        headers.extend(self.retry_seconds.map(|seconds| (header::RETRY_AFTER, seconds.into())));
        if status == StatusCode::UNAUTHORIZED {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response.extensions_mut().insert(self.kind);
        response
    }
}
