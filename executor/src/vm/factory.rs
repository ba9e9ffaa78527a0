//! Restores the VMs of one snapshot, in workers or in this process.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use oncevm_image::Store;
use oncevm_vmm::{Host, Template};
use oncevm_worker::{Guest, Launcher, Setup};
use rustix::fs::{FsWord, StatFs, statfs};
use rustix::io::Errno;

use super::instance::{Instance, Machine};
use crate::error::Context;
use crate::vm::confinement::{Isolation, Workers};
use crate::{Error, lock};

const TMPFS_MAGIC: FsWord = 0x0102_1994;

pub(crate) struct VmFactory {
    pub(crate) guest: Guest,
    template: Arc<Template>,
    store: Store,
    is_on_tmpfs: bool,
    /// [`Setup::keeps_spare`]
    keeps_spare: bool,
    isolation: Isolation,
    /// With the snapshot that it opened, which may have replaced `template` in the store.
    launcher: Mutex<Option<(Arc<Launcher>, Arc<Template>)>>,
}

impl VmFactory {
    pub(crate) fn new(
        guest: Guest,
        template: Template,
        store: &Store,
        isolation: &Isolation,
    ) -> Self {
        Self {
            guest,
            template: Arc::new(template),
            store: store.clone(),
            is_on_tmpfs: statfs(store.path()).is_ok_and(|it| it.f_type == TMPFS_MAGIC),
            keeps_spare: true,
            isolation: isolation.clone(),
            launcher: Mutex::default(),
        }
    }

    /// Opens the snapshot and starts its launcher, so that the first restore need not. It is for a
    /// few restores, so it keeps no spare worker.
    pub(crate) fn open(
        guest: Guest,
        host: &Host,
        store: &Store,
        isolation: &Isolation,
    ) -> Result<Self, Error> {
        let template = open_template(host, &guest)?;
        Self { keeps_spare: false, ..Self::new(guest, template, store, isolation) }.start()
    }

    /// Starts its launcher now, after which the snapshot's files are no longer needed by name.
    pub(crate) fn start(self) -> Result<Self, Error> {
        if let Isolation::Workers(workers) = &self.isolation {
            self.launcher(workers)?;
        }
        Ok(self)
    }

    /// The VM is running when this returns.
    pub(crate) fn restore(&self) -> Result<Instance, Error> {
        self.restore_with(&[])
    }

    /// Writes `frames` to the channel before the guest runs. They must fit in the socket's buffer.
    pub(crate) fn restore_with(&self, frames: &[u8]) -> Result<Instance, Error> {
        self.check_room()?;
        let scratch =
            self.guest.scratch_mib.map(|mib| self.store.unlinked_file(mib)).transpose()?;
        Instance::new(self.guest.vcpus, frames, |channel| self.machine(channel, scratch))
    }

    /// On a tmpfs, touching a hole in the snapshot allocates a page. If the tmpfs is full, KVM
    /// retries forever, and the job would wrongly be reported as timed out.
    fn check_room(&self) -> Result<(), Error> {
        let is_full = |it: StatFs| it.f_blocks > 0 && it.f_bavail == 0;
        if self.is_on_tmpfs && statfs(self.store.path()).is_ok_and(is_full) {
            let action = format!("run a guest from the tmpfs at {:?}", self.store.path());
            return Err(oncevm_image::Error::Io { action, cause: Errno::NOSPC.into() }.into());
        }
        Ok(())
    }

    fn machine(
        &self,
        channel: UnixStream,
        scratch: Option<File>,
    ) -> Result<(Machine, Option<Arc<Template>>), Error> {
        if let Isolation::Workers(workers) = &self.isolation {
            let (launcher, template) = self.launcher(workers)?;
            return Ok((Machine::Worker(launcher.fork(channel, scratch)?), Some(template)));
        }
        let mut vm = self.template.restore_with_scratch(channel, scratch)?;
        vm.resume()?;
        Ok((Machine::InProcess(Mutex::new(vm)), Some(self.template.clone())))
    }

    fn launcher(&self, workers: &Workers) -> Result<(Arc<Launcher>, Arc<Template>), Error> {
        let mut current = lock(&self.launcher);
        let start = || {
            let (guest, hints) = (Some(self.guest.clone()), self.template.hints().clone());
            let setup = Setup { guest, hints, keeps_spare: self.keeps_spare, ..Setup::default() };
            let launcher = workers.launch(setup, None)?;
            let template =
                self.template.replacement()?.map_or_else(|| self.template.clone(), Arc::new);
            Ok::<_, Error>((launcher, template))
        };
        let alive = current.take().filter(|(launcher, _)| launcher.is_alive());
        let started = alive.map_or_else(start, Ok)?;
        Ok(current.insert(started).clone())
    }
}

pub(crate) fn open_template(host: &Host, guest: &Guest) -> Result<Template, Error> {
    Ok(Template::open(host, &guest.snapshot, open_disks(guest)?)?)
}

pub(crate) fn open_disks(guest: &Guest) -> Result<Vec<File>, Error> {
    guest.disks.iter().map(|path| File::open(path).context("open a disk of the image")).collect()
}
