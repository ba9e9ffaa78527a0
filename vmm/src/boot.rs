use std::fs::File;
use std::num::NonZero;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use oncevm_snapshot::{end_of_ram, ram_ranges};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use crate::bus::{self, Devices};
use crate::disk::HostDisk;
use crate::error::{Context, Error};
use crate::scratch::ScratchState;
use crate::x86::{self, layout};
use crate::{Host, Vm};

/// The machine to boot: by default one vCPU, 256 MiB and no disk.
#[derive(Debug)]
pub struct BootConfig {
    kernel: PathBuf,
    opened_kernel: Option<File>,
    initramfs: Vec<u8>,
    arguments: String,
    memory_mib: u32,
    vcpus: u8,
    disks: Vec<Arc<File>>,
    scratch: Option<([Arc<File>; 2], NonZero<u32>)>,
}

impl BootConfig {
    /// Boots `kernel`, an uncompressed ELF `vmlinux`.
    pub fn new(kernel: impl Into<PathBuf>) -> Self {
        Self {
            kernel: kernel.into(),
            opened_kernel: None,
            initramfs: Vec::new(),
            arguments: String::new(),
            memory_mib: 256,
            vcpus: 1,
            disks: Vec::new(),
            scratch: None,
        }
    }

    /// Opens the kernel now, for a process that will be unable to open files when it boots the VM.
    #[doc(hidden)]
    pub fn open_kernel(mut self) -> Result<Self, Error> {
        self.opened_kernel = Some(self.kernel_file()?);
        Ok(self)
    }

    /// The initramfs, a cpio archive.
    pub fn initramfs(mut self, archive: Vec<u8>) -> Self {
        self.initramfs = archive;
        self
    }

    /// Kernel parameters, which follow those that the host and the devices need.
    pub fn arguments(mut self, arguments: impl Into<String>) -> Self {
        self.arguments = arguments.into();
        self
    }

    /// The memory size, from 2 to 65,536 MiB.
    pub fn memory_mib(mut self, mib: u32) -> Self {
        self.memory_mib = mib;
        self
    }

    /// The number of vCPUs, from 1 to 32.
    pub fn vcpus(mut self, count: u8) -> Self {
        self.vcpus = count;
        self
    }

    /// Adds a read-only disk, of at most 8. Linux calls the first `/dev/vda`.
    pub fn disk(mut self, file: File) -> Self {
        self.disks.push(Arc::new(file));
        self
    }

    /// Adds a writable disk after the others, which begins with the content of `base`. What the
    /// guest writes goes to `top`, a file of zeros of the same size that no other VM may use.
    pub fn scratch(mut self, base: File, top: File, mib_per_second: NonZero<u32>) -> Self {
        self.scratch = Some(([base, top].map(Arc::new), mib_per_second));
        self
    }

    fn kernel_file(&self) -> Result<File, Error> {
        (self.opened_kernel.as_ref().map_or_else(|| File::open(&self.kernel), File::try_clone))
            .map_err(|error| Error::Config(format!("kernel {}: {error}", self.kernel.display())))
    }

    fn open_disks(&self) -> Result<Vec<HostDisk>, Error> {
        let mut disks = HostDisk::read_only(&self.disks)?;
        if let Some(([base, top], rate)) = self.scratch.clone() {
            disks.push(HostDisk::scratch(ScratchState::of(&base, rate)?, base, top)?);
        }
        Ok(disks)
    }

    fn check(&self) -> Result<(), Error> {
        let limits = [
            ("MiB of memory", self.memory_mib as usize, 2..=layout::MAX_MEMORY_MIB),
            ("vCPUs", self.vcpus.into(), 1..=layout::MAX_VCPUS),
            ("disks", self.disks.len() + self.scratch.iter().len(), 0..=layout::MAX_DISKS),
        ];
        match limits.into_iter().find(|(_, value, range)| !range.contains(value)) {
            Some((what, value, range)) => Err(Error::Config(format!(
                "{value} {what} were asked for, and a VM has {} to {}",
                range.start(),
                range.end()
            ))),
            None => Ok(()),
        }
    }
}

impl Vm {
    /// Loads a kernel into a new VM, which is paused until [`Vm::resume`].
    ///
    /// The bytes of the guest's vsock connection flow through `channel`: keep the other end of a
    /// socket pair. That end reads end-of-file once the guest has stopped.
    pub fn boot(host: &Host, config: &BootConfig, channel: UnixStream) -> Result<Self, Error> {
        config.check()?;
        let disks = config.open_disks()?;
        let ranges = ram_ranges(end_of_ram(u64::from(config.memory_mib) << 20));
        let ranges = ranges.map(|it| (GuestAddress(it.start), (it.end - it.start) as usize));
        let memory = GuestMemoryMmap::from_ranges(&Vec::from_iter(ranges))
            .map_err(|error| Error::Config(format!("no memory for the guest: {error}")))?;
        // The devices reach all memory, but Linux would clear a bounce buffer of 64 MiB for them.
        let bounce = if memory.num_regions() > 1 { " swiotlb=noforce" } else { "" };
        let command_line = format!(
            "{}{bounce} earlyprintk=ttyS0,keep {} {}",
            host.kernel_arguments(),
            bus::kernel_arguments(disks.len()),
            config.arguments
        );
        let kernel = (&*config.kernel, config.kernel_file()?);
        let entry = x86::linux::load(&memory, kernel, &config.initramfs, &command_line)?;
        x86::mptable::write(&memory, config.vcpus)?;

        let (machine, vcpus) = host.create_machine(memory, config.vcpus.into())?;
        x86::long_mode::enter(&vcpus[0], &machine.memory, entry)?;
        let devices = Devices::new(channel, disks)?;
        let tsc_khz = vcpus[0].get_tsc_khz().context("read the TSC frequency")?;
        Self::start(host, machine, vcpus, devices.with_console(), tsc_khz, None, Default::default())
    }
}
