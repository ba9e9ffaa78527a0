//! Executes one run or batch for one caller, with its audit records, trace and metrics.

use std::io;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use oncevm_executor::{
    Admitted, Attach, Batch, BatchAttach, BatchRun, Cancel, CaseRun, Chunk, DisplayData, Error,
    Job, Run, Sandbox, Usage, Verdict,
};
use opentelemetry::Context;
use opentelemetry::context::FutureExt;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use crate::budget::BuffersFull;
use crate::caller::Caller;
use crate::http::Problem;
use crate::log::log;
use crate::service::Service;
use crate::telemetry::RunTrace;

/// What a streaming client is sent before the response.
pub(crate) enum Progress<'a> {
    Start {
        id: &'a str,
    },
    Output(Chunk<'a>),
    /// The formats of one display.
    Display(&'a [DisplayData]),
    Case(&'a CaseRun),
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

/// Starts a run's task. Its token is cancelled when the returned future is dropped, as hyper
/// does with a handler or a response's body when the client disconnects.
pub(crate) fn spawn<T, F, W>(
    service: &Service,
    work: W,
) -> impl Future<Output = Result<T, Problem>> + use<T, F, W>
where
    T: Send + 'static,
    F: Future<Output = Result<T, Problem>> + Send + 'static,
    W: FnOnce(CancellationToken) -> F,
{
    let cancelled = service.shutdown.child_token();
    let cancel_on_drop = cancelled.clone().drop_guard();
    let task = service.runs.spawn(work(cancelled));
    async move {
        let _cancel_on_drop = cancel_on_drop;
        task.await?
    }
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

    /// Run this in a task from [`spawn`], and stop it with `cancelled`. Dropping the future
    /// would also stop the job, but would lose the status and usage that its records need.
    pub(crate) async fn execute(
        self: &Arc<Self>,
        sandbox: Option<&Arc<Sandbox>>,
        job: Job,
        cancelled: CancellationToken,
    ) -> Result<Run, Error> {
        self.execute_attached(sandbox, job, self.attach(), cancelled).await
    }

    /// Like [`Self::execute`]. Only the listener gets the output, so that has no limit.
    pub(crate) async fn execute_without_output(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        job: Job,
        cancelled: CancellationToken,
    ) -> Result<Run, Error> {
        self.execute_attached(Some(sandbox), job, self.attach().discard_output(), cancelled).await
    }

    async fn execute_attached(
        &self,
        sandbox: Option<&Arc<Sandbox>>,
        job: Job,
        attach: Attach<'static>,
        cancelled: CancellationToken,
    ) -> Result<Run, Error> {
        let (began, cancel) = (Instant::now(), Cancel::new()?);
        let (job, attach) = (job.tenant(self.caller.tenant_name()), attach.cancel(&cancel));
        let run = async {
            match sandbox {
                Some(sandbox) => sandbox.run_attached_async(job, attach).await,
                None => self.service.executor.run_attached_async(job, attach).await,
            }
        };
        let outcome = self.follow(run, &cancel, &cancelled).await.and_then(|run| {
            // One that still waited for a boot or for packages may be sent again.
            let has_queued = sandbox.is_some() || self.has_started() || run.usage.queue_ms > 0.0;
            if has_queued || !cancel.is_cancelled() { Ok(run) } else { Err(Error::Cancelled) }
        });
        if let Ok(run) = &outcome {
            self.count(run, began.elapsed(), sandbox.is_some());
        }
        self.on_end(outcome.as_ref(), None);
        outcome
    }

    /// Like [`Self::execute`]. With a listener, that gets the cases and the batch does not keep them.
    pub(crate) async fn execute_batch(
        self: &Arc<Self>,
        batch: Batch,
        cancelled: CancellationToken,
    ) -> Result<BatchRun, Error> {
        let (cancel, [this, that]) = (Cancel::new()?, [self.clone(), self.clone()]);
        let attach = BatchAttach::new().results_as_text().cancel(&cancel);
        let attach = attach.on_start(move |job| this.on_start(job)).on_case(move |case| {
            let Usage { queue_ms, restore_ms, run_ms, .. } = case.run.usage;
            if !matches!(case.verdict, Verdict::Skipped | Verdict::CompileError) {
                let total = Duration::from_secs_f64((queue_ms + restore_ms + run_ms) / 1000.0);
                that.count(&case.run, total, false);
            }
            that.report(Progress::Case(case));
        });
        let attach = if self.listener.is_some() { attach.discard_cases() } else { attach };
        let batch = batch.tenant(self.caller.tenant_name());
        let run = self.service.executor.run_batch_attached_async(batch, attach);
        let outcome = self.follow(run, &cancel, &cancelled).await;
        let passed = outcome.as_ref().ok().map(|batch| batch.passed);
        if let Ok(batch) = &outcome {
            let compile_ms = batch.usage.compile_ms;
            self.service.usage.add(self.caller.tenant_name(), |usage| usage.run_ms += compile_ms);
        }
        self.on_end(outcome.as_ref().map(BatchRun::summary).as_ref().map_err(|it| *it), passed);
        outcome
    }

    /// Awaits `work` in the trace's context, and fires its `cancel` when `cancelled` does.
    async fn follow<T>(
        &self,
        work: impl Future<Output = T>,
        cancel: &Cancel,
        cancelled: &CancellationToken,
    ) -> T {
        let context = self.trace.as_ref().map(|trace| trace.context.clone());
        let mut work = pin!(work.with_context(context.unwrap_or_default()));
        match cancelled.run_until_cancelled(&mut work).await {
            Some(outcome) => outcome,
            None => {
                cancel.cancel();
                work.await
            }
        }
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
            attach = attach.on_display(move |formats| this.report(Progress::Display(formats)));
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

    /// Adds a run or a case to the metrics and to its tenant's usage, if it had a VM.
    fn count(&self, run: &Run, total: Duration, is_in_sandbox: bool) {
        let Some((_, image)) = self.started.get() else { return };
        self.service.metrics.count_run(image, run, total);
        self.service.usage.add(self.caller.tenant_name(), |usage| {
            usage.runs += 1;
            usage.run_ms += run.usage.compile_ms + run.usage.run_ms;
            // A sandbox's time is counted as a whole.
            usage.cpu_ms += if is_in_sandbox { 0.0 } else { run.usage.cpu_ms };
        });
    }

    fn on_end(&self, outcome: Result<&Run, &Error>, passed: Option<usize>) {
        // The code has run, so its caller gets the response even if this fails.
        if let (Some((id, _)), Some(audit)) = (self.started.get(), &self.service.audit)
            && let Err(error) = block_in_place(|| audit.run_end(&self.caller, id, outcome, passed))
        {
            log(format_args!("cannot record the end of run {id}: {error}"));
        }
        if let Some(trace) = &self.trace {
            trace.end(outcome);
        }
    }
}
