//! An image's golden snapshot. It is a cache, which is rebuilt whenever it does not open.

mod boot;
mod initramfs;
mod steps;

use std::fs::File;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use oncevm_image::{Image, Kernel, Lease, Progress, SlotGuard, SnapshotSlot, Store, Volume};
use oncevm_protocol::Settings;
use oncevm_vmm::{BootConfig, Host, Template};
use oncevm_worker::Guest;

pub(crate) use self::steps::StepSnapshot;
use crate::error::{Context, Error};
use crate::images::setup;
use crate::vm::confinement::Isolation;
use crate::vm::{open_disks, open_template};

const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/oncevm-guest-agent"));

/// `quiet`: the UART is slow, so it carries only errors. `rodata=off`: making the kernel's pages
/// read-only takes time and splits its large pages. `thp_anon`: each fault maps 16 pages.
const KERNEL_ARGUMENTS: &str = "quiet rodata=off thp_anon=64K:always;2M:madvise";
const DEFAULT_SCRATCH_MIB_PER_SECOND: NonZero<u32> = NonZero::new(200).unwrap();
const BUILD_MEMORY_MIB: u32 = 512;
const COMPILER_MEMORY_MIB: u32 = 1024;

/// What it takes to build images and snapshots. Background threads hold a clone, so that they do
/// not keep the executor alive.
#[derive(Clone)]
pub(crate) struct BuildContext {
    pub(crate) host: Host,
    pub(crate) store: Store,
    pub(crate) isolation: Isolation,
    pub(crate) progress: Arc<dyn Progress>,
}

impl BuildContext {
    pub(crate) fn snapshot_spec(&self, image: Image) -> Result<SnapshotSpec, Error> {
        SnapshotSpec::new(&self.host, &self.store, image, &*self.progress)
    }
}

/// Tries a new snapshot in this directory before it is published, and may add a file of hints.
pub(crate) type Profiler = fn(&SnapshotSpec, &Path, &BuildContext);

/// Everything that a golden snapshot is made from.
pub struct SnapshotSpec {
    /// The image.
    pub image: Image,
    /// The guest kernel.
    pub kernel: PathBuf,
    pub(crate) volume: Option<Volume>,
    /// The machine's configuration, and the path of its snapshot.
    pub(crate) guest: Guest,
    stored_kernel: Kernel,
    host: Host,
    pub(crate) store: Store,
    settings: Settings,
    pub(crate) slot: SnapshotSlot,
    key: String,
    tenant: Option<String>,
    /// Setting this aborts a boot.
    is_cancelled: Arc<AtomicBool>,
    saved: Option<SavedFiles>,
}

/// The files that a saved sandbox boots with.
pub(crate) struct SavedFiles {
    pub(crate) files: PathBuf,
    /// It is used only if the image has a scratch disk.
    pub(crate) disk: PathBuf,
}

/// Names the builds of oncevm whose host and agent can talk to each other.
pub(crate) fn release() -> &'static str {
    static RELEASE: LazyLock<String> = LazyLock::new(|| {
        format!("{} {:.32}", env!("CARGO_PKG_VERSION"), blake3::hash(AGENT).to_hex())
    });
    &RELEASE
}

impl SnapshotSpec {
    /// Builds the kernel if the store lacks it.
    pub fn new(
        host: &Host,
        store: &Store,
        image: Image,
        progress: &dyn Progress,
    ) -> Result<Self, Error> {
        let machine = &image.recipe().machine;
        let kernel = store.kernel_for_vcpus(machine.vcpus, progress)?;
        let settings = setup::settings(image.recipe(), None);
        let key = [
            host.fingerprint(),
            &host.kernel_arguments(),
            KERNEL_ARGUMENTS,
            kernel.digest(),
            image.digest(),
            // A resized image keeps its digest.
            &format!("{} {} {:?}", machine.memory_mib, machine.vcpus, machine.scratch_mib),
            &blake3::Hasher::new().update(AGENT).update(&encode(&settings)).finalize().to_hex(),
        ]
        .join("\n");
        let slot = store.snapshot(&image, &key);
        let guest = Guest {
            snapshot: slot.path().into(),
            disks: vec![image.root_disk().into()],
            memory_mib: machine.memory_mib,
            vcpus: machine.vcpus,
            scratch_mib: machine.scratch_mib,
        };
        Ok(Self {
            image,
            kernel: kernel.path().into(),
            volume: None,
            guest,
            stored_kernel: kernel,
            host: host.clone(),
            store: store.clone(),
            settings,
            slot,
            key,
            tenant: None,
            is_cancelled: Arc::default(),
            saved: None,
        })
    }

    /// Mounts the volume and imports its packages.
    pub(crate) fn with_volume(mut self, volume: Volume) -> Self {
        self.settings = setup::settings(self.image.recipe(), Some(&volume));
        self.slot = self.store.volume_snapshot(&volume, &self.key);
        self.guest.snapshot = self.slot.path().into();
        self.guest.disks.push(volume.disk().into());
        Self { volume: Some(volume), ..self }
    }

    /// Selects the tenant's own snapshot, if there is a tenant. Call it after
    /// [`Self::with_volume`].
    pub(crate) fn for_tenant(mut self, tenant: Option<&str>) -> Self {
        if let Some(tenant) = tenant {
            self.slot = self.slot.for_tenant(tenant);
            self.guest.snapshot = self.slot.path().into();
            self.tenant = Some(tenant.into());
        }
        self
    }

    pub(crate) fn cancelled_by(self, is_cancelled: Arc<AtomicBool>) -> Self {
        Self { is_cancelled, ..self }
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::SeqCst)
    }

    /// Makes a snapshot for build steps in `directory`. Its user is root, it has a scratch disk,
    /// and it starts none of the image's programs.
    pub(crate) fn boot_for_building(
        mut self,
        isolation: &Isolation,
        tools: Option<&Image>,
        scratch_mib: u32,
        directory: &Path,
    ) -> Result<Guest, Error> {
        let Settings { processes, writable_mib, .. } = self.settings;
        self.settings = Settings {
            writable_mib,
            processes,
            source_names: None,
            runner_files: Vec::new(),
            start: None,
            runner: None,
            cached: Vec::new(),
            user: [0, 0],
            volume_links: None,
            has_tools_disk: tools.is_some(),
            has_scratch_disk: true,
            has_saved_files: false,
        };
        self.guest.disks.extend(tools.map(|tools| tools.root_disk().into()));
        let memory_mib = if tools.is_some() { COMPILER_MEMORY_MIB } else { BUILD_MEMORY_MIB };
        self.guest.memory_mib = self.guest.memory_mib.max(memory_mib);
        self.guest.scratch_mib = self.guest.scratch_mib.max(Some(scratch_mib));
        self.stored_kernel.verify()?;
        boot::to_snapshot(&self, isolation, None, directory)?;
        Ok(Guest { snapshot: directory.into(), ..self.guest })
    }

    /// Makes a snapshot in `directory` of a guest with a sandbox's saved files. It warms nothing up,
    /// since those may have replaced any of the image's.
    pub(crate) fn boot_from_files(
        mut self,
        saved: SavedFiles,
        context: &BuildContext,
        directory: &Path,
    ) -> Result<Guest, Error> {
        self.settings = Settings {
            source_names: None,
            runner: None,
            cached: Vec::new(),
            has_saved_files: true,
            ..self.settings
        };
        self.saved = Some(saved);
        self.stored_kernel.verify()?;
        context.progress.step(&format!("Booting {} with saved files", self.image.name()), None);
        let made = boot::to_snapshot(&self, &context.isolation, None, directory);
        context.progress.finish();
        made.map(|()| Guest { snapshot: directory.into(), ..self.guest })
    }

    /// The initramfs, which holds the agent and its settings.
    pub fn initramfs(&self) -> Vec<u8> {
        initramfs::archive(AGENT, &encode(&self.settings))
    }

    /// The kernel parameters, without those that depend on the host.
    pub fn kernel_arguments(&self) -> String {
        format!("{KERNEL_ARGUMENTS} {}", self.image.recipe().machine.kernel_arguments)
    }

    /// The snapshot's directory, which may not exist yet.
    pub fn snapshot(&self) -> &Path {
        self.slot.path()
    }

    /// Opens the snapshot without building it.
    pub fn open(&self) -> Result<Template, Error> {
        open_template(&self.host, &self.guest)
    }

    /// Protects the snapshot and the files that it depends on from being pruned.
    pub(crate) fn leases(&self) -> Vec<Lease> {
        let volume = self.volume.as_ref().map(Volume::dir);
        let parts =
            [Some(self.snapshot()), Some(self.image.root_disk()), self.kernel.parent(), volume];
        // A file system without locks gives no leases, and is still usable.
        parts.into_iter().flatten().flat_map(Lease::hold).collect()
    }

    /// The machine that is booted to make the snapshot.
    pub fn boot_config(&self) -> Result<BootConfig, Error> {
        let config = BootConfig::new(&self.kernel)
            .initramfs(self.initramfs())
            .arguments(self.kernel_arguments())
            .memory_mib(self.guest.memory_mib)
            .vcpus(self.guest.vcpus);
        let config = open_disks(&self.guest)?.into_iter().fold(config, BootConfig::disk);
        Ok(match self.scratch_files()? {
            Some((base, top)) => config.scratch(base, top, self.scratch_rate()),
            None => config,
        })
    }

    /// The initial content of a boot's scratch disk, and the file that receives its writes.
    fn scratch_files(&self) -> Result<Option<(File, File)>, Error> {
        let Some(mib) = self.guest.scratch_mib else { return Ok(None) };
        let base = match &self.saved {
            Some(saved) => File::open(&saved.disk).context("open a saved sandbox's disk")?,
            None => oncevm_image::blank_disk(mib)?,
        };
        Ok(Some((base, self.store.unlinked_file(mib)?)))
    }

    fn scratch_rate(&self) -> NonZero<u32> {
        let rate = self.image.recipe().machine.scratch_mib_per_second.and_then(NonZero::new);
        rate.unwrap_or(DEFAULT_SCRATCH_MIB_PER_SECOND)
    }

    /// With `verify`, the kernel, the disks and the snapshot's memory are also checked in full.
    pub(crate) fn open_or_build(
        &self,
        verify: bool,
        context: &BuildContext,
        profile: Profiler,
    ) -> Result<Template, Error> {
        if verify {
            self.verify_sources()?;
        }
        let open = || {
            let template = self.open()?;
            if verify {
                template.verify()?;
            }
            Ok::<_, Error>(template)
        };
        open().or_else(|_| {
            let guard = self.slot.lock(&*context.progress)?;
            // Another process may have made it while we waited.
            open().or_else(|problem| {
                // A snapshot made from a damaged file would stay damaged after the file is
                // repaired.
                if !verify {
                    self.verify_sources()?;
                }
                let name = self.description();
                let label = match self.snapshot().exists() {
                    true => format!("Making the snapshot of {name} again ({problem})"),
                    false => format!("Booting {name} to make its snapshot"),
                };
                self.publish_new(guard, &label, context, profile)?;
                open()
            })
        })
    }

    /// Replaces the snapshot, unless it is younger than `max_age` because another process just did.
    pub(crate) fn renew(
        &self,
        max_age: Duration,
        context: &BuildContext,
        profile: Profiler,
    ) -> Result<Template, Error> {
        let guard = self.slot.lock(&*context.progress)?;
        let age = self.slot.made_at().and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age < max_age)
            && let Ok(template) = self.open()
        {
            return Ok(template);
        }
        self.verify_sources()?;
        let label = format!("Renewing the snapshot of {}", self.description());
        self.publish_new(guard, &label, context, profile)?;
        self.open()
    }

    fn description(&self) -> String {
        let with = if self.volume.is_some() { " with its packages" } else { "" };
        let Guest { memory_mib, vcpus, scratch_mib, .. } = self.guest;
        let disk = scratch_mib.map(|mib| format!(", {mib} MiB of disk")).unwrap_or_default();
        let size = format!(" ({memory_mib} MiB, {vcpus} vCPU{disk})");
        let size = if self.image.is_resized() { &*size } else { "" };
        let tenant = self.tenant.as_ref().filter(|name| !name.is_empty());
        let whose = tenant.map(|name| format!(" for tenant {name:?}"));
        format!("{}{size}{with}{}", self.image.name(), whose.unwrap_or_default())
    }

    fn verify_sources(&self) -> Result<(), Error> {
        self.stored_kernel.verify()?;
        self.image.verify()?;
        Ok(self.volume.iter().try_for_each(Volume::verify)?)
    }

    fn publish_new(
        &self,
        guard: SlotGuard,
        label: &str,
        context: &BuildContext,
        profile: Profiler,
    ) -> Result<(), Error> {
        let BuildContext { isolation, progress, .. } = context;
        let volume = self.volume.as_ref();
        let runner = volume.and_then(|_| setup::warm_runner(self.image.recipe(), volume));
        progress.step(label, None);
        let made = boot::to_snapshot(self, isolation, runner, guard.staging()).and_then(|()| {
            profile(self, guard.staging(), context);
            if self.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) }
        });
        progress.finish();
        made?;
        Ok(guard.publish()?)
    }
}

fn encode(settings: &Settings) -> Vec<u8> {
    let mut bytes = Vec::new();
    crate::guest::encode(settings, &mut bytes);
    bytes
}
