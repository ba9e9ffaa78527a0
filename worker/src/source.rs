//! The snapshot or kernel that workers make their VMs from. It is opened before confinement.

use std::fs::File;
use std::io::{Read, Seek};
use std::num::NonZero;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use oncevm_vmm::{BootConfig, Host, PageHints, Template, Vm};

use crate::error::{Context, Error};
use crate::wire::{Boot, Guest};

pub(crate) enum Source {
    Snapshot(Box<Template>),
    Kernel { host: Host, config: Box<BootConfig>, scratch: Option<(File, NonZero<u32>)> },
}

impl Source {
    /// A boot's `files` are its initramfs, and then any base of its scratch disk.
    pub(crate) fn open(
        guest: &Guest,
        hints: PageHints,
        boot: Option<Boot>,
        files: Vec<OwnedFd>,
    ) -> Result<Self, Error> {
        let open_disk = |path: &PathBuf| File::open(path).context(format_args!("open {path:?}"));
        let disks = guest.disks.iter().map(open_disk).collect::<Result<Vec<_>, _>>()?;
        let host = Host::open()?;
        let Some(boot) = boot else {
            let template = Template::open(&host, &guest.snapshot, disks)?.with_hints(hints);
            return Ok(Self::Snapshot(template.into()));
        };

        let mut files = files.into_iter().map(File::from);
        let mut file = files.next().ok_or("it did not arrive").context("read the initramfs")?;
        let mut initramfs = Vec::new();
        file.rewind()
            .and_then(|()| file.read_to_end(&mut initramfs))
            .context("read the initramfs")?;
        let config = BootConfig::new(boot.kernel)
            .open_kernel()?
            .initramfs(initramfs)
            .arguments(boot.arguments)
            .memory_mib(guest.memory_mib)
            .vcpus(guest.vcpus);
        let config = disks.into_iter().fold(config, BootConfig::disk).into();
        let scratch = files.next().map(|base| (base, boot.scratch_mib_per_second));
        Ok(Self::Kernel { host, config, scratch })
    }

    /// Creates the VM and closes /dev/kvm, so no second VM can be made. `top` is the scratch
    /// overlay.
    pub(crate) fn into_vm(self, channel: UnixStream, top: Option<File>) -> Result<Vm, Error> {
        match self {
            Self::Snapshot(template) => Ok(template.restore_with_scratch(channel, top)?),
            Self::Kernel { host, config, scratch } => {
                let config = match (scratch, top) {
                    (Some((base, rate)), Some(top)) => config.scratch(base, top, rate),
                    (None, None) => *config,
                    _ => {
                        return Err(Error::new("a file of the scratch disk did not arrive".into()));
                    }
                };
                Ok(Vm::boot(&host, &config, channel)?)
            }
        }
    }
}
