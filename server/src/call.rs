//! One run for one caller, with its audit records, trace and metrics. It blocks its thread.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use oncevm_executor::unstable::Share;
use oncevm_executor::{Admitted, Attach, Cancel, Chunk, DisplayData, Error, Job, Run, Sandbox};

use super::Service;
use super::budget::Budget;
use super::telemetry::{Parent, RunTrace};
use crate::log::log;

/// Whose a request is.
#[derive(Clone)]
pub(crate) struct Caller {
    /// `None` if the service has no tokens.
    pub(crate) tenant: Option<String>,
    pub(crate) peer: SocketAddr,
    pub(crate) request_bytes: u64,
    pub(crate) budget: Arc<Budget>,
    /// Work that outlasts its connection still counts as a request, which bounds the threads.
    pub(crate) _share: Option<Arc<Share>>,
}

impl Caller {
    /// As the executor knows it.
    pub(crate) fn tenant_name(&self) -> &str {
        self.tenant.as_deref().unwrap_or_default()
    }
}

/// Stops a job that was queued before its tenant's buffers filled.
#[derive(Debug, thiserror::Error)]
#[error("the tenant's buffers are full")]
pub(crate) struct Congested;

/// What a streaming client hears before the response.
pub(crate) enum Progress<'a> {
    Start { id: &'a str },
    Output(Chunk<'a>),
    Display(&'a DisplayData),
}

pub(crate) struct Call {
    pub(crate) caller: Caller,
    pub(crate) parent: Parent,
    pub(crate) cancel: Cancel,
}

impl Call {
    pub(crate) fn run(
        &self,
        service: &Service,
        sandbox: Option<&Sandbox>,
        job: Job,
        stream: Option<&(dyn Fn(Progress) + Sync)>,
    ) -> Result<Run, Error> {
        let began = Instant::now();
        let route = if sandbox.is_some() { "/v1/sandboxes/{id}/runs" } else { "/v1/runs" };
        let trace = service.otlp.as_ref().map(|otlp| otlp.begin(route, &self.parent, &self.caller));
        let _entered = trace.as_ref().map(RunTrace::enter);
        let started = OnceLock::new();
        let on_start = |job: &Admitted| -> io::Result<()> {
            if self.caller.budget.is_congested() {
                return Err(io::Error::other(Congested));
            }
            if let Some(audit) = &service.audit {
                audit.start(&self.caller, job, trace.as_ref().map(RunTrace::id))?;
            }
            started.get_or_init(|| (job.id.to_owned(), job.image_name.to_owned()));
            trace.iter().for_each(|trace| trace.start(job));
            stream.iter().for_each(|send| send(Progress::Start { id: job.id }));
            Ok(())
        };
        let mut attach = Attach::new().result_as_text().cancel(&self.cancel).on_start(on_start);
        // A listener costs the run a thread.
        if stream.is_some() || trace.as_ref().is_some_and(RunTrace::wants_output) {
            attach = attach.on_output(|chunk| {
                trace.iter().for_each(|trace| trace.output(chunk));
                stream.iter().for_each(|send| send(Progress::Output(chunk)));
            });
        }
        if let Some(send) = stream {
            attach = attach.on_display(move |all| all.iter().map(Progress::Display).for_each(send));
        }
        let job = job.tenant(self.caller.tenant_name());
        let outcome = match sandbox {
            Some(sandbox) => sandbox.run_attached(job, attach),
            None => service.executor.run_attached(job, attach),
        };

        if let Some((id, image)) = started.get() {
            // The run has happened, so its caller still gets the answer.
            if let Some(Err(error)) =
                service.audit.as_ref().map(|it| it.end(&self.caller, id, outcome.as_ref().ok()))
            {
                log(format_args!("cannot record the end of run {id}: {error}"));
            }
            outcome.iter().for_each(|run| service.metrics.count_run(image, run, began.elapsed()));
        }
        if let Some(trace) = trace {
            trace.end(&outcome);
        }
        outcome
    }
}
