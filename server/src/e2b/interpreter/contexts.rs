//! A sandbox's interpreters.

use axum::response::IntoResponse;
use oncevm_executor::{Context, ContextSpec, Error, Sandbox};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::access::SandboxAccess;
use crate::e2b::wire::Answer;
use crate::http::{JsonBody, Problem};
use crate::util::set;

/// E2B's sandboxes start with a context for each of these.
const STANDARD: [&str; 2] = ["python", "javascript"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

/// That of the image's own cells, or else Python.
pub(super) fn default_language(sandbox: &Sandbox) -> String {
    let own = sandbox.contexts().into_iter().find(|it| it.id == 0);
    own.map_or("python".into(), |it| it.language)
}

fn describe(Context { id, language, cwd, .. }: &Context) -> Value {
    json!({"id": id.to_string(), "language": language, "cwd": cwd.as_deref().unwrap_or("/workspace")})
}

pub(super) async fn create(
    access: SandboxAccess,
    JsonBody(request): JsonBody<NewContext>,
) -> Answer {
    let create = move |access: &SandboxAccess| {
        let language = request.language.unwrap_or_else(|| default_language(access.sandbox()));
        let spec = set(ContextSpec::new(language), request.cwd, ContextSpec::cwd);
        let context = match access.sandbox().create_context(spec.clone()) {
            // E2B's contexts are root's, so its clients name directories that only root can enter.
            Err(Error::InvalidRequest { field, .. }) if field == "cwd" => {
                access.sandbox().create_context(spec.user("root"))
            }
            outcome => outcome,
        };
        Ok(describe(&context?))
    };
    Ok(access.blocking(create).await?.into_response())
}

pub(super) async fn list(access: SandboxAccess) -> Answer {
    let list = |access: &SandboxAccess| {
        let sandbox = access.sandbox();
        for language in STANDARD {
            match sandbox.default_context(language) {
                // Its template lacks that language.
                Ok(_) | Err(Error::InvalidRequest { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let mut all = sandbox.contexts();
        all.sort_by_key(|context| !context.is_default);
        Ok::<Value, Problem>(all.iter().map(describe).collect())
    };
    Ok(access.blocking(list).await?.into_response())
}

pub(super) async fn restart(access: SandboxAccess) -> Answer {
    Ok(access.blocking(|it| Ok(it.sandbox().restart_context(it.item())?)).await?.into_response())
}

pub(super) async fn remove(access: SandboxAccess) -> Answer {
    Ok(access.blocking(|it| Ok(it.sandbox().remove_context(it.item())?)).await?.into_response())
}
