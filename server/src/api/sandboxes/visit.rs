//! One request to one sandbox, by its tenant.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::HttpBody;
use axum::extract::{FromRequestParts, Path, Request};
use axum::http::request::Parts;
use axum::http::{Method, header};
use axum::response::{IntoResponse, Response};
use oncevm_executor::{Process, Sandbox, unstable};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::spawn_blocking;

use crate::Service;
use crate::api::{JSON, json_line};
use crate::budget::Charge;
use crate::call::Caller;
use crate::http::body;
use crate::http::problem::{Code, Problem};
use crate::sandboxes::Kept;

pub(crate) struct Visit {
    pub(crate) service: Arc<Service>,
    pub(crate) caller: Caller,
    pub(crate) kept: Arc<Kept>,
    process: Option<String>,
    query: String,
    _call: Option<OwnedSemaphorePermit>,
}

impl FromRequestParts<Arc<Service>> for Visit {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, service: &Arc<Service>) -> Result<Self, Problem> {
        let unknown = || Problem::new(Code::UnknownSandbox, "there is no such sandbox");
        let names = Path::<HashMap<String, String>>::from_request_parts(head, service).await;
        let Path(mut names) = names.map_err(|_| unknown())?;
        let (id, caller) =
            (names.remove("id").unwrap_or_default(), head.extensions.get::<Caller>());
        let caller = caller.ok_or_else(unknown)?.clone();
        let kept = service.sandboxes.find(&caller, &id).map_err(|reason| {
            let ended =
                |why| Problem::new(Code::SandboxEnded, format!("the sandbox has ended: {why}"));
            reason.map_or_else(unknown, ended)
        })?;
        let _call = kept.calls.clone().try_acquire_owned().ok();
        // A sandbox that no longer answers can still be deleted.
        let is_deletion =
            head.method == Method::DELETE && head.uri.path() == format!("/v1/sandboxes/{id}");
        if !is_deletion && _call.is_none() {
            return Err(Problem::new(Code::Overloaded, "the sandbox has 32 requests under way"));
        } else if !is_deletion && caller.budget.is_congested() {
            return Err(Problem::buffers_are_full());
        }
        let (process, query) =
            (names.remove("process"), head.uri.query().unwrap_or_default().into());
        Ok(Self { service: service.clone(), caller, kept, process, query, _call })
    }
}

impl Visit {
    pub(crate) fn sandbox(&self) -> &Sandbox {
        &self.kept.sandbox
    }

    pub(crate) fn process(&self) -> Result<Process, Problem> {
        let id = self.process.as_ref().and_then(|text| text.parse().ok());
        Ok(self.sandbox().process(id.unwrap_or_default())?)
    }

    /// The values of these query parameters. Any other is refused.
    pub(crate) fn query<const N: usize>(
        &self,
        names: [&str; N],
    ) -> Result<[Option<String>; N], Problem> {
        let mut values = [const { None }; N];
        for (name, value) in form_urlencoded::parse(self.query.as_bytes()) {
            let index = names.iter().position(|known| *known == name);
            let index =
                index.ok_or_else(|| Problem::invalid(&name, "there is no such parameter"))?;
            if values[index].replace(value.into_owned()).is_some() {
                return Err(Problem::invalid(&name, "it is given twice"));
            }
        }
        Ok(values)
    }

    pub(crate) async fn read(&self, request: Request) -> Result<(Vec<u8>, Charge), Problem> {
        let (head, body) = request.into_parts();
        body::read(&self.caller, &head.headers, body, self.service.config.http.client_timeout())
            .await
    }

    /// No body counts as an empty object.
    pub(crate) async fn parse<T: DeserializeOwned>(&self, request: Request) -> Result<T, Problem> {
        let bytes =
            if request.body().is_end_stream() { b"{}".into() } else { self.read(request).await?.0 };
        Ok(unstable::parse(&bytes)?)
    }

    /// The same for an answer that may be large. A tenant's are made one at a time, and only while
    /// it reads those that it has.
    pub(crate) async fn answer_at_length<T: Serialize>(
        self,
        work: impl FnOnce(&Self) -> Result<T, Problem> + Send + 'static,
    ) -> Result<Response, Problem> {
        let turn = self.caller.budget.long_answers.clone().lock_owned().await;
        if self.caller.budget.is_congested() {
            return Err(Problem::buffers_are_full());
        }
        self.answer_holding(turn, work).await
    }

    /// Does `work` on a thread that may block, and answers with its JSON.
    pub(crate) async fn answer<T: Serialize>(
        self,
        work: impl FnOnce(&Self) -> Result<T, Problem> + Send + 'static,
    ) -> Result<Response, Problem> {
        self.answer_holding((), work).await
    }

    async fn answer_holding<T: Serialize>(
        self,
        held: impl Send + 'static,
        work: impl FnOnce(&Self) -> Result<T, Problem> + Send + 'static,
    ) -> Result<Response, Problem> {
        let bytes = spawn_blocking(move || {
            let _held = held;
            work(&self).map(|it| self.caller.budget.hold(json_line(&it)))
        });
        Ok(([(header::CONTENT_TYPE, JSON)], bytes.await??).into_response())
    }
}
