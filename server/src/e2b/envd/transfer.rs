//! Uploads and downloads files.

use std::io::{ErrorKind, Read};

use axum::Extension;
use axum::extract::Request;
use axum::http::{HeaderMap, header};
use flate2::read::MultiGzDecoder;
use oncevm_executor::{Error, Sandbox};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::entries::METADATA_PREFIX;
use super::multipart::Parts;
use super::rpc::blocking;
use super::user::User;
use crate::access::SandboxAccess;
use crate::download::{BYTES, copy_file, download};
use crate::e2b::labels::Labels;
use crate::e2b::wire::{Answer, unsupported};
use crate::http::{BodyReader, Parameter, Problem, Query, WriteTimeout};

const PATH: Parameter = Parameter::query("path", "");
const USER: Parameter = Parameter::query("username", "");
pub(super) const PARAMETERS: [Parameter; 4] =
    [PATH, USER, Parameter::query("signature", ""), Parameter::query("signature_expiration", "")];

/// In the extensions of a request that has only a signature, which is for one path.
#[derive(Clone)]
pub(in crate::e2b) struct IsSigned;

pub(super) async fn read(
    access: SandboxAccess,
    query: Query,
    Extension(timeout): Extension<WriteTimeout>,
) -> Answer {
    let (user, path) = (User::named(query.get(USER)), query.get(PATH).unwrap_or_default());
    let resolve = move || user.resolve(access.sandbox(), &path).map(|path| (access, user, path));
    let (access, user, path) = spawn_blocking(resolve).await??;
    let produce = move |sandbox: &Sandbox, out: &mut dyn std::io::Write| {
        let privileged = user.privileged();
        // Root's rights do not open a file that nobody may read.
        let is_readable =
            || sandbox.details(Some(&privileged), &path).is_ok_and(|it| it.mode & 0o444 > 0);
        let file = match sandbox.read_file_as(user.0.as_deref(), &path) {
            Err(Error::Guest { kind: ErrorKind::PermissionDenied, .. }) if is_readable() => {
                sandbox.read_file_as(Some(&privileged), &path)
            }
            outcome => outcome,
        };
        copy_file(file?, out)
    };
    download(access, timeout, BYTES, produce).await
}

pub(super) async fn write(access: SandboxAccess, query: Query, request: Request) -> Answer {
    let (head, body) = request.into_parts();
    let text = |name| head.headers.get(name).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let boundary = multer::parse_boundary(text(header::CONTENT_TYPE)).ok();
    let is_gzip = match (&*text(header::CONTENT_ENCODING).to_ascii_lowercase(), &boundary) {
        ("" | "identity", _) => false,
        ("gzip", None) => true,
        (other, _) => {
            return Err(unsupported(format_args!("Content-Encoding {other} for this body")));
        }
    };
    let (user, metadata) = (User::named(query.get(USER)), metadata(&head.headers));
    let (path, is_signed) = (query.get(PATH), head.extensions.get::<IsSigned>().is_some());
    let path = path.filter(|path| !path.is_empty());
    let mut body = BodyReader::new(body, access.service.client_timeout());
    let write = move |access: &SandboxAccess| {
        let put = |path: Option<String>, content: &mut dyn Read| {
            let path = path.ok_or_else(|| Problem::invalid("path", "it is required"))?;
            put_file(access.sandbox(), &user, &path, content, &metadata)
        };
        let Some(boundary) = boundary else {
            let entry = match is_gzip {
                true => put(path, &mut MultiGzDecoder::new(body)),
                false => put(path, &mut body),
            };
            return Ok(json!([entry?]));
        };
        let (mut parts, mut entries) = (Parts::new(body, boundary), Vec::new());
        let max_files = access.service.ceilings(access.caller.tenant_name()).files;
        while let Some(mut part) =
            parts.next().map_err(|error| Problem::invalid("request", error))?
        {
            if entries.len() as u64 >= if path.is_some() { 1 } else { max_files } {
                return Err(Problem::invalid("request", "it has too many files"));
            }
            // The holder of a URL that is signed for no path can name files below the home directory.
            let named = part.file_name().filter(|name| !is_signed || is_below(name));
            entries.push(put(path.clone().or(named), &mut part)?);
        }
        Ok(entries.into())
    };
    blocking(access, write).await
}

fn is_below(name: &str) -> bool {
    !name.starts_with(['/', '~']) && name.split('/').all(|part| part != "..")
}

fn metadata(headers: &HeaderMap) -> Labels {
    let pairs = headers.iter().filter_map(|(name, value)| {
        let name = name.as_str().strip_prefix("x-metadata-")?;
        Some((name.into(), String::from_utf8_lossy(value.as_bytes()).into()))
    });
    pairs.collect()
}

fn put_file(
    sandbox: &Sandbox,
    user: &User,
    path: &str,
    content: &mut dyn Read,
    metadata: &Labels,
) -> Result<Value, Problem> {
    let (path, user) = (user.resolve(sandbox, path)?, user.privileged());
    sandbox.write_file_as(Some(&user), &path, content, None)?;
    if !metadata.is_empty() {
        let named =
            metadata.iter().map(|(name, it)| (format!("{METADATA_PREFIX}{name}"), it.clone()));
        sandbox.set_attributes(Some(&user), &path, named)?;
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    Ok(json!({"name": name, "type": "file", "path": path.to_string_lossy(), "metadata": metadata}))
}
