use std::fs::File;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};

use kvm_ioctls::VmFd;
use oncevm_snapshot::{Snapshot, end_of_ram};

use crate::bus::Devices;
use crate::control::lock;
use crate::disk::HostDisk;
use crate::error::{Context, Error};
use crate::saved::SavedVm;
use crate::{Host, Vm, timing, x86};

/// A snapshot that is open, checked and decoded, so that each restore does only its own work.
pub struct Template {
    host: Host,
    snapshot: Snapshot,
    saved: SavedVm,
    disks: Vec<HostDisk>,
    scratch_base: Option<Arc<File>>,
    console: bool,
    empty_vm: Mutex<Option<VmFd>>,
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
        let (host, empty_vm) = (host.clone(), Mutex::default());
        Ok(Self { host, snapshot, saved, disks, scratch_base, console: false, empty_vm })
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

    /// Reads all of the snapshot's memory and compares it with its checksum.
    pub fn verify(&self) -> Result<(), Error> {
        Ok(self.snapshot.verify()?)
    }

    /// Creates the empty VM of this process's next restore now.
    #[doc(hidden)]
    pub fn create_vm_ahead(&self) -> Result<(), Error> {
        *lock(&self.empty_vm) = Some(self.host.create_vm()?);
        Ok(())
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
        let memory = self.snapshot.map()?;
        timing::lap("map the snapshot");
        let made_ahead = lock(&self.empty_vm).take();
        let vm = made_ahead.map_or_else(|| self.host.create_vm(), Ok)?;
        let (machine, vcpus) = self.host.create_machine(vm, memory, saved.vcpus.len())?;
        for (id, (vcpu, state)) in (0..).zip(vcpus.iter().zip(&saved.vcpus)) {
            x86::cpuid::install(vcpu, &self.host.info.cpuid, id)?;
            x86::tsc::set_frequency(vcpu, saved.tsc_khz).context("set the TSC frequency")?;
            state.load(vcpu, &machine)?;
        }
        *lock(&machine.ioapic) = saved.ioapic.clone();
        let devices = Devices::restore(&saved.devices, channel, disks, &machine.memory)?;
        let devices = if self.console { devices.with_console() } else { devices };
        let restored = Some((saved.clock, self.snapshot.origin()));
        Vm::start(&self.host, machine, vcpus, devices, saved.tsc_khz, restored)
    }
}

impl std::fmt::Debug for Template {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Template").field("disks", &self.disks).finish_non_exhaustive()
    }
}
