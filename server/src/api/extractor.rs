//! The extractor for routes below `/v1/sandboxes/{id}`.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;
use oncevm_executor::{Error, Process, Sandbox, SavedSandbox};
use serde::Serialize;
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit};
use tokio::task::spawn_blocking;

use crate::caller::Caller;
use crate::http::{Code, Json, JsonResult, Operation, Problem};
use crate::sandboxes::{Entry, MAX_REQUESTS, NotFound};
use crate::service::Service;

/// One request's access to a running sandbox of its tenant.
pub(super) struct SandboxAccess {
    pub(super) service: Arc<Service>,
    pub(super) caller: Caller,
    pub(super) entry: Arc<Entry>,
    process: Option<String>,
    _permit: Option<OwnedSemaphorePermit>,
}

/// The sandbox that a path names, which may be running, paused or neither.
pub(super) struct SandboxId {
    pub(super) service: Arc<Service>,
    pub(super) caller: Caller,
    pub(super) id: String,
    process: Option<String>,
}

pub(super) enum Found {
    Running(Arc<Entry>),
    Paused(Box<SavedSandbox>),
}

fn unknown() -> Problem {
    Problem::new(Code::UnknownSandbox, "there is no such sandbox")
}

async fn find(service: &Arc<Service>, caller: &Caller, id: &str) -> Result<Found, Problem> {
    let missing = match service.sandboxes.find(caller, id) {
        Ok(entry) => return Ok(Found::Running(entry)),
        Err(missing) => missing,
    };
    let (service, caller, id) = (service.clone(), caller.clone(), id.to_owned());
    let has_ended = matches!(missing, NotFound::Ended(_));
    let paused = spawn_blocking(move || {
        if has_ended {
            // Until then it holds on to its last pause.
            service.sandboxes.remove_ended();
        }
        service.executor.paused_sandbox(caller.tenant_name(), &id)
    });
    match paused.await? {
        Err(Error::UnknownSandbox { .. }) => Err(missing.into()),
        paused => Ok(Found::Paused(paused?.into())),
    }
}

impl From<NotFound> for Problem {
    fn from(missing: NotFound) -> Self {
        match missing {
            NotFound::Unknown => unknown(),
            NotFound::Ended(reason) => {
                Self::new(Code::SandboxEnded, format!("the sandbox has ended: {reason}"))
            }
        }
    }
}

pub(super) fn too_many_requests() -> Problem {
    Problem::new(Code::Overloaded, format!("the sandbox has {MAX_REQUESTS} requests in progress"))
}

impl FromRequestParts<Arc<Service>> for SandboxId {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, service: &Arc<Service>) -> Result<Self, Problem> {
        let segments = Path::<HashMap<String, String>>::from_request_parts(head, service).await;
        let Path(mut segments) = segments.map_err(|_| unknown())?;
        let caller = head.extensions.get::<Caller>().ok_or_else(unknown)?.clone();
        let (id, process) =
            (segments.remove("id").ok_or_else(unknown)?, segments.remove("process"));
        Ok(Self { service: service.clone(), caller, id, process })
    }
}

impl SandboxId {
    pub(super) async fn find(&self) -> Result<Found, Problem> {
        find(&self.service, &self.caller, &self.id).await
    }
}

impl FromRequestParts<Arc<Service>> for SandboxAccess {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, service: &Arc<Service>) -> Result<Self, Problem> {
        let SandboxId { caller, id, process, .. } =
            SandboxId::from_request_parts(head, service).await?;
        let entry = match find(service, &caller, &id).await? {
            Found::Running(entry) => entry,
            Found::Paused(_) => return Err(Problem::paused()),
        };
        let permit = entry.requests.clone().try_acquire_owned().ok();
        if !head.extensions.get::<Arc<Operation>>().is_some_and(|it| it.bypasses_limits) {
            if permit.is_none() {
                return Err(too_many_requests());
            }
            if caller.budget.is_full() {
                return Err(Problem::buffers_full());
            }
        }
        Ok(Self { service: service.clone(), caller, entry, process, _permit: permit })
    }
}

impl SandboxAccess {
    pub(super) fn sandbox(&self) -> &Arc<Sandbox> {
        &self.entry.sandbox
    }

    /// The process that the path names.
    pub(super) fn process(&self) -> Result<Process, Problem> {
        let id = self.process.as_ref().and_then(|text| text.parse().ok());
        Ok(self.sandbox().process(id.unwrap_or_default())?)
    }

    /// Runs `work` on a blocking thread, and serializes its result. The request counts against the
    /// limits of its tenant and sandbox until `work` ends, even if the client disconnects.
    pub(super) async fn blocking<T: Serialize + 'static>(
        self,
        work: impl FnOnce(&Self) -> Result<T, Problem> + Send + 'static,
    ) -> JsonResult<T> {
        self.blocking_with_guard((), work).await
    }

    /// Like [`Self::blocking`], for a response that may be large. A tenant's are built one at a
    /// time, and only while its buffers have room.
    pub(super) async fn blocking_large<T: Serialize + 'static>(
        self,
        work: impl FnOnce(&Self) -> Result<T, Problem> + Send + 'static,
    ) -> JsonResult<T> {
        let guard = self.large_response_turn().await?;
        self.blocking_with_guard(guard, work).await
    }

    pub(super) async fn large_response_turn(&self) -> Result<OwnedMutexGuard<()>, Problem> {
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
