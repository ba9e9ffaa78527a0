//! One request's access to a sandbox, and the extractors for routes that name one.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;
use oncevm_executor::unstable::Spawn;
use oncevm_executor::{Admitted, Attach, Job, Process, Sandbox};
use opentelemetry::Context;
use serde::Serialize;
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit};
use tokio::task::spawn_blocking;

use crate::caller::Caller;
use crate::http::{Code, Json, JsonResult, Operation, Problem};
use crate::lifecycle::{self, SandboxId, Unclaimed, too_many_requests};
use crate::sandboxes::{Entry, MAX_CONNECTIONS, NotFound};
use crate::service::Service;

/// One request's access to a running sandbox of its tenant.
pub(crate) struct SandboxAccess {
    pub(crate) service: Arc<Service>,
    pub(crate) caller: Caller,
    pub(crate) entry: Arc<Entry>,
    /// The process, context or watcher that the path names.
    item: Option<String>,
    _permit: Option<OwnedSemaphorePermit>,
}

/// In a request's extensions, the id of a sandbox that its path does not name in our form.
#[derive(Clone)]
pub(crate) struct NamedSandbox(pub(crate) String);

async fn segments(head: &mut Parts) -> HashMap<String, String> {
    Path::from_request_parts(head, &()).await.map(|Path(all)| all).unwrap_or_default()
}

impl FromRequestParts<Arc<Service>> for SandboxId {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, service: &Arc<Service>) -> Result<Self, Problem> {
        let id = match head.extensions.get::<NamedSandbox>() {
            Some(NamedSandbox(id)) => Some(id.clone()),
            None => segments(head).await.remove("id"),
        };
        let (id, caller) = id.zip(head.extensions.get::<Caller>()).ok_or(NotFound::Unknown)?;
        Ok(Self { service: service.clone(), caller: caller.clone(), id })
    }
}

impl FromRequestParts<Arc<Service>> for SandboxAccess {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, service: &Arc<Service>) -> Result<Self, Problem> {
        let named = SandboxId::from_request_parts(head, service).await?;
        let (entry, caller) = (named.running().await?, named.caller);
        let permit = entry.requests.clone().try_acquire_owned().ok();
        if !head.extensions.get::<Arc<Operation>>().is_some_and(|it| it.bypasses_limits) {
            if permit.is_none() {
                return Err(too_many_requests());
            }
            if caller.budget.is_full() {
                return Err(Problem::buffers_full());
            }
        }
        let mut segments = segments(head).await;
        let item = ["process", "context", "watcher"].iter().find_map(|it| segments.remove(*it));
        Ok(Self { service: service.clone(), caller, entry, item, _permit: permit })
    }
}

impl SandboxAccess {
    pub(crate) fn sandbox(&self) -> &Arc<Sandbox> {
        &self.entry.sandbox
    }

    /// The number of the process, context or watcher that the path names. Nothing has the highest.
    pub(crate) fn item(&self) -> u32 {
        self.item.as_ref().and_then(|text| text.parse().ok()).unwrap_or(u32::MAX)
    }

    pub(crate) fn process(&self) -> Result<Process, Problem> {
        Ok(self.sandbox().process(self.item())?)
    }

    /// For a connection to a port, or a stream that lasts as long as its client likes.
    pub(crate) fn connection_permit(&self) -> Result<OwnedSemaphorePermit, Problem> {
        self.entry.connections.clone().try_acquire_owned().map_err(|_| {
            Problem::new(Code::Overloaded, format!("the sandbox has {MAX_CONNECTIONS} connections"))
        })
    }

    pub(crate) async fn fork(self, count: u32, context: Context) -> Result<Unclaimed, Problem> {
        let owner = (self.service.clone(), self.caller.clone());
        lifecycle::fork(owner, (self.sandbox().clone(), self), count, context).await
    }

    /// Starts a background process, after its audit record. It blocks.
    pub(crate) fn spawn(&self, job: Job, options: Spawn) -> Result<Process, Problem> {
        spawn_recorded(&self.service, &self.caller, self.sandbox(), job, options)
    }

    /// Runs `work` on a blocking thread, and serializes its result. The request counts against the
    /// limits of its tenant and sandbox until `work` ends, even if the client disconnects.
    pub(crate) async fn blocking<T: Serialize + 'static>(
        self,
        work: impl FnOnce(&Self) -> Result<T, Problem> + Send + 'static,
    ) -> JsonResult<T> {
        self.blocking_with_guard((), work).await
    }

    /// Like [`Self::blocking`], for a response that may be large. A tenant's are built one at a
    /// time, and only while its buffers have room.
    pub(crate) async fn blocking_large<T: Serialize + 'static>(
        self,
        work: impl FnOnce(&Self) -> Result<T, Problem> + Send + 'static,
    ) -> JsonResult<T> {
        let guard = self.large_response_turn().await?;
        self.blocking_with_guard(guard, work).await
    }

    pub(crate) async fn large_response_turn(&self) -> Result<OwnedMutexGuard<()>, Problem> {
        let guard = self.caller.budget.large_response.clone().lock_owned().await;
        if self.caller.budget.is_full() { Err(Problem::buffers_full()) } else { Ok(guard) }
    }

    async fn blocking_with_guard<T: Serialize + 'static>(
        self,
        guard: impl Send + 'static,
        work: impl FnOnce(&Self) -> Result<T, Problem> + Send + 'static,
    ) -> JsonResult<T> {
        spawn_blocking(move || {
            let _guard = guard;
            Ok(Json::tracked(&work(&self)?, &self.caller.budget))
        })
        .await?
    }
}

pub(crate) fn spawn_recorded(
    service: &Service,
    caller: &Caller,
    sandbox: &Sandbox,
    job: Job,
    options: Spawn,
) -> Result<Process, Problem> {
    let attach = Attach::new().on_start(|job: &Admitted| match &service.audit {
        Some(audit) => audit.spawn(caller, job),
        None => Ok(()),
    });
    Ok(sandbox.spawn_attached(job, options, attach)?)
}
