//! A sandbox's files. Contents are streamed, so their size is bounded by the guest's space alone.

use std::io::{self, BufWriter, Write};

use axum::Extension;
use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use oncevm_executor::{Error, FileInfo, Sandbox};
use schemars::JsonSchema;
use serde::Serialize;

use super::{Done, Visit};
use crate::budget::Budget;
use crate::http::body::Inflow;
use crate::http::outflow::{self, Sink};
use crate::http::problem::{Code, Problem};
use crate::http::socket::Patience;

pub(crate) const BYTES: &str = "application/octet-stream";
pub(crate) const TAR: &str = "application/x-tar";
const PIECE_BYTES: usize = 64 << 10;

/// What a folder holds, by name.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Entries {
    entries: Vec<FileInfo>,
}

fn required(path: Option<String>) -> Result<String, Problem> {
    path.filter(|path| !path.is_empty()).ok_or_else(|| Problem::invalid("path", "add ?path=FILE"))
}

/// Refuses a body that is not the whole content as it is to be stored.
fn inflow(visit: &Visit, request: Request) -> Result<Inflow, Problem> {
    let headers = request.headers();
    if headers.contains_key(header::CONTENT_RANGE) {
        return Err(Problem::invalid(
            "Content-Range",
            "an upload cannot be partial; send all of it",
        ));
    }
    let mut encodings = headers.get_all(header::CONTENT_ENCODING).iter();
    if encodings.any(|it| !it.as_bytes().eq_ignore_ascii_case(b"identity")) {
        return Err(Problem::new(Code::UnsupportedMediaType, "send it without Content-Encoding"));
    }
    Ok(Inflow::new(request.into_body(), visit.service.config.http.client_timeout()))
}

pub(crate) async fn write(visit: Visit, request: Request) -> Result<Response, Problem> {
    let [path, mode] = visit.query(["path", "mode"])?;
    let mode = mode.map(|text| u32::from_str_radix(&text, 8)).transpose();
    let mode = mode.map_err(|_| Problem::invalid("mode", "it is not octal, such as 755"))?;
    let (path, content) = (required(path)?, inflow(&visit, request)?);
    let write = move |visit: &Visit| {
        match mode {
            Some(mode) => visit.sandbox().write_file_with_mode(path, content, mode),
            None => visit.sandbox().write_file(path, content),
        }?;
        Ok(Done {})
    };
    visit.answer(write).await
}

pub(crate) async fn write_tar(visit: Visit, request: Request) -> Result<Response, Problem> {
    let ([path], tar) = (visit.query(["path"])?, inflow(&visit, request)?);
    visit
        .answer(|it| Ok(it.sandbox().write_tar(path.unwrap_or_default(), tar).map(|()| Done {})?))
        .await
}

pub(crate) async fn read(
    visit: Visit,
    Extension(patience): Extension<Patience>,
) -> Result<Response, Problem> {
    let [path] = visit.query(["path"])?;
    let path = required(path)?;
    download(visit, patience, BYTES, move |sandbox, out| {
        let copied = io::copy(&mut sandbox.read_file(path)?, out).and_then(|_| out.flush());
        // Any other error says that the client has gone.
        copied.or_else(|error| error.downcast().map_or(Ok(()), Err))
    })
    .await
}

pub(crate) async fn read_tar(
    visit: Visit,
    Extension(patience): Extension<Patience>,
) -> Result<Response, Problem> {
    let [path] = visit.query(["path"])?;
    download(visit, patience, TAR, |sandbox, out| sandbox.read_tar(path.unwrap_or_default(), out))
        .await
}

pub(crate) async fn remove(visit: Visit) -> Result<Response, Problem> {
    let [path] = visit.query(["path"])?;
    visit.answer(|it| Ok(it.sandbox().remove(required(path)?).map(|()| Done {})?)).await
}

pub(crate) async fn list(visit: Visit) -> Result<Response, Problem> {
    let [path] = visit.query(["path"])?;
    visit
        .answer_at_length(|it| {
            Ok(Entries { entries: it.sandbox().list(path.unwrap_or_default())? })
        })
        .await
}

pub(crate) async fn diff(visit: Visit) -> Result<Response, Problem> {
    visit.answer_at_length(|it| Ok(it.sandbox().diff()?)).await
}

pub(crate) async fn reset_diff(visit: Visit) -> Result<Response, Problem> {
    visit.answer(|it| Ok(it.sandbox().reset_diff().map(|()| Done {})?)).await
}

async fn download(
    visit: Visit,
    patience: Patience,
    media_type: &'static str,
    produce: impl FnOnce(&Sandbox, &mut dyn Write) -> Result<(), Error> + Send + 'static,
) -> Result<Response, Problem> {
    let body = outflow::stream((), move |sink| {
        let mut out = BufWriter::with_capacity(
            PIECE_BYTES,
            Download { sink, budget: &visit.caller.budget, patience },
        );
        let outcome = produce(visit.sandbox(), &mut out);
        // What is still buffered after a failure must not take the place of its problem.
        drop(out.into_parts());
        outcome
    });
    Ok(([(header::CONTENT_TYPE, media_type)], body.await?).into_response())
}

struct Download<'a> {
    sink: &'a Sink,
    budget: &'a std::sync::Arc<Budget>,
    patience: Patience,
}

impl Write for Download<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.sink.send(self.budget.hold(bytes.into()))?;
        // A long file takes long, so a client need only keep reading.
        self.patience.renew();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
