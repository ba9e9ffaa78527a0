//! Adds packages to a running sandbox.

use oncevm_executor::{PackageManager, unstable};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::access::SandboxAccess;
use crate::http::{JsonBytes, JsonResult, Problem};

/// It bounds an audit record.
const MAX_NAMES_BYTES: usize = 16 << 10;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct InstallRequest {
    /// In the manager's own notation.
    packages: Vec<String>,
    /// By default that of the sandbox's language.
    manager: Option<PackageManager>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Installed {
    /// What was installed, for a person or a model to read.
    summary: String,
}

pub(super) async fn install(access: SandboxAccess, body: JsonBytes) -> JsonResult<Installed> {
    let (InstallRequest { packages, manager }, _) = body.parse(unstable::parse)?;
    if packages.iter().map(|name| name.len() + 1).sum::<usize>() > MAX_NAMES_BYTES {
        return Err(Problem::invalid("packages", "the names are longer than 16 KiB together"));
    }
    let install = move |access: &SandboxAccess| {
        if let Some(audit) = &access.service.audit {
            let details =
                json!({"peer": access.caller.peer, "manager": manager, "packages": packages});
            let recorded = audit.install(&access.caller, access.sandbox().id(), details);
            recorded.map_err(|error| Problem::audit_failure("the installation", &error))?;
        }
        Ok(Installed { summary: access.sandbox().install(manager, packages)? })
    };
    access.blocking(install).await
}
