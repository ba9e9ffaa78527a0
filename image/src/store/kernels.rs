//! Stored guest kernels.

use std::fs;
use std::path::{Path, PathBuf};

use super::blob::Blob;
use super::lock::Lock;
use super::manifest::{self, unless_damaged};
use super::scratch::Scratch;
use super::snapshots::note_use;
use super::{KERNELS, Store};
use crate::error::Context;
use crate::host::files;
use crate::kernel::Plan;
use crate::progress::Steps;
use crate::{Error, Progress, digest};

const MANIFEST: &str = "manifest.json";
const VMLINUX: &str = "vmlinux";
const SEVERAL: u8 = 2;

/// A built guest kernel.
#[derive(Clone, Debug)]
pub struct Kernel {
    path: PathBuf,
    pub(super) blob: Blob,
}

impl Kernel {
    /// The stripped ELF `vmlinux`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `blake3:…`, over the file's bytes.
    pub fn digest(&self) -> &str {
        &self.blob.digest
    }

    /// Reads the whole file. A kernel that fails counts as not built from then on.
    pub fn verify(&self) -> Result<(), Error> {
        self.blob.verify(&self.path)
    }
}

impl Store {
    /// The fastest guest kernel for so many vCPUs: there is one for a single vCPU, and one for more.
    ///
    /// The first call for a config, patches and source takes minutes to build it.
    pub fn kernel_for_vcpus(&self, vcpus: u8, progress: &dyn Progress) -> Result<Kernel, Error> {
        self.kernel_for(&Plan::builtin(&self.kernel_source, vcpus), progress)
    }

    /// What [`Self::kernel_for_vcpus`] gives, if it is already built and intact.
    pub fn cached_kernel_for_vcpus(&self, vcpus: u8) -> Result<Option<Kernel>, Error> {
        load(&self.kernel_folder(&Plan::builtin(&self.kernel_source, vcpus)))
    }

    /// Builds every stored kernel again, to take in a source that has been updated in place, and
    /// returns what [`Self::kernel_for_vcpus`] gives.
    pub fn rebuild_kernel_for_vcpus(
        &self,
        vcpus: u8,
        progress: &dyn Progress,
    ) -> Result<Kernel, Error> {
        let steps = Steps::new(progress);
        let _lock = self.lock_kernels(&steps)?;
        let other = if vcpus == 1 { SEVERAL } else { 1 };
        if self.cached_kernel_for_vcpus(other)?.is_some() {
            self.build_kernel(&Plan::builtin(&self.kernel_source, other), &steps)?;
        }
        self.build_kernel(&Plan::builtin(&self.kernel_source, vcpus), &steps)
    }

    pub(crate) fn kernel_for(&self, plan: &Plan, progress: &dyn Progress) -> Result<Kernel, Error> {
        let folder = self.kernel_folder(plan);
        if let Some(kernel) = load(&folder)? {
            return Ok(kernel);
        }
        let steps = Steps::new(progress);
        let _lock = self.lock_kernels(&steps)?;
        let make = || match plan.packaged() {
            Some(packaged) => self.make_kernel(plan, |_, vmlinux| {
                fs::copy(&packaged, vmlinux).context("copy", &packaged).map(drop)
            }),
            None => self.build_kernel(plan, &steps),
        };
        load(&folder)?.map_or_else(make, Ok)
    }

    /// One lock for all kernels: a build uses every core, so two at once gain nothing.
    fn lock_kernels(&self, steps: &Steps) -> Result<Lock, Error> {
        Lock::for_building(&self.lock_path(KERNELS), "the guest kernel", steps)
    }

    fn build_kernel(&self, plan: &Plan, steps: &Steps) -> Result<Kernel, Error> {
        self.make_kernel(plan, |work, vmlinux| plan.build(work, vmlinux, steps))
    }

    /// `write` gets a folder to work in, and the file to write.
    fn make_kernel(
        &self,
        plan: &Plan,
        write: impl FnOnce(&Path, &Path) -> Result<(), Error>,
    ) -> Result<Kernel, Error> {
        let scratch = Scratch::new(self)?;
        let staged = scratch.create_folder("staged")?;
        let vmlinux = staged.join(VMLINUX);
        write(scratch.path(), &vmlinux)?;
        files::set_mode(&vmlinux, 0o444)?;
        self.publish_kernel(plan, &staged, &scratch)
    }

    /// `staged` is a folder in `scratch` that holds `vmlinux`.
    pub(super) fn publish_kernel(
        &self,
        plan: &Plan,
        staged: &Path,
        scratch: &Scratch,
    ) -> Result<Kernel, Error> {
        let blob = Blob::measure_and_seal(&staged.join(VMLINUX))?;
        manifest::write(&staged.join(MANIFEST), &blob)?;
        let folder = self.kernel_folder(plan);
        scratch.publish(staged, &folder)?;
        Ok(Kernel { path: folder.join(VMLINUX), blob })
    }

    /// Where the kernels that this release boots are, or will be.
    pub(super) fn current_kernel_folders(&self) -> [PathBuf; 2] {
        [1, SEVERAL].map(|vcpus| self.kernel_folder(&Plan::builtin(&self.kernel_source, vcpus)))
    }

    fn kernel_folder(&self, plan: &Plan) -> PathBuf {
        self.path.join(KERNELS).join(digest::hex(&plan.cache_key()))
    }
}

fn load(folder: &Path) -> Result<Option<Kernel>, Error> {
    let Some(blob) = unless_damaged(manifest::read::<Blob>(&folder.join(MANIFEST)))? else {
        return Ok(None);
    };
    note_use(folder);
    let path = folder.join(VMLINUX);
    unless_damaged(blob.check(&path).map(|()| Some(Kernel { path, blob })))
}
