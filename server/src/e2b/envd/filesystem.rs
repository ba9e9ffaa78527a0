//! The calls that describe, make, move and remove paths.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::Path;

use axum::response::IntoResponse;
use oncevm_executor::{Error, FileKind, Sandbox};
use serde::Deserialize;
use serde_json::value::to_raw_value;
use serde_json::{Value, json};

use super::entries::describe;
use super::rpc::blocking;
use super::user::User;
use crate::access::SandboxAccess;
use crate::e2b::wire::Answer;
use crate::http::{JsonBody, Problem};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct PathRequest {
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ListRequest {
    path: String,
    depth: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct MoveRequest {
    source: String,
    destination: String,
}

fn entry(sandbox: &Sandbox, user: &User, path: &Path) -> Result<Value, Problem> {
    Ok(json!({"entry": describe(&sandbox.details(Some(&user.privileged()), path)?)}))
}

pub(super) async fn stat(
    access: SandboxAccess,
    user: User,
    JsonBody(PathRequest { path }): JsonBody<PathRequest>,
) -> Answer {
    blocking(access, move |it| entry(it.sandbox(), &user, &user.resolve(it.sandbox(), &path)?))
        .await
}

pub(super) async fn list(
    access: SandboxAccess,
    user: User,
    JsonBody(ListRequest { path, depth }): JsonBody<ListRequest>,
) -> Answer {
    let list = move |access: &SandboxAccess| {
        let (sandbox, name) = (access.sandbox(), user.privileged());
        let all =
            sandbox.details_below(Some(&name), user.resolve(sandbox, &path)?, depth.max(1))?;
        // As text, since all of them as values would take many times more.
        let entries = all.into_iter().filter_map(|it| to_raw_value(&describe(&it)).ok());
        Ok(HashMap::from([("entries", Vec::from_iter(entries))]))
    };
    Ok(access.blocking_large(list).await?.into_response())
}

pub(super) async fn create_directory(
    access: SandboxAccess,
    user: User,
    JsonBody(PathRequest { path }): JsonBody<PathRequest>,
) -> Answer {
    let create = move |access: &SandboxAccess| {
        let (sandbox, name) = (access.sandbox(), user.privileged());
        let path = user.resolve(sandbox, &path)?;
        let created = sandbox.create_directory(Some(&name), &path);
        // To a client, "already exists" means that it has the directory.
        if let Err(Error::Guest { kind: ErrorKind::AlreadyExists, .. }) = &created {
            let found = sandbox.details(Some(&name), &path)?;
            if found.target_kind.unwrap_or(found.kind) != FileKind::Directory {
                return Err(Problem::invalid("path", "it exists, and is not a directory"));
            }
        }
        created?;
        entry(sandbox, &user, &path)
    };
    blocking(access, create).await
}

pub(super) async fn rename(
    access: SandboxAccess,
    user: User,
    JsonBody(MoveRequest { source, destination }): JsonBody<MoveRequest>,
) -> Answer {
    let rename = move |access: &SandboxAccess| {
        let sandbox = access.sandbox();
        let (from, to) = (user.resolve(sandbox, &source)?, user.resolve(sandbox, &destination)?);
        sandbox.rename(Some(&user.privileged()), from, &to)?;
        entry(sandbox, &user, &to)
    };
    blocking(access, rename).await
}

pub(super) async fn remove(
    access: SandboxAccess,
    user: User,
    JsonBody(PathRequest { path }): JsonBody<PathRequest>,
) -> Answer {
    // An unset variable must not remove the home directory.
    if path.is_empty() {
        return Err(Problem::invalid("path", "it is empty"));
    }
    let remove = move |access: &SandboxAccess| {
        let sandbox = access.sandbox();
        match sandbox.remove_as(Some(&user.privileged()), user.resolve(sandbox, &path)?) {
            Ok(()) | Err(Error::Guest { kind: ErrorKind::NotFound, .. }) => Ok(json!({})),
            Err(error) => Err(error.into()),
        }
    };
    blocking(access, remove).await
}
