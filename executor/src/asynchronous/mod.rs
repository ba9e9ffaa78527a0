//! The async API, for tokio. Only work that can make progress goes to a blocking thread: waits in
//! a queue, and for a guest's output, hold none.

mod io;
mod sandbox;
mod stream;

use std::sync::Arc;

pub use self::io::AsyncPort;
pub use self::stream::{RunEvent, RunStream};
use crate::batch::AdmittedBatch;
use crate::executor::ahead;
use crate::prepared::PreparedJob;
use crate::scheduler::Scheduler;
use crate::scheduler::on_tokio::Runtime;
use crate::shared::Shared;
use crate::{
    Attach, Batch, BatchAttach, BatchRun, Cancel, Error, Executor, ImageBuild, ImageInfo, Job,
    Progress, Run, Sandbox, SandboxSpec, image_build,
};

/// These methods need a tokio runtime with its I/O and time drivers enabled.
impl Executor {
    /// Like [`Self::run`]. A queued job holds no thread, and dropping the future cancels the job.
    ///
    /// ```
    /// use oncevm_executor::{Error, Executor, Job};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Error> {
    /// let executor = Executor::builder().start()?;
    /// let run = executor.run_async(Job::new("python", "print(6 * 7)")).await?;
    /// assert_eq!(run.stdout, "42\n");
    /// # Ok(())
    /// # }
    /// ```
    pub async fn run_async(&self, job: Job) -> Result<Run, Error> {
        self.run_attached_async(job, Attach::new()).await
    }

    /// Like [`Self::run_attached`]. The hook and the listeners run on a thread that may block.
    pub async fn run_attached_async(
        &self,
        job: Job,
        mut attach: Attach<'static>,
    ) -> Result<Run, Error> {
        let (scheduler, cancel) = (scheduler(&self.0), CancelOnDrop::attach_to(&mut attach)?);
        let options = (!attach.discards_output, Some(&cancel.0));
        let mut job = match PreparedJob::prepare(&scheduler, &self.0, job, options).await? {
            Ok(job) => job,
            Err(cancelled) => return Ok(cancelled),
        };
        match job.wait(&scheduler, Some(&cancel.0)).await? {
            Some(permit) => scheduler.blocking(move || job.execute(permit, attach)).await,
            None => Ok(job.cancelled()),
        }
    }

    /// Runs a job, and yields its output and displays as they come, and then the [`Run`].
    ///
    /// ```
    /// use oncevm_executor::{Attach, Error, Executor, Job, RunEvent};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Error> {
    /// let executor = Executor::builder().start()?;
    /// let mut events = executor.stream(Job::new("python", "print('hello')"), Attach::new());
    /// while let Some(event) = events.next().await {
    ///     match event? {
    ///         RunEvent::Output { text, .. } => print!("{text}"),
    ///         RunEvent::Finished(run) => println!("{}", run.status),
    ///         _ => {}
    ///     }
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn stream(&self, job: Job, attach: Attach<'static>) -> RunStream {
        let executor = self.clone();
        RunStream::new(attach, async move |attach| executor.run_attached_async(job, attach).await)
    }

    /// Like [`Self::run_batch`]. Dropping the future cancels the batch.
    pub async fn run_batch_async(&self, batch: Batch) -> Result<BatchRun, Error> {
        self.run_batch_attached_async(batch, BatchAttach::new()).await
    }

    /// Like [`Self::run_batch_attached`]. The hook and the listener run on threads that may block.
    pub async fn run_batch_attached_async(
        &self,
        batch: Batch,
        mut attach: BatchAttach<'static>,
    ) -> Result<BatchRun, Error> {
        let (scheduler, cancel) = (scheduler(&self.0), CancelOnDrop::attach_to(&mut attach.run)?);
        let batch = AdmittedBatch::wait(&scheduler, &self.0, batch, Some(&cancel.0)).await?;
        scheduler.blocking(move || batch.execute(attach)).await
    }

    /// Like [`Self::prepare_for`]. Dropping the future ends the wait, and the build goes on.
    pub async fn prepare_for_async(
        &self,
        job: Job,
        progress: impl Progress + 'static,
    ) -> Result<ImageInfo, Error> {
        ahead::prepare(&scheduler(&self.0), self.0.clone(), job, progress, None).await
    }

    /// Like [`Self::build_image`]. Dropping the future cancels the build.
    pub async fn build_image_async(&self, mut build: ImageBuild) -> Result<ImageInfo, Error> {
        let own = build.settings.cancel.as_ref().map_or_else(Cancel::new, Cancel::child)?;
        let (_cancel, shared) =
            (CancelOnDrop(build.settings.cancel.insert(own).clone()), self.0.clone());
        scheduler(&self.0).blocking(move || image_build::execute(&shared, build)).await
    }

    /// Like [`Self::sandbox`]. A sandbox's async methods need it in an `Arc`.
    pub async fn sandbox_async(&self, spec: SandboxSpec) -> Result<Arc<Sandbox>, Error> {
        Sandbox::create(&scheduler(&self.0), self.0.clone(), spec).await.map(Arc::new)
    }
}

fn scheduler(shared: &Shared) -> Scheduler {
    Scheduler::Tokio(Runtime::current(shared.task_context.clone()))
}

/// Cancels one run when its future is dropped.
struct CancelOnDrop(Cancel);

impl CancelOnDrop {
    /// The caller's own `Cancel` still works. It may be attached to other runs, so it is not fired.
    fn attach_to(attach: &mut Attach) -> Result<Self, Error> {
        let cancel = attach.cancel.as_ref().map_or_else(Cancel::new, Cancel::child)?;
        attach.cancel = Some(cancel.clone());
        Ok(Self(cancel))
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}
