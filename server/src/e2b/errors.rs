//! Gives problems the forms and statuses that E2B's clients branch on.

use std::io::ErrorKind;

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::Response;
use serde_json::{Value, json};

use crate::http::{Code, JSON, Problem, json_line};

pub(super) const CONNECT_JSON: &str = "application/connect+json";
pub(super) const END_OF_STREAM: u8 = 2;
/// Clients look for these words.
const NOT_FOUND: &str = "The sandbox was not found";

/// What a request speaks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Protocol {
    Control,
    /// Files and the interpreter.
    Plain,
    Rpc,
    RpcStream,
    Port,
}

/// Leaves every other response as it is.
pub(super) fn convert(response: Response, protocol: Protocol) -> Response {
    let (mut head, body) = response.into_parts();
    let Some(problem) = head.extensions.remove::<Problem>() else {
        return Response::from_parts(head, body);
    };
    let (status, message) = status_and_message(&problem, protocol);
    let (status, media_type, body) = match protocol {
        Protocol::Rpc if status != 502 => {
            let (status, error) = rpc_error(&problem);
            (status, JSON, json_line(&error))
        }
        Protocol::RpcStream if status != 502 => (200, CONNECT_JSON, failed_stream(&problem)),
        _ => (status, JSON, json!({"code": status, "message": message}).to_string().into()),
    };
    head.status = StatusCode::from_u16(status).unwrap_or(head.status);
    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
    if !head.headers.contains_key(header::RETRY_AFTER) {
        head.headers.insert("should-retry", HeaderValue::from_static("false"));
    }
    Response::from_parts(head, Body::from(body))
}

fn is_gone(problem: &Problem) -> bool {
    matches!(problem.kind, Code::UnknownSandbox | Code::SandboxEnded | Code::SandboxPaused)
}

fn status_and_message(problem: &Problem, protocol: Protocol) -> (u16, String) {
    let detail = &problem.detail;
    let status = match (problem.kind, problem.guest_error) {
        _ if is_gone(problem) && protocol != Protocol::Control => {
            return (502, format!("{NOT_FOUND}: {detail}"));
        }
        (Code::GuestRefused, _) if protocol == Protocol::Port => {
            return (502, format!("The sandbox is running but port is not open: {detail}"));
        }
        (Code::UnknownSandbox | Code::SandboxEnded, _) => {
            return (404, format!("sandbox not found: {detail}"));
        }
        // To a client, 409 means that the sandbox is paused.
        (Code::QuotaExceeded, _) => 429,
        (_, Some(ErrorKind::StorageFull)) => 507,
        (Code::GuestRefused, _) => 400,
        _ => problem.status,
    };
    (status, detail.clone())
}

/// The status and the error of the Connect protocol.
fn rpc_error(problem: &Problem) -> (u16, Value) {
    if is_gone(problem) {
        let message = format!(
            "{NOT_FOUND} ({}). The sandbox was killed or reached its end of life, or was paused",
            problem.detail
        );
        return (503, json!({"code": "unavailable", "message": message}));
    }
    let (status, code) = match (problem.guest_error, problem.status) {
        (Some(ErrorKind::AlreadyExists), _) => (409, "already_exists"),
        (Some(ErrorKind::PermissionDenied), _) => (403, "permission_denied"),
        (Some(ErrorKind::InvalidInput | ErrorKind::NotADirectory), _) | (_, 400 | 413 | 415) => {
            (400, "invalid_argument")
        }
        (_, 401) => (401, "unauthenticated"),
        (_, 403) => (403, "permission_denied"),
        (_, 404) => (404, "not_found"),
        (_, 408) => (504, "deadline_exceeded"),
        (_, 409) => (400, "failed_precondition"),
        (_, 429) => (429, "resource_exhausted"),
        (_, 503) => (503, "unavailable"),
        _ => (500, "internal"),
    };
    (status, json!({"code": code, "message": problem.detail}))
}

/// A message of a Connect stream.
pub(super) fn frame(flags: u8, value: &Value) -> Vec<u8> {
    let text = value.to_string();
    [&[flags], &(text.len() as u32).to_be_bytes()[..], text.as_bytes()].concat()
}

pub(super) fn failed_stream(problem: &Problem) -> Vec<u8> {
    frame(END_OF_STREAM, &json!({"error": rpc_error(problem).1}))
}
