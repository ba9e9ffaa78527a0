//! Pausing a sandbox, and saving it under a name.

use std::fs::{self, File};
use std::path::Path;
use std::time::SystemTime;

use oncevm_image::{SavedGuard, SavedKind, link_or_copy};

use super::activity::{Active, IDLE};
use super::checkpoint::HostState;
use super::lifetime::{SAVE_LIMIT, TOO_OLD};
use super::{Baseline, Sandbox};
use crate::admission::queue::Slot;
use crate::error::Context;
use crate::guest::DESTROYED;
use crate::images::golden::release;
use crate::job::milliseconds;
use crate::saved::{self, Admit, Key, MANIFEST, Manifest, OnTimeout};
use crate::scheduler::{Scheduler, block_on};
use crate::{Error, SavedSandbox, lock};

/// The [ending](Sandbox::ending) of a sandbox that was paused.
pub const PAUSED: &str = "it was paused";
/// The room in its saved files for names, attributes and the baseline of its diff.
const METADATA_BYTES: u64 = 256 << 20;
const WRITE: &str = "write a saved sandbox";

/// Where a sandbox is saved.
#[derive(Clone)]
pub(crate) enum Target {
    Pause { checks_quota: bool, files_only: bool },
    Snapshot { name: String, replaces: bool },
}

/// What a save must have before the sandbox is frozen.
pub(crate) struct StorePermit {
    target: Target,
    _runner_lock: Vec<Slot>,
    _active: Active,
}

impl Target {
    fn place<'a>(&'a self, sandbox: &'a Sandbox) -> (Key<'a>, Admit) {
        let (kind, name, may_replace, checks_quota) = match self {
            Self::Pause { checks_quota, .. } => {
                (SavedKind::Sandbox, sandbox.id(), true, *checks_quota)
            }
            Self::Snapshot { name, replaces } => (SavedKind::Snapshot, &**name, *replaces, true),
        };
        (Key { tenant: sandbox.tenant(), kind, name }, Admit { may_replace, checks_quota })
    }
}

impl Sandbox {
    /// Saves the sandbox in the store and ends its VM. [`crate::SandboxSpec::resume`] brings it
    /// back under the same id, in this process or a later one. It first waits for a cell to end.
    ///
    /// When it returns, all is on the disk. If it fails, the sandbox goes on running.
    ///
    /// ```no_run
    /// use oncevm_executor::{Executor, Job, SandboxSpec};
    ///
    /// let executor = Executor::builder().start()?;
    /// let id = executor.sandbox(SandboxSpec::new("bash").file("count", "1"))?.pause()?.name;
    /// let sandbox = executor.sandbox(SandboxSpec::resume(id))?;
    /// assert_eq!(sandbox.run(Job::exec(["cat", "count"]))?.stdout, "1");
    /// sandbox.destroy();
    /// # Ok::<(), oncevm_executor::Error>(())
    /// ```
    pub fn pause(&self) -> Result<SavedSandbox, Error> {
        self.store_now(Target::Pause { checks_quota: true, files_only: false })
    }

    /// Like [`Self::pause`], but it will boot from its files, without its processes.
    pub fn pause_files(&self) -> Result<SavedSandbox, Error> {
        self.store_now(Target::Pause { checks_quota: true, files_only: true })
    }

    /// Like [`Self::pause`], whatever the tenant's quota and rate, for a service that is stopping.
    #[doc(hidden)]
    pub fn pause_for_shutdown(&self) -> Result<SavedSandbox, Error> {
        let _limit = self.session.deadline(SAVE_LIMIT, "it took too long to pause");
        self.store_now(Target::Pause { checks_quota: false, files_only: false })
    }

    /// Saves the sandbox under a name that its tenant does not have yet, and lets it run on.
    /// [`crate::SandboxSpec::snapshot`] starts any number of sandboxes from that.
    pub fn save_snapshot(&self, name: &str) -> Result<SavedSandbox, Error> {
        self.store_now(Target::Snapshot { name: name.into(), replaces: false })
    }

    /// Like [`Self::save_snapshot`], in place of any snapshot of that name.
    pub fn replace_snapshot(&self, name: &str) -> Result<SavedSandbox, Error> {
        self.store_now(Target::Snapshot { name: name.into(), replaces: true })
    }

    /// Destroys the VM now, even if other threads are still using it. If the sandbox was resumed,
    /// this also removes what its last pause saved, which dropping it does not.
    pub fn destroy(&self) {
        self.stop();
        self.release_stored(true);
    }

    /// Like dropping it, while other threads still have it.
    #[doc(hidden)]
    pub fn stop(&self) {
        self.session.end(DESTROYED);
    }

    /// Whether it has ended by a [pause](Self::pause).
    pub fn is_paused(&self) -> bool {
        self.ending() == Some(PAUSED)
    }

    fn store_now(&self, target: Target) -> Result<SavedSandbox, Error> {
        self.store(block_on(self.wait_to_store(target, &Scheduler::Thread))?)
    }

    pub(crate) async fn wait_to_store(
        &self,
        target: Target,
        scheduler: &Scheduler,
    ) -> Result<StorePermit, Error> {
        let _active = self.activity.begin()?;
        if target.place(self).1.checks_quota {
            self.shared().admission.spend(self.tenant())?;
        }
        let _runner_lock = self.lock_runners(scheduler).await?;
        Ok(StorePermit { target, _runner_lock, _active })
    }

    pub(crate) fn store(&self, permit: StorePermit) -> Result<SavedSandbox, Error> {
        self.session.check()?;
        let (catalog, (key, admit)) = (&self.shared().saved, permit.target.place(self));
        catalog.remove_expired_if_due();
        catalog.check(key, admit, None)?;
        let (_saving, temp) = (self.begin_saving(), self.shared().context.store.temp_dir()?);
        let (staged, base) = (&temp.create_dir("new")?, &self.settings.base);
        base.image.keep_in(staged)?;
        base.volume.iter().try_for_each(|volume| volume.keep_in(staged))?;
        let mut files = File::create(staged.join(saved::FILES)).context(WRITE)?;
        let machine = &base.image.recipe().machine;
        let in_memory_mib = machine.scratch_mib.map_or(machine.writable_mib, |_| 0);
        let files = Some((&mut files, (u64::from(in_memory_mib) << 20) + METADATA_BYTES));
        if key.kind == SavedKind::Snapshot {
            self.describe_in(staged, self.save_vm(staged, files, Ok)?, &permit.target)?;
            return catalog.publish(key, admit, (&temp, staged), &mut None);
        }
        // It stays frozen until it is stored, and runs on if that fails.
        self.save_vm(staged, files, |state| {
            let mut stored = lock(&self.stored);
            self.session.check()?;
            self.describe_in(staged, state, &permit.target)?;
            let paused = catalog.publish(key, admit, (&temp, staged), &mut stored)?;
            self.session.end(PAUSED);
            if !self.is_paused() {
                self.session.check()?;
            }
            *stored = None;
            Ok(paused)
        })
    }

    /// Writes what the host knows of the sandbox beside its VM's snapshot.
    fn describe_in(
        &self,
        directory: &Path,
        state: HostState,
        target: &Target,
    ) -> Result<(), Error> {
        let processes = serde_json::to_vec(&state.processes).expect("they are plain data");
        fs::write(directory.join(saved::PROCESSES), processes).context(WRITE)?;
        let contexts = serde_json::to_vec(&state.contexts).expect("they are plain data");
        fs::write(directory.join(saved::CONTEXTS), contexts).context(WRITE)?;
        let is_pause = matches!(target, Target::Pause { .. });
        let started_at = self.started_at().duration_since(SystemTime::UNIX_EPOCH).ok();
        let mut baseline_lost = None;
        match state.baseline {
            Baseline::Empty => {}
            Baseline::Kept(kept) => link_or_copy(&kept.path, &directory.join(saved::BASELINE))?,
            Baseline::Lost(reason) => baseline_lost = Some(reason),
        }
        let (settings, (lifetime, idle)) = (&self.settings, self.times());
        let manifest = Manifest {
            format: saved::FORMAT,
            tenant: settings.tenant.clone(),
            sandbox: self.id().into(),
            saved_at_ms: milliseconds(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
            retention_ms: milliseconds(self.shared().saved.retention),
            size_bytes: saved::own_size(directory),
            release: release().into(),
            image: self.image().into(),
            image_name: self.image_name().into(),
            machine: self.machine(),
            user: settings.user.clone(),
            cwd: settings.cwd.clone(),
            env: settings.given_env.clone(),
            labels: settings.labels.clone(),
            packages: settings.packages.clone(),
            grants: self.grants().into(),
            lifetime_ms: milliseconds(lifetime),
            idle_ms: milliseconds(idle),
            last_process: state.last_number,
            baseline_lost,
            started_at_ms: started_at.map(|it| it.as_millis() as u64),
            files_only: matches!(target, Target::Pause { files_only: true, .. }),
            lifecycle: if is_pause { settings.lifecycle } else { Default::default() },
            secret: is_pause.then(|| self.secret().clone()),
        };
        fs::write(directory.join(MANIFEST), manifest.encode()).context(WRITE)
    }

    /// A crash must not give a sandbox back the grants that it had at its last pause.
    pub(super) fn store_grants(&self, stored: Option<&SavedGuard>) -> Result<(), Error> {
        let Some(guard) = stored else { return Ok(()) };
        let Some(version) = guard.slot().current()? else { return Ok(()) };
        let Some(manifest) = Manifest::read(&version)? else { return Ok(()) };
        let manifest = Manifest { grants: self.grants().into(), ..manifest };
        Ok(guard.replace_file(MANIFEST, &manifest.encode())?)
    }

    /// What its last pause saved goes only if the sandbox was meant to end.
    fn release_stored(&self, is_destroyed: bool) {
        let is_timeout = matches!(self.ending(), Some(TOO_OLD | IDLE));
        let is_over =
            is_destroyed || is_timeout && self.lifecycle().on_timeout == OnTimeout::Destroy;
        if let Some(guard) = lock(&self.stored).take().filter(|_| is_over) {
            // After a failure, it stays until it expires.
            let _ = guard.remove();
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.stop();
        self.release_stored(false);
    }
}
