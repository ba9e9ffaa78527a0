//! A sandbox's files. Contents are streamed, so only the guest's free space limits their size.

use axum::Extension;
use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use oncevm_executor::{Changes, Edit, FileInfo, Lines, Sandbox, unstable};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::sandboxes::Done;
use crate::access::SandboxAccess;
use crate::download::{BYTES, copy_file, download};
use crate::http::{
    BodyReader, Code, JsonBytes, JsonResult, Parameter, Problem, Query, WriteTimeout,
};

pub(super) const FILE: Parameter =
    Parameter::query("path", "Absolute, or relative to /workspace").required();
pub(super) const DIRECTORY: Parameter = Parameter::query("path", "By default /workspace");
pub(super) const MODE: Parameter = Parameter::query("mode", "In octal, such as 755");
pub(super) const USER: Parameter =
    Parameter::query("user", "USER or USER:GROUP, such as root. By default the sandbox's user");
pub(super) const BASELINE: Parameter =
    Parameter::query("baseline", "If true, the workspace with these files becomes the baseline");
pub(super) const FIRST_LINE: Parameter = Parameter::query("first", "By default line 1");
pub(super) const LINE_COUNT: Parameter = Parameter::query("count", "By default all that follow");

pub(super) const PATCH: &str = "text/x-diff";
pub(super) const TAR: &str = "application/x-tar";

/// The entries of a directory, sorted by name.
#[derive(Serialize, JsonSchema)]
pub(super) struct Entries {
    entries: Vec<FileInfo>,
}

/// A replacement in a text file. Line ends match whether they are LF or CRLF.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct EditRequest {
    /// The exact text to replace.
    old: String,
    new: String,
    /// Whether to replace every occurrence. Otherwise there must be exactly one.
    all: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Edited {
    replacements: usize,
}

pub(super) async fn edit(
    access: SandboxAccess,
    query: Query,
    body: JsonBytes,
) -> JsonResult<Edited> {
    let (EditRequest { old, new, all }, reservation) = body.parse(unstable::parse)?;
    let (path, user) = (query.get(FILE).unwrap_or_default(), query.get(USER));
    let edit = move |access: &SandboxAccess| {
        let (_reservation, edit) = (reservation, Edit::new(old, new).all(all.unwrap_or(false)));
        Ok(Edited { replacements: access.sandbox().edit_file_as(user.as_deref(), path, &edit)? })
    };
    access.blocking_large(edit).await
}

pub(super) async fn read_lines(access: SandboxAccess, query: Query) -> JsonResult<Lines> {
    let first = query.parse(FIRST_LINE, "a whole number")?.unwrap_or(1);
    let count = query.parse(LINE_COUNT, "a whole number")?.unwrap_or(usize::MAX);
    let (path, user) = (query.get(FILE).unwrap_or_default(), query.get(USER));
    access
        .blocking_large(move |it| {
            Ok(it.sandbox().read_lines_as(user.as_deref(), path, first, count)?)
        })
        .await
}

pub(super) async fn patch(access: SandboxAccess, query: Query) -> Result<Response, Problem> {
    let (path, turn) =
        (query.get(DIRECTORY).unwrap_or_default(), access.large_response_turn().await?);
    let patch = spawn_blocking(move || {
        let _turn = turn;
        access.sandbox().patch_of(path).map(|patch| access.caller.budget.track(patch))
    });
    Ok(([(header::CONTENT_TYPE, PATCH)], patch.await??).into_response())
}

pub(super) async fn write(
    access: SandboxAccess,
    query: Query,
    request: Request,
) -> JsonResult<Done> {
    let mode = query.get(MODE).map(|text| u32::from_str_radix(&text, 8)).transpose();
    let mode = mode.map_err(|_| Problem::invalid("mode", "it must be octal, such as 755"))?;
    let (path, content) = (query.get(FILE).unwrap_or_default(), upload_body(&access, request)?);
    let write = move |access: &SandboxAccess| {
        access.sandbox().write_file_as(query.get(USER).as_deref(), path, content, mode)?;
        Ok(Done {})
    };
    access.blocking(write).await
}

pub(super) async fn write_tar(
    access: SandboxAccess,
    query: Query,
    request: Request,
) -> JsonResult<Done> {
    let is_baseline = query.parse(BASELINE, "true or false")?.unwrap_or(false);
    let (path, tar) = (query.get(DIRECTORY).unwrap_or_default(), upload_body(&access, request)?);
    let user = query.get(USER);
    let write = if is_baseline { Sandbox::write_tar_as_baseline } else { Sandbox::write_tar_as };
    access
        .blocking(move |it| Ok(write(it.sandbox(), user.as_deref(), path, tar).map(|()| Done {})?))
        .await
}

pub(super) async fn read(
    access: SandboxAccess,
    query: Query,
    Extension(timeout): Extension<WriteTimeout>,
) -> Result<Response, Problem> {
    let path = query.get(FILE).unwrap_or_default();
    download(access, timeout, BYTES, move |sandbox, out| {
        copy_file(sandbox.read_file_as(query.get(USER).as_deref(), path)?, out)
    })
    .await
}

pub(super) async fn read_tar(
    access: SandboxAccess,
    query: Query,
    Extension(timeout): Extension<WriteTimeout>,
) -> Result<Response, Problem> {
    let path = query.get(DIRECTORY).unwrap_or_default();
    let user = query.get(USER);
    download(access, timeout, TAR, move |it, out| it.read_tar_as(user.as_deref(), path, out)).await
}

pub(super) async fn remove(access: SandboxAccess, query: Query) -> JsonResult<Done> {
    let path = query.get(FILE).unwrap_or_default();
    let user = query.get(USER);
    access
        .blocking(move |it| Ok(it.sandbox().remove_as(user.as_deref(), path).map(|()| Done {})?))
        .await
}

pub(super) async fn list(access: SandboxAccess, query: Query) -> JsonResult<Entries> {
    let path = query.get(DIRECTORY).unwrap_or_default();
    let user = query.get(USER);
    access
        .blocking_large(move |it| {
            Ok(Entries { entries: it.sandbox().list_as(user.as_deref(), path)? })
        })
        .await
}

pub(super) async fn diff(access: SandboxAccess) -> JsonResult<Changes> {
    access.blocking_large(|it| Ok(it.sandbox().diff()?)).await
}

pub(super) async fn reset_diff(access: SandboxAccess) -> JsonResult<Done> {
    access.blocking(|it| Ok(it.sandbox().reset_diff().map(|()| Done {})?)).await
}

/// Rejects a partial or encoded body, which would be stored as if it were the whole content.
fn upload_body(access: &SandboxAccess, request: Request) -> Result<BodyReader, Problem> {
    let headers = request.headers();
    if headers.contains_key(header::CONTENT_RANGE) {
        return Err(Problem::invalid("Content-Range", "partial uploads are not supported"));
    }
    let mut encodings = headers.get_all(header::CONTENT_ENCODING).iter();
    if encodings.any(|it| !it.as_bytes().eq_ignore_ascii_case(b"identity")) {
        return Err(Problem::new(Code::UnsupportedMediaType, "Content-Encoding is not supported"));
    }
    Ok(BodyReader::new(request.into_body(), access.service.client_timeout()))
}
