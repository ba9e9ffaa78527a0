//! A sandbox's interpreters.

use axum::response::IntoResponse;
use oncevm_executor::{Context, ContextSpec, Sandbox};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::access::SandboxAccess;
use crate::e2b::wire::Answer;
use crate::http::{JsonBody, Problem};
use crate::util::set;

/// E2B's sandboxes start with a context for each of these.
const STANDARD: [(&str, [&str; 2]); 2] = [
    ("python", ["/usr/local/bin/python3", "/usr/bin/python3"]),
    ("javascript", ["/usr/local/bin/node", "/usr/bin/node"]),
];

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
        Ok(describe(&access.sandbox().create_context(spec)?))
    };
    Ok(access.blocking(create).await?.into_response())
}

pub(super) async fn list(access: SandboxAccess) -> Answer {
    let list = |access: &SandboxAccess| {
        let sandbox = access.sandbox();
        for (language, paths) in STANDARD {
            if paths.iter().any(|path| sandbox.details(None, path).is_ok()) {
                sandbox.default_context(language)?;
            }
        }
        Ok::<Value, Problem>(sandbox.contexts().iter().map(describe).collect())
    };
    Ok(access.blocking(list).await?.into_response())
}

pub(super) async fn restart(access: SandboxAccess) -> Answer {
    Ok(access.blocking(|it| Ok(it.sandbox().restart_context(it.item())?)).await?.into_response())
}

pub(super) async fn remove(access: SandboxAccess) -> Answer {
    Ok(access.blocking(|it| Ok(it.sandbox().remove_context(it.item())?)).await?.into_response())
}
