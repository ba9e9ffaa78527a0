//! One run for one caller, with its audit records, trace and metrics. It blocks its thread.

use std::io;
use std::sync::OnceLock;
use std::time::Instant;

use oncevm_executor::{Admitted, Attach, Cancel, Chunk, DisplayData, Error, Job, Run, Sandbox};

use crate::budget::BuffersFull;
use crate::caller::Caller;
use crate::log::log;
use crate::service::Service;
use crate::telemetry::{RunTrace, TraceContext};

/// What a streaming client is sent before the response.
pub(crate) enum Progress<'a> {
    Start { id: &'a str },
    Output(Chunk<'a>),
    Display(&'a DisplayData),
}

pub(crate) struct RunRequest {
    pub(crate) caller: Caller,
    /// The route's path, which names the span.
    pub(crate) route: &'static str,
    pub(crate) parent: TraceContext,
    pub(crate) cancel: Cancel,
}

impl RunRequest {
    pub(crate) fn run(
        &self,
        service: &Service,
        sandbox: Option<&Sandbox>,
        job: Job,
        stream: Option<&(dyn Fn(Progress) + Sync)>,
    ) -> Result<Run, Error> {
        let began = Instant::now();
        let trace = service
            .otlp
            .as_ref()
            .map(|otlp| otlp.start_run(self.route, &self.parent, &self.caller));
        let _entered = trace.as_ref().map(RunTrace::enter);
        let started = OnceLock::new();
        let on_start = |job: &Admitted| -> io::Result<()> {
            if self.caller.budget.is_full() {
                return Err(io::Error::other(BuffersFull));
            }
            if let Some(audit) = &service.audit {
                audit.run_start(&self.caller, job, trace.as_ref().map(RunTrace::id))?;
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
                service.audit.as_ref().map(|it| it.run_end(&self.caller, id, outcome.as_ref().ok()))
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
