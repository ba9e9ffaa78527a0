//! Executes one run for one caller, with its audit records, trace and metrics.

use std::io;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use oncevm_executor::{Admitted, Attach, Cancel, Chunk, DisplayData, Error, Job, Run, Sandbox};
use opentelemetry::Context;
use opentelemetry::context::FutureExt;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use crate::budget::BuffersFull;
use crate::caller::Caller;
use crate::log::log;
use crate::service::Service;
use crate::telemetry::RunTrace;

/// What a streaming client is sent before the response.
pub(crate) enum Progress<'a> {
    Start { id: &'a str },
    Output(Chunk<'a>),
    Display(&'a DisplayData),
}

/// It is called on a thread that may block.
pub(crate) type Listener = Box<dyn Fn(Progress) + Send + Sync>;

pub(crate) struct RecordedRun {
    service: Arc<Service>,
    caller: Caller,
    trace: Option<RunTrace>,
    listener: Option<Listener>,
    /// The run's id and its image's name, once it has a VM.
    started: OnceLock<(String, String)>,
}

impl RecordedRun {
    /// `route` names the span.
    pub(crate) fn new(
        service: Arc<Service>,
        caller: Caller,
        route: &'static str,
        parent: &Context,
        listener: Option<Listener>,
    ) -> Arc<Self> {
        let trace = service.otlp.as_ref().map(|otlp| otlp.start_run(route, parent, &caller));
        Arc::new(Self { service, caller, trace, listener, started: OnceLock::new() })
    }

    pub(crate) fn has_started(&self) -> bool {
        self.started.get().is_some()
    }

    /// Run this in a task of [`Service::runs`], and stop it with `cancelled`. Dropping the future
    /// would also stop the job, but would lose the status and usage that its records need.
    pub(crate) async fn execute(
        self: &Arc<Self>,
        sandbox: Option<&Arc<Sandbox>>,
        job: Job,
        cancelled: CancellationToken,
    ) -> Result<Run, Error> {
        let (began, cancel) = (Instant::now(), Cancel::new()?);
        let (job, attach) = (job.tenant(self.caller.tenant_name()), self.attach().cancel(&cancel));
        let run = async {
            match sandbox {
                Some(sandbox) => sandbox.run_attached_async(job, attach).await,
                None => self.service.executor.run_attached_async(job, attach).await,
            }
        };
        let context = self.trace.as_ref().map(|trace| trace.context.clone());
        let mut run = pin!(run.with_context(context.unwrap_or_default()));
        let outcome = match cancelled.run_until_cancelled(&mut run).await {
            Some(outcome) => outcome,
            None => {
                cancel.cancel();
                // One that still waited for a boot or for packages may be sent again.
                let has_queued = |run: &Run| self.has_started() || run.usage.queue_ms > 0.0;
                run.await.and_then(|run| match sandbox.is_some() || has_queued(&run) {
                    true => Ok(run),
                    false => Err(Error::Cancelled),
                })
            }
        };
        self.on_end(&outcome, began, sandbox.is_some());
        outcome
    }

    fn attach(self: &Arc<Self>) -> Attach<'static> {
        let this = self.clone();
        let mut attach = Attach::new().result_as_text().on_start(move |job| this.on_start(job));
        // Listening costs the run a thread.
        if self.listener.is_some() || self.trace.as_ref().is_some_and(RunTrace::wants_output) {
            let this = self.clone();
            attach = attach.on_output(move |chunk| {
                if let Some(trace) = &this.trace {
                    trace.output(chunk);
                }
                this.report(Progress::Output(chunk));
            });
        }
        if self.listener.is_some() {
            let this = self.clone();
            attach = attach.on_display(move |formats| {
                for format in formats {
                    this.report(Progress::Display(format));
                }
            });
        }
        attach
    }

    fn report(&self, progress: Progress) {
        if let Some(listener) = &self.listener {
            listener(progress);
        }
    }

    fn on_start(&self, job: &Admitted) -> io::Result<()> {
        if self.caller.budget.is_full() {
            return Err(io::Error::other(BuffersFull));
        }
        if let Some(audit) = &self.service.audit {
            audit.run_start(&self.caller, job, self.trace.as_ref().map(RunTrace::id))?;
        }
        self.started.get_or_init(|| (job.id.into(), job.image_name.into()));
        if let Some(trace) = &self.trace {
            trace.start(job);
        }
        self.report(Progress::Start { id: job.id });
        Ok(())
    }

    fn on_end(&self, outcome: &Result<Run, Error>, began: Instant, is_in_sandbox: bool) {
        if let Some((id, image)) = self.started.get() {
            let run = outcome.as_ref().ok();
            // The code has run, so its caller gets the response even if this fails.
            if let Some(audit) = &self.service.audit
                && let Err(error) = block_in_place(|| audit.run_end(&self.caller, id, run))
            {
                log(format_args!("cannot record the end of run {id}: {error}"));
            }
            if let Some(run) = run {
                self.service.metrics.count_run(image, run, began.elapsed());
                self.service.usage.add(self.caller.tenant_name(), |usage| {
                    usage.runs += 1;
                    usage.run_ms += run.usage.compile_ms + run.usage.run_ms;
                    // A sandbox's time is counted as a whole.
                    usage.cpu_ms += if is_in_sandbox { 0.0 } else { run.usage.cpu_ms };
                });
            }
        }
        if let Some(trace) = &self.trace {
            trace.end(outcome);
        }
    }
}
