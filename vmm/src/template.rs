use std::fs::File;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};

use kvm_ioctls::VcpuFd;
use oncevm_snapshot::{Snapshot, end_of_ram};
use vm_memory::GuestMemoryMmap;

use crate::bus::Devices;
use crate::control::lock;
use crate::disk::HostDisk;
use crate::error::{Context, Error};
use crate::saved::SavedVm;
use crate::x86::machine::Machine;
use crate::{Host, PageHints, Vm, timing, x86};

/// A snapshot that is open, checked and decoded, so that each restore does only its own work.
pub struct Template {
    host: Host,
    snapshot: Snapshot,
    saved: SavedVm,
    disks: Vec<HostDisk>,
    scratch_base: Option<Arc<File>>,
    console: bool,
    hints: Arc<PageHints>,
    /// For the next VM of each process that is forked from this one. Nothing has written to it.
    premapped: Mutex<Option<GuestMemoryMmap>>,
    /// Made ahead of the next restore. Nothing has been loaded into it, and it has never run.
    empty_vm: Mutex<Option<(Machine, Vec<VcpuFd>)>>,
}

impl Template {
    /// Opens what [`Vm::save`] wrote into `dir`. `disks` must hold what they held then.
    pub fn open(
        host: &Host,
        dir: &Path,
        disks: impl IntoIterator<Item = File>,
    ) -> Result<Self, Error> {
        let disks = HostDisk::read_only(&disks.into_iter().map(Arc::new).collect::<Vec<_>>())?;
        Self::open_with(host, dir, disks)
    }

    fn open_with(host: &Host, dir: &Path, disks: Vec<HostDisk>) -> Result<Self, Error> {
        let snapshot = Snapshot::open(dir)?;
        let saved = SavedVm::decode(snapshot.machine(), host).map_err(|reason| {
            Error::Snapshot(format!("the snapshot in {} is unusable: {reason}", dir.display()))
        })?;
        saved.devices.check_disks(&disks)?;
        let scratch_base = saved.devices.scratch.as_ref().map(|it| snapshot.open_disk(it.size));
        let scratch_base = scratch_base.transpose()?.map(Arc::new);
        let (host, (console, hints, premapped, empty_vm)) = (host.clone(), Default::default());
        Ok(Self { host, snapshot, saved, disks, scratch_base, console, hints, premapped, empty_vm })
    }

    /// Makes a snapshot in `dir` of what [`Vm::send`] wrote, for a VM of these sizes that was
    /// booted or is a clone of `origin`. The sender need not be trusted: it cannot make the files
    /// any larger.
    #[doc(hidden)]
    pub fn receive(
        input: impl Read,
        dir: &Path,
        origin: Option<&Self>,
        memory_mib: u32,
        scratch_mib: Option<u32>,
    ) -> Result<(), Error> {
        let bytes = |mib| u64::from(mib) << 20;
        let (origin, end) = (origin.map(|it| &it.snapshot), end_of_ram(bytes(memory_mib)));
        Ok(oncevm_snapshot::receive(input, dir, origin, end, scratch_mib.map(bytes))?)
    }

    /// Opens the snapshot that has taken this one's place in its directory, if one has.
    #[doc(hidden)]
    pub fn replacement(&self) -> Result<Option<Self>, Error> {
        let open = |dir| Self::open_with(&self.host, dir, self.disks.clone());
        self.snapshot.replaced_in().map(open).transpose()
    }

    /// Gives each clone a UART, for debugging. See [`Vm::console`].
    pub fn with_console(self) -> Self {
        Self { console: true, ..self }
    }

    /// Says which pages its clones will probably use.
    #[doc(hidden)]
    pub fn with_hints(self, hints: PageHints) -> Self {
        Self { hints: hints.into(), ..self }
    }

    #[doc(hidden)]
    pub fn hints(&self) -> &PageHints {
        &self.hints
    }

    /// For a process that forks one for each restore: maps the hinted pages once for them all. The
    /// first call takes some milliseconds, and the memory of the huge pages.
    #[doc(hidden)]
    pub fn premap(&self) -> Result<(), Error> {
        let mut premapped = lock(&self.premapped);
        if premapped.is_some() || self.hints.mapped.is_empty() {
            return Ok(());
        }
        let mut memory = self.snapshot.map()?;
        if self.hints.premap(&memory, !self.host.info.splits_huge_pages).is_none() {
            memory = self.snapshot.map()?;
            self.hints.premap(&memory, false);
        }
        *premapped = Some(memory);
        Ok(())
    }

    /// Reads all of the snapshot's memory and compares it with its checksum.
    pub fn verify(&self) -> Result<(), Error> {
        Ok(self.snapshot.verify()?)
    }

    /// Creates the VM, memory and vCPUs of the next restore now, which is most of a restore's work.
    /// Only this process can use them, and only one restore does.
    pub fn create_vm_ahead(&self) -> Result<(), Error> {
        let empty_vm = self.create_vm()?;
        lock(&self.empty_vm).get_or_insert(empty_vm);
        Ok(())
    }

    fn create_vm(&self) -> Result<(Machine, Vec<VcpuFd>), Error> {
        let memory = lock(&self.premapped).take().map_or_else(|| self.snapshot.map(), Ok)?;
        self.hints.separate_traced(&memory);
        timing::lap("map the snapshot");
        self.host.create_machine(memory, self.saved.vcpus.len())
    }

    /// Makes a clone, which is paused until [`Vm::resume`]. Nothing that it writes is shared.
    ///
    /// A vsock connection that was open in the snapshot goes on through `channel`.
    pub fn restore(&self, channel: UnixStream) -> Result<Vm, Error> {
        self.restore_with_scratch(channel, None)
    }

    /// Like [`Self::restore`], but also for a snapshot with a scratch disk. Each clone then needs
    /// its own `top`, as in [`crate::BootConfig::scratch`].
    pub fn restore_with_scratch(
        &self,
        channel: UnixStream,
        top: Option<File>,
    ) -> Result<Vm, Error> {
        let (saved, mut disks) = (&self.saved, self.disks.clone());
        if let Some((state, base)) = saved.devices.scratch.clone().zip(self.scratch_base.clone()) {
            let missing =
                || Error::Snapshot("the snapshot needs a file for its scratch disk".into());
            disks.push(HostDisk::scratch(state, base, top.ok_or_else(missing)?.into())?);
        }
        self.snapshot.check()?;
        let made_ahead = lock(&self.empty_vm).take();
        let (machine, vcpus) = made_ahead.map_or_else(|| self.create_vm(), Ok)?;
        for (vcpu, state) in vcpus.iter().zip(&saved.vcpus) {
            x86::tsc::set_frequency(vcpu, saved.tsc_khz).context("set the TSC frequency")?;
            state.load(vcpu, &machine)?;
        }
        *lock(&machine.ioapic) = saved.ioapic.clone();
        let devices = Devices::restore(&saved.devices, channel, disks, &machine.memory)?;
        let devices = if self.console { devices.with_console() } else { devices };
        let restored = Some((saved.clock, self.snapshot.origin()));
        Vm::start(&self.host, machine, vcpus, devices, saved.tsc_khz, restored, self.hints.clone())
    }
}

impl std::fmt::Debug for Template {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Template").field("disks", &self.disks).finish_non_exhaustive()
    }
}
