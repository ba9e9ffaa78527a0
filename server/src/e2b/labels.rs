//! The labels in which the adapter keeps what it knows of a sandbox, a snapshot or a process.
//! The others are the client's metadata.

use std::collections::BTreeMap;

pub(super) const PREFIX: &str = "e2b:";
/// What the client called the sandbox's template.
pub(super) const TEMPLATE: &str = "e2b:template";
pub(super) const IDEMPOTENCY_KEY: &str = "e2b:idempotency-key";
/// Its ports need its token, even where the operator lets them be public.
pub(super) const PRIVATE_PORTS: &str = "e2b:private-ports";
/// The id of the build that made a template.
pub(super) const BUILD: &str = "e2b:build";
/// The last user that its steps have set.
pub(super) const BUILD_USER: &str = "e2b:user";
pub(super) const START_COMMAND: &str = "e2b:start";
pub(super) const READY_COMMAND: &str = "e2b:ready";
/// What a client calls a process.
pub(super) const TAG: &str = "e2b:tag";

pub(super) type Labels = BTreeMap<String, String>;

pub(super) fn metadata(labels: &Labels) -> Labels {
    labels.clone().into_iter().filter(|(name, _)| !name.starts_with(PREFIX)).collect()
}
