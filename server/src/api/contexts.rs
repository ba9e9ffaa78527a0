//! A sandbox's interpreters.

use oncevm_executor::{Context, ContextSpec};
use schemars::JsonSchema;
use serde::Serialize;

use super::sandboxes::Done;
use crate::access::SandboxAccess;
use crate::http::{Json, JsonBody, JsonResult};

/// Oldest first.
#[derive(Serialize, JsonSchema)]
pub(super) struct Contexts {
    contexts: Vec<Context>,
}

pub(super) async fn create(
    access: SandboxAccess,
    JsonBody(spec): JsonBody<ContextSpec>,
) -> JsonResult<Context> {
    access.blocking(|it| Ok(it.sandbox().create_context(spec)?)).await
}

pub(super) async fn list(access: SandboxAccess) -> Json<Contexts> {
    Json::new(&Contexts { contexts: access.sandbox().contexts() })
}

pub(super) async fn restart(access: SandboxAccess) -> JsonResult<Done> {
    access.blocking(|it| Ok(it.sandbox().restart_context(it.item()).map(|()| Done {})?)).await
}

pub(super) async fn remove(access: SandboxAccess) -> JsonResult<Done> {
    access.blocking(|it| Ok(it.sandbox().remove_context(it.item()).map(|()| Done {})?)).await
}
