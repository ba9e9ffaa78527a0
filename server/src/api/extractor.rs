//! The extractor for routes below `/v1/sandboxes/{id}`.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;
use oncevm_executor::{Process, Sandbox};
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

impl FromRequestParts<Arc<Service>> for SandboxAccess {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, service: &Arc<Service>) -> Result<Self, Problem> {
        let unknown = || Problem::new(Code::UnknownSandbox, "there is no such sandbox");
        let segments = Path::<HashMap<String, String>>::from_request_parts(head, service).await;
        let Path(mut segments) = segments.map_err(|_| unknown())?;
        let caller = head.extensions.get::<Caller>().ok_or_else(unknown)?.clone();
        let entry =
            service.sandboxes.find(&caller, &segments["id"]).map_err(|error| match error {
                NotFound::Unknown => unknown(),
                NotFound::Ended(reason) => {
                    Problem::new(Code::SandboxEnded, format!("the sandbox has ended: {reason}"))
                }
            })?;
        let permit = entry.requests.clone().try_acquire_owned().ok();
        if !head.extensions.get::<Arc<Operation>>().is_some_and(|it| it.bypasses_limits) {
            if permit.is_none() {
                let detail = format!("the sandbox has {MAX_REQUESTS} requests in progress");
                return Err(Problem::new(Code::Overloaded, detail));
            }
            if caller.budget.is_full() {
                return Err(Problem::buffers_full());
            }
        }
        let process = segments.remove("process");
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
