//! A saved sandbox that VMs start from: out of its memory if this host can use that, and otherwise
//! by a boot from its files.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use oncevm_image::{Image, Store, TempDir, Volume, link_or_copy};
use oncevm_worker::Guest;

use super::manifest::{MANIFEST, Manifest};
use crate::error::{Context, Error};
use crate::images::golden::{BuildContext, SavedFiles, release};
use crate::lock;
use crate::vm::VmFactory;

/// What the agent wrote of the sandbox's files.
pub(crate) const FILES: &str = "files";
pub(crate) const BASELINE: &str = "baseline.tar";
/// What the host knew of its processes. It belongs to the memory.
pub(crate) const PROCESSES: &str = "processes.json";
/// The same of its contexts.
pub(crate) const CONTEXTS: &str = "contexts.json";
/// The snapshot's scratch disk, which has the files if there is one.
const DISK: &str = "disk";
/// What a saved sandbox shares with its image.
const SHARED: [&str; 3] = ["memory", "root.erofs", "packages.erofs"];

pub(crate) struct Opened {
    // Fields drop in order: the launchers go before their files.
    /// From its memory, and from a boot. Each is made when it is first needed.
    sources: [Mutex<Option<Arc<Source>>>; 2],
    pub(crate) manifest: Manifest,
    pub(crate) image: Image,
    pub(crate) volume: Option<Volume>,
    directory: TempDir,
}

/// The snapshot that its VMs are restored from.
pub(crate) struct Source {
    pub(crate) factory: VmFactory,
    /// If that is from a boot: why, and where it is.
    pub(crate) boot: Option<(&'static str, TempDir)>,
}

/// The disk space of a version's files, without those that it shares with its image.
pub(crate) fn own_size(version: &Path) -> u64 {
    let files = fs::read_dir(version).into_iter().flatten().flatten();
    let own = files.filter(|file| !SHARED.iter().any(|name| file.file_name() == *name));
    own.flat_map(|file| file.metadata()).map(|it| it.blocks() * 512).sum()
}

impl Opened {
    pub(super) fn link(store: &Store, version: &Path, manifest: Manifest) -> Result<Self, Error> {
        let directory = store.temp_dir()?;
        for file in fs::read_dir(version).context("list a saved sandbox")? {
            let name = file.context("list a saved sandbox")?.file_name();
            if name != MANIFEST {
                link_or_copy(&version.join(&name), &directory.path().join(name))?;
            }
        }
        let image = Image::kept_in(directory.path())?;
        let volume = Volume::kept_in(directory.path(), &image)?;
        Ok(Self { sources: Default::default(), manifest, image, volume, directory })
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub(crate) fn guest(&self) -> Guest {
        let machine = &self.image.recipe().machine;
        let disks = [Some(self.image.root_disk()), self.volume.as_ref().map(Volume::disk)];
        Guest {
            snapshot: self.directory.path().into(),
            disks: disks.into_iter().flatten().map(PathBuf::from).collect(),
            memory_mib: machine.memory_mib,
            vcpus: machine.vcpus,
            scratch_mib: machine.scratch_mib,
        }
    }

    /// It blocks during a boot, whose memory the caller has reserved.
    pub(crate) fn source(
        &self,
        context: &BuildContext,
        reboots: bool,
    ) -> Result<Arc<Source>, Error> {
        let mut slot = lock(&self.sources[usize::from(reboots)]);
        if let Some(source) = &*slot {
            return Ok(source.clone());
        }
        let BuildContext { host, store, isolation, .. } = context;
        let reason = if reboots {
            "a reboot was asked for"
        } else if self.manifest.release != release() {
            "it was saved by another release of oncevm"
        } else {
            match VmFactory::open(self.guest(), host, store, isolation) {
                Ok(factory) => {
                    return Ok(slot.insert(Source { factory, boot: None }.into()).clone());
                }
                Err(Error::Vm(oncevm_vmm::Error::Snapshot(_))) => {
                    "its memory is damaged, or was saved on another CPU or host kernel"
                }
                Err(error) => return Err(error),
            }
        };
        let (directory, mut spec) = (store.temp_dir()?, context.snapshot_spec(self.image.clone())?);
        if let Some(volume) = &self.volume {
            spec = spec.with_volume(volume.clone());
        }
        let saved = SavedFiles { files: self.path(FILES), disk: self.path(DISK) };
        let guest = spec.boot_from_files(saved, context, directory.path())?;
        let factory = VmFactory::open(guest, host, store, isolation)?;
        Ok(slot.insert(Source { factory, boot: Some((reason, directory)) }.into()).clone())
    }
}
