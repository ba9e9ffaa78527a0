//! Finds a template, and makes the request for a sandbox of it.

use std::sync::Arc;
use std::time::Duration;

use oncevm_executor::{Error, ImageInfo, Machine, SandboxSpec, SavedSandbox};
use tokio::task::spawn_blocking;

use crate::caller::Caller;
use crate::e2b::ids;
use crate::http::{Code, Problem};
use crate::service::Service;

pub(in crate::e2b) const DEFAULT_HOME: &str = "/home/user";

pub(in crate::e2b) enum Template {
    Image(ImageInfo),
    Snapshot(SavedSandbox),
}

impl Template {
    pub(in crate::e2b) fn image_name(&self) -> &str {
        match self {
            Self::Image(image) => &image.name,
            Self::Snapshot(saved) => &saved.image_name,
        }
    }
}

/// The tenant's own come first.
pub(in crate::e2b) async fn find(
    service: &Arc<Service>,
    caller: &Caller,
    name: &str,
) -> Result<Template, Problem> {
    let (service, tenant, name) =
        (service.clone(), caller.tenant_name().to_owned(), name.to_owned());
    let find = move || {
        match ids::snapshot_of(&name).map(|name| service.executor.snapshot(&tenant, &name)) {
            Err(_) | Ok(Err(Error::UnknownSnapshot { .. })) => {}
            Ok(found) => return Ok(Template::Snapshot(found?)),
        }
        let image = service.executor.image_for(&tenant, &name).map_err(Problem::from);
        image.map(Template::Image).map_err(|problem| match problem.kind {
            Code::UnknownImage => Problem::new(
                problem.kind,
                format!("template '{name:.100}' not found: {}", problem.detail),
            ),
            _ => problem,
        })
    };
    spawn_blocking(find).await?
}

pub(in crate::e2b) fn spec(
    service: &Service,
    caller: &Caller,
    template: &Template,
    machine: Machine,
) -> SandboxSpec {
    let spec = match template {
        Template::Image(image) => {
            let cwd = image.working_dir.as_deref().unwrap_or(DEFAULT_HOME);
            SandboxSpec::new(&image.name).machine(machine).cwd(cwd).env("E2B_SANDBOX", "true")
        }
        Template::Snapshot(saved) => {
            let sizes = [
                (machine.vcpus, saved.machine.vcpus),
                (machine.memory_mib, saved.machine.memory_mib),
            ];
            // The executor refuses any size for a snapshot, even its own.
            let differs = sizes.iter().any(|(wanted, actual)| wanted.is_some() && wanted != actual);
            let machine = if differs { machine } else { Machine::new() };
            SandboxSpec::snapshot(&saved.name).machine(machine).only_own_labels()
        }
    };
    // E2B's sandboxes have only a lifetime.
    spec.idle_timeout(Duration::from_millis(service.ceilings(caller.tenant_name()).lifetime_ms))
}
