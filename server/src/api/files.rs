//! A sandbox's files. Contents are streamed, so only the guest's free space limits their size.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use axum::Extension;
use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use oncevm_executor::{Changes, Edit, Error, FileInfo, Lines, Sandbox, unstable};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::Sender;
use tokio::task::spawn_blocking;

use super::extractor::SandboxAccess;
use super::sandboxes::Done;
use crate::budget::Budget;
use crate::http::{
    BodyReader, Code, JsonBytes, JsonResult, Parameter, Problem, Query, WriteTimeout, streaming,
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
pub(super) const BYTES: &str = "application/octet-stream";
pub(super) const TAR: &str = "application/x-tar";
const CHUNK_BYTES: usize = 64 << 10;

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
        let mut file = sandbox.read_file_as(query.get(USER).as_deref(), path)?;
        let copied = io::copy(&mut file, out).and_then(|_| out.flush());
        // An error that is not the executor's means that the client has disconnected.
        copied.or_else(|error| error.downcast().map_or(Ok(()), Err))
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

async fn download(
    access: SandboxAccess,
    timeout: WriteTimeout,
    media_type: &'static str,
    produce: impl FnOnce(&Sandbox, &mut dyn Write) -> Result<(), Error> + Send + 'static,
) -> Result<Response, Problem> {
    let (sender, chunks) = streaming::channel();
    let producer = spawn_blocking(move || {
        let writer = DownloadWriter { sender, budget: &access.caller.budget, timeout };
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, writer);
        let outcome = produce(access.sandbox(), &mut out);
        // Do not flush after a failure: a first chunk would commit the response to status 200.
        drop(out.into_parts());
        outcome
    });
    let body = streaming::body(chunks, async { Ok(producer.await??) }).await?;
    Ok(([(header::CONTENT_TYPE, media_type)], body).into_response())
}

struct DownloadWriter<'a> {
    sender: Sender<Bytes>,
    budget: &'a Arc<Budget>,
    timeout: WriteTimeout,
}

impl Write for DownloadWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = self.budget.track(bytes.into());
        self.sender.blocking_send(chunk).map_err(|_| io::ErrorKind::BrokenPipe)?;
        // A download may take any time, as long as the client keeps reading.
        self.timeout.reset();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
