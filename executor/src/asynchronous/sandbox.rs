//! The async methods of sandboxes, checkpoints and processes.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use oncevm_protocol::Request;
use tokio::io::AsyncRead;
use tokio::runtime::Handle;

use super::io::{AsyncPort, ChunkReader, blocking_reader};
use super::stream::RunStream;
use super::{CancelOnDrop, scheduler};
use crate::sandbox::Target;
use crate::scheduler::Scheduler;
use crate::scheduler::on_tokio::Runtime;
use crate::{
    Attach, Attachment, Changes, Checkpoint, Edit, Error, FileInfo, Job, Lines, OutputOffset,
    PackageManager, Process, ProcessOutput, Run, Sandbox, SavedSandbox,
};

/// These methods need a tokio runtime with its I/O and time drivers enabled.
impl Sandbox {
    /// Like [`Self::run`]. A job that waits for its turn holds no thread. Dropping the future kills
    /// the program, or interrupts the cell, and the sandbox lives on.
    pub async fn run_async(self: &Arc<Self>, job: Job) -> Result<Run, Error> {
        self.run_attached_async(job, Attach::new()).await
    }

    /// Like [`Self::run_attached`]. The hook and the listeners run on a thread that may block.
    pub async fn run_attached_async(
        self: &Arc<Self>,
        job: Job,
        mut attach: Attach<'static>,
    ) -> Result<Run, Error> {
        let (cancel, keeps_output) =
            (CancelOnDrop::attach_to(&mut attach)?, !attach.discards_output);
        let mut job = self.blocking(move |sandbox| sandbox.prepare(job, keeps_output)).await?;
        if self.wait_for_turn(&mut job, &scheduler(self.shared()), Some(&cancel.0)).await? {
            self.blocking(move |sandbox| sandbox.execute(job, attach)).await
        } else {
            Ok(job.cancelled())
        }
    }

    /// Like [`crate::Executor::stream`], in this sandbox.
    pub fn stream(self: &Arc<Self>, job: Job, attach: Attach<'static>) -> RunStream {
        let sandbox = self.clone();
        RunStream::new(attach, async move |attach| sandbox.run_attached_async(job, attach).await)
    }

    /// Like [`Self::write_file`]. If the future is dropped before `content` has ended, an old file
    /// is unchanged. It holds a thread until then.
    pub async fn write_file_async(
        self: &Arc<Self>,
        path: impl AsRef<Path>,
        content: impl AsyncRead + Unpin,
    ) -> Result<(), Error> {
        self.write_file_as_async(None, path, content, None).await
    }

    /// Like [`Self::write_file_async`], with the arguments of [`Self::write_file_as`].
    pub async fn write_file_as_async(
        self: &Arc<Self>,
        user: Option<&str>,
        path: impl AsRef<Path>,
        content: impl AsyncRead + Unpin,
        mode: Option<u32>,
    ) -> Result<(), Error> {
        let (path, (reader, feed)) = (path.as_ref().to_owned(), blocking_reader(content));
        let user = user.map(String::from);
        let write = move |it: &Self| it.write_file_as(user.as_deref(), path, reader, mode);
        tokio::select! {
            outcome = self.blocking(write) => outcome,
            never = feed => match never {},
        }
    }

    /// Like [`Self::read_file`]. The guest decides how long the file is.
    pub async fn read_file_async<P: AsRef<Path>>(
        self: &Arc<Self>,
        path: P,
    ) -> Result<impl AsyncRead + Send + Unpin + use<P>, Error> {
        self.read_file_as_async(None, path).await
    }

    /// Like [`Self::read_file_as`].
    pub async fn read_file_as_async<P: AsRef<Path>>(
        self: &Arc<Self>,
        user: Option<&str>,
        path: P,
    ) -> Result<impl AsyncRead + Send + Unpin + use<P>, Error> {
        let (path, scheduler) = (path.as_ref().to_owned(), scheduler(self.shared()));
        let user = user.map(String::from);
        self.blocking(move |sandbox| {
            Ok(ChunkReader::blocking(scheduler, sandbox.read_file_as(user.as_deref(), path)?))
        })
        .await
    }

    /// Like [`Self::read_lines`].
    pub async fn read_lines_async(
        self: &Arc<Self>,
        path: impl AsRef<Path>,
        first: usize,
        count: usize,
    ) -> Result<Lines, Error> {
        let path = path.as_ref().to_owned();
        self.blocking(move |sandbox| sandbox.read_lines(path, first, count)).await
    }

    /// Like [`Self::edit_file`]. If the future is dropped, the edit may still be made.
    pub async fn edit_file_async(
        self: &Arc<Self>,
        path: impl AsRef<Path>,
        edit: Edit,
    ) -> Result<usize, Error> {
        let path = path.as_ref().to_owned();
        self.blocking(move |sandbox| sandbox.edit_file(path, &edit)).await
    }

    /// Like [`Self::narrow_grants`].
    pub async fn narrow_grants_async(
        self: &Arc<Self>,
        names: impl IntoIterator<Item: Into<String>>,
    ) -> Result<(), Error> {
        let names: Vec<String> = names.into_iter().map(Into::into).collect();
        self.blocking(move |sandbox| sandbox.narrow_grants(names)).await
    }

    /// Like [`Self::list`].
    pub async fn list_async(
        self: &Arc<Self>,
        directory: impl AsRef<Path>,
    ) -> Result<Vec<FileInfo>, Error> {
        self.list_as_async(None, directory).await
    }

    /// Like [`Self::list_as`].
    pub async fn list_as_async(
        self: &Arc<Self>,
        user: Option<&str>,
        directory: impl AsRef<Path>,
    ) -> Result<Vec<FileInfo>, Error> {
        let (user, directory) = (user.map(String::from), directory.as_ref().to_owned());
        self.blocking(move |sandbox| sandbox.list_as(user.as_deref(), directory)).await
    }

    /// Like [`Self::remove`].
    pub async fn remove_async(self: &Arc<Self>, path: impl AsRef<Path>) -> Result<(), Error> {
        self.remove_as_async(None, path).await
    }

    /// Like [`Self::remove_as`].
    pub async fn remove_as_async(
        self: &Arc<Self>,
        user: Option<&str>,
        path: impl AsRef<Path>,
    ) -> Result<(), Error> {
        let (user, path) = (user.map(String::from), path.as_ref().to_owned());
        self.blocking(move |sandbox| sandbox.remove_as(user.as_deref(), path)).await
    }

    /// Like [`Self::diff`].
    pub async fn diff_async(self: &Arc<Self>) -> Result<Changes, Error> {
        self.blocking(Self::diff).await
    }

    /// Like [`Self::patch_of`]. For all of `/workspace`, give `""`.
    pub async fn patch_async(
        self: &Arc<Self>,
        directory: impl AsRef<Path>,
    ) -> Result<Vec<u8>, Error> {
        let directory = directory.as_ref().to_owned();
        self.blocking(move |sandbox| sandbox.patch_of(directory)).await
    }

    /// Like [`Self::workspace_changes`].
    pub async fn workspace_changes_async(self: &Arc<Self>) -> Result<Changes, Error> {
        self.blocking(Self::workspace_changes).await
    }

    /// Like [`Self::reset_diff`].
    pub async fn reset_diff_async(self: &Arc<Self>) -> Result<(), Error> {
        self.blocking(Self::reset_diff).await
    }

    /// Like [`Self::install`]. If the future is dropped, the installation goes on.
    pub async fn install_async(
        self: &Arc<Self>,
        manager: Option<PackageManager>,
        packages: impl IntoIterator<Item: Into<String>>,
    ) -> Result<String, Error> {
        let packages = Vec::<String>::from_iter(packages.into_iter().map(Into::into));
        self.blocking(move |sandbox| sandbox.install(manager, packages)).await
    }

    /// Like [`Self::checkpoint`]. It holds no thread while it waits for a cell to end.
    pub async fn checkpoint_async(self: &Arc<Self>) -> Result<Checkpoint, Error> {
        let permit = self.wait_to_save(&scheduler(self.shared())).await?;
        self.blocking(move |sandbox| sandbox.save(permit)).await
    }

    /// Like [`Self::pause`]. It holds no thread while it waits for a cell to end. Once it has
    /// begun to save, dropping the future does not stop it.
    pub async fn pause_async(self: &Arc<Self>) -> Result<SavedSandbox, Error> {
        self.store_async(Target::Pause { checks_quota: true, files_only: false }).await
    }

    /// Like [`Self::pause_files`], and as [`Self::pause_async`] waits.
    pub async fn pause_files_async(self: &Arc<Self>) -> Result<SavedSandbox, Error> {
        self.store_async(Target::Pause { checks_quota: true, files_only: true }).await
    }

    /// For the project's own service. Once no cell runs, it pauses only if `confirm` gives a guard,
    /// which it keeps until then.
    #[doc(hidden)]
    pub async fn pause_if_async<G>(
        self: &Arc<Self>,
        files_only: bool,
        confirm: impl Future<Output = Option<G>>,
    ) -> Result<Option<SavedSandbox>, Error> {
        let target = Target::Pause { checks_quota: true, files_only };
        let permit = self.wait_to_store(target, &scheduler(self.shared())).await?;
        let Some(_guard) = confirm.await else { return Ok(None) };
        self.blocking(move |sandbox| sandbox.store(permit)).await.map(Some)
    }

    /// Like [`Self::save_snapshot`], and as [`Self::pause_async`] waits.
    pub async fn save_snapshot_async(self: &Arc<Self>, name: &str) -> Result<SavedSandbox, Error> {
        self.store_async(Target::Snapshot { name: name.into(), replaces: false }).await
    }

    /// Like [`Self::replace_snapshot`], and as [`Self::pause_async`] waits.
    pub async fn replace_snapshot_async(
        self: &Arc<Self>,
        name: &str,
    ) -> Result<SavedSandbox, Error> {
        self.store_async(Target::Snapshot { name: name.into(), replaces: true }).await
    }

    async fn store_async(self: &Arc<Self>, target: Target) -> Result<SavedSandbox, Error> {
        let permit = self.wait_to_store(target, &scheduler(self.shared())).await?;
        self.blocking(move |sandbox| sandbox.store(permit)).await
    }

    /// Like [`Self::fork`].
    pub async fn fork_async(self: &Arc<Self>) -> Result<Arc<Self>, Error> {
        self.check_room(1)?;
        self.checkpoint_async().await?.start_async().await
    }

    /// For the project's own service: starts `count` copies, or fewer once `is_wanted` says no. If one
    /// fails, all do. The rate limit can refuse only the whole call, or a count above the tenant's burst
    /// would never pass.
    #[doc(hidden)]
    pub async fn forks_async(
        self: &Arc<Self>,
        count: usize,
        is_wanted: impl Fn() -> bool,
    ) -> Result<Vec<Arc<Self>>, Error> {
        self.check_forks(count)?;
        let (checkpoint, mut copies) = (self.checkpoint_async().await?, Vec::new());
        while copies.len() < count && copies.last().is_none_or(Result::is_ok) && is_wanted() {
            self.shared().admission.spend_ahead(self.tenant());
            copies.push(checkpoint.start_copy(&scheduler(self.shared())).await.map(Arc::new));
        }
        // Dropping a copy or a checkpoint blocks.
        self.blocking(move |_| {
            drop(checkpoint);
            copies.into_iter().collect()
        })
        .await
    }

    /// Like [`Self::spawn`]. If the future is dropped, the process is removed.
    pub async fn spawn_async(self: &Arc<Self>, job: Job) -> Result<Process, Error> {
        self.spawn_with(move |sandbox| sandbox.spawn(job)).await
    }

    /// Like [`Self::spawn_on_terminal`]. If the future is dropped, the process is removed.
    pub async fn spawn_on_terminal_async(
        self: &Arc<Self>,
        job: Job,
        size: [u16; 2],
    ) -> Result<Process, Error> {
        self.spawn_with(move |sandbox| sandbox.spawn_on_terminal(job, size)).await
    }

    /// Like [`Self::remove_process`].
    pub async fn remove_process_async(self: &Arc<Self>, id: u32) -> Result<(), Error> {
        self.blocking(move |sandbox| sandbox.remove_process(id)).await
    }

    /// Like [`Self::connect`].
    pub async fn connect_async(self: &Arc<Self>, port: u16) -> Result<AsyncPort, Error> {
        let scheduler = scheduler(self.shared());
        self.blocking(move |sandbox| Ok(AsyncPort::new(scheduler, sandbox.connect(port)?))).await
    }

    async fn spawn_with(
        self: &Arc<Self>,
        spawn: impl FnOnce(&Self) -> Result<Process, Error> + Send + 'static,
    ) -> Result<Process, Error> {
        let (owner, runtime) = (self.clone(), Handle::current());
        let spawn = move |sandbox: &Self| {
            let process = spawn(sandbox)?;
            let id = Some(process.id());
            Ok((process, RemoveOnDrop { sandbox: owner, runtime, id }))
        };
        let (process, mut guard) = self.blocking(spawn).await?;
        guard.id = None;
        Ok(process)
    }

    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let sandbox = self.clone();
        scheduler(self.shared()).blocking(move || work(&sandbox)).await
    }
}

/// Removes a process that was spawned for a future which has been dropped.
struct RemoveOnDrop {
    sandbox: Arc<Sandbox>,
    runtime: Handle,
    id: Option<u32>,
}

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            let sandbox = self.sandbox.clone();
            self.runtime.spawn_blocking(move || sandbox.remove_process(id));
        }
    }
}

impl Checkpoint {
    /// Like [`Self::start`]. It holds no thread while it waits in the queue.
    pub async fn start_async(&self) -> Result<Arc<Sandbox>, Error> {
        self.start_on(&scheduler(self.shared())).await.map(Arc::new)
    }
}

/// These methods hold no thread while they wait for the process.
impl Process {
    /// Like [`Self::read`]. If the future is dropped, no output is lost.
    pub async fn read_async(&self, timeout: Duration) -> Result<ProcessOutput, Error> {
        self.read_on(&self.scheduler(), None, timeout).await
    }

    /// Like [`Self::read_at`].
    pub async fn read_at_async(
        &self,
        offset: OutputOffset,
        timeout: Duration,
    ) -> Result<ProcessOutput, Error> {
        self.read_on(&self.scheduler(), Some(offset), timeout).await
    }

    /// Like [`Self::write`]. If the future is dropped, a part of `bytes` may have been written.
    pub async fn write_async(&self, bytes: &[u8]) -> Result<(), Error> {
        self.write_on(&self.scheduler(), bytes).await
    }

    /// Like [`Self::close_stdin`].
    pub async fn close_stdin_async(&self) -> Result<(), Error> {
        self.control(&self.scheduler(), Request::EndInput(self.id())).await
    }

    /// Like [`Self::signal`].
    pub async fn signal_async(&self, signal: i32) -> Result<(), Error> {
        self.control(&self.scheduler(), self.signal_request(signal)?).await
    }

    /// Like [`Self::resize`].
    pub async fn resize_async(&self, size: [u16; 2]) -> Result<(), Error> {
        self.control(&self.scheduler(), Request::Resize(self.id(), size)).await
    }

    fn scheduler(&self) -> Scheduler {
        Scheduler::Tokio(Runtime::current(self.0.task_context.clone()))
    }
}

impl Attachment {
    /// Like [`Self::read`]. If the future is dropped, no output is lost.
    pub async fn read_async(&mut self, timeout: Duration) -> Result<ProcessOutput, Error> {
        self.read_on(&self.process.scheduler(), timeout).await
    }
}
