//! An image's golden snapshot: a cache that is made, or made again, whenever it does not open.

mod boot;
mod initramfs;

use std::fs::File;
use std::path::{Path, PathBuf};

use oncevm_image::{Image, Progress, SnapshotSlot, Store};
use oncevm_vmm::{BootConfig, Host, Template};

use crate::error::{Attempt, Error};
use crate::plan;

const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/oncevm-guest-agent"));

/// The UART is slow, so it carries only what explains a failure. Making the kernel's own pages
/// read-only takes time, and splits the large pages that map them. New memory comes 16 pages to a
/// fault.
const KERNEL_ARGUMENTS: &str = "quiet rodata=off thp_anon=64K:always;2M:madvise";

/// Everything that a golden snapshot is made from.
pub struct Blueprint {
    /// The image.
    pub image: Image,
    /// The guest kernel.
    pub kernel: PathBuf,
    host: Host,
    settings: Vec<u8>,
    slot: SnapshotSlot,
}

impl Blueprint {
    /// Builds the kernel if the store lacks it.
    pub fn new(
        host: &Host,
        store: &Store,
        image: Image,
        progress: &dyn Progress,
    ) -> Result<Self, Error> {
        let kernel = store.kernel_for_vcpus(image.recipe().machine.vcpus, progress)?;
        let mut settings = Vec::new();
        plan::push(&mut settings, &plan::settings(image.recipe()));
        let key = [
            host.fingerprint(),
            &host.kernel_arguments(),
            KERNEL_ARGUMENTS,
            kernel.digest(),
            image.digest(),
            &blake3::Hasher::new().update(AGENT).update(&settings).finalize().to_hex(),
        ]
        .join("\n");
        let slot = store.snapshot(&image, &key);
        Ok(Self { image, kernel: kernel.path().to_owned(), host: host.clone(), settings, slot })
    }

    /// The agent and its settings.
    pub fn initramfs(&self) -> Vec<u8> {
        initramfs::archive(AGENT, &self.settings)
    }

    /// The kernel parameters beyond the host's own.
    pub fn kernel_arguments(&self) -> String {
        format!("{KERNEL_ARGUMENTS} {}", self.image.recipe().machine.kernel_arguments)
    }

    /// The folder of the snapshot, once there is one.
    pub fn snapshot(&self) -> &Path {
        self.slot.path()
    }

    /// Opens the snapshot that is there.
    pub fn open(&self) -> Result<Template, Error> {
        Ok(Template::open(&self.host, self.snapshot(), [self.root_disk()?])?)
    }

    fn root_disk(&self) -> Result<File, Error> {
        File::open(self.image.root_disk()).to("open the image's root disk")
    }

    /// The machine that is booted to make the snapshot.
    pub fn boot_config(&self) -> Result<BootConfig, Error> {
        let machine = &self.image.recipe().machine;
        Ok(BootConfig::new(&self.kernel)
            .initramfs(self.initramfs())
            .arguments(self.kernel_arguments())
            .memory_mib(machine.memory_mib)
            .vcpus(machine.vcpus)
            .disk(self.root_disk()?))
    }

    /// With `verify`, all of the snapshot's memory is read and checked too.
    pub(crate) fn open_or_build(
        &self,
        verify: bool,
        progress: &dyn Progress,
    ) -> Result<Template, Error> {
        let open = || {
            let template = self.open()?;
            if verify {
                template.verify()?;
            }
            Ok::<_, Error>(template)
        };
        open().or_else(|_| {
            let guard = self.slot.lock(progress)?;
            // Another process may have made it while we waited.
            open().or_else(|problem| {
                let name = self.image.name();
                let label = match self.snapshot().exists() {
                    true => format!("Making the snapshot of {name} again ({problem})"),
                    false => format!("Booting {name} to make its snapshot"),
                };
                progress.step(&label, None);
                let made = boot::to_snapshot(self, guard.staging());
                progress.finish();
                made?;
                guard.publish()?;
                open()
            })
        })
    }
}
