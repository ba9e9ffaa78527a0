//! Describes, makes and moves a sandbox's paths.

use std::collections::BTreeMap;

use oncevm_executor::{FileDetails, FileKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::files::{DIRECTORY, FILE, USER};
use super::sandboxes::Done;
use crate::access::SandboxAccess;
use crate::http::{JsonBody, JsonResult, Parameter, Query};
use crate::util::timestamp;

pub(super) const DEPTH: Parameter =
    Parameter::query("depth", "How many levels below it to describe. By default only itself");

/// Sorted by path.
#[derive(Serialize, JsonSchema)]
pub(super) struct AllDetails {
    entries: Vec<Details>,
}

/// A path. Bytes that are not UTF-8 are replaced.
#[derive(Serialize, JsonSchema)]
struct Details {
    path: String,
    kind: FileKind,
    /// The permission bits, as a number.
    mode: u32,
    size: u64,
    owner: String,
    group: String,
    /// In RFC 3339 form.
    modified_at: String,
    /// For a link, the absolute path that it leads to, or its text if it leads nowhere.
    target: Option<String>,
    /// The type of what a link leads to.
    target_kind: Option<FileKind>,
    /// Its extended attributes below `user.` that are text, without that prefix.
    attributes: BTreeMap<String, String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct MoveRequest {
    from: String,
    /// Its parents are made.
    to: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct AttributesRequest {
    /// Each name gets the prefix `user.`.
    attributes: BTreeMap<String, String>,
}

impl From<FileDetails> for Details {
    fn from(it: FileDetails) -> Self {
        Self {
            path: it.path.to_string_lossy().into(),
            kind: it.kind,
            mode: it.mode,
            size: it.size,
            owner: it.owner,
            group: it.group,
            modified_at: timestamp(it.modified_at),
            target: it.target.map(|target| target.to_string_lossy().into()),
            target_kind: it.target_kind,
            attributes: it.attributes,
        }
    }
}

pub(super) async fn details(access: SandboxAccess, query: Query) -> JsonResult<AllDetails> {
    let depth = query.parse(DEPTH, "a whole number")?.unwrap_or(0);
    let (path, user) = (query.get(DIRECTORY).unwrap_or_default(), query.get(USER));
    let describe = move |access: &SandboxAccess| {
        let all = access.sandbox().details_below(user.as_deref(), path, depth)?;
        Ok(AllDetails { entries: all.into_iter().map(Details::from).collect() })
    };
    access.blocking_large(describe).await
}

pub(super) async fn create_directory(access: SandboxAccess, query: Query) -> JsonResult<Done> {
    let (path, user) = (query.get(FILE).unwrap_or_default(), query.get(USER));
    let create = move |access: &SandboxAccess| {
        access.sandbox().create_directory(user.as_deref(), path)?;
        Ok(Done {})
    };
    access.blocking(create).await
}

pub(super) async fn rename(
    access: SandboxAccess,
    query: Query,
    JsonBody(MoveRequest { from, to }): JsonBody<MoveRequest>,
) -> JsonResult<Done> {
    let rename = move |access: &SandboxAccess| {
        access.sandbox().rename(query.get(USER).as_deref(), from, to)?;
        Ok(Done {})
    };
    access.blocking(rename).await
}

pub(super) async fn set_attributes(
    access: SandboxAccess,
    query: Query,
    JsonBody(AttributesRequest { attributes }): JsonBody<AttributesRequest>,
) -> JsonResult<Done> {
    let (path, user) = (query.get(FILE).unwrap_or_default(), query.get(USER));
    let set = move |access: &SandboxAccess| {
        access.sandbox().set_attributes(user.as_deref(), path, attributes)?;
        Ok(Done {})
    };
    access.blocking(set).await
}
