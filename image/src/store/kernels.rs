//! Stored guest kernels.

use std::fs;
use std::path::{Path, PathBuf};

use super::lock::Lock;
use super::snapshots::record_use;
use super::temp::TempDir;
use super::{KERNELS, Store};
use crate::blob::Blob;
use crate::error::Context;
use crate::host::files;
use crate::kernel::Plan;
use crate::manifest::{self, damaged_as_none};
use crate::progress::Steps;
use crate::{Error, Progress, digest};

const MANIFEST: &str = "manifest.json";
const VMLINUX: &str = "vmlinux";
const SMP_VCPUS: u8 = 2;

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

    /// Hashes the whole file. If it does not match, the kernel will be rebuilt.
    pub fn verify(&self) -> Result<(), Error> {
        self.blob.verify(&self.path)
    }
}

impl Store {
    /// Returns the uniprocessor kernel for one vCPU, and the SMP kernel for more.
    ///
    /// The first call for a config, patches and source takes minutes to build it.
    pub fn kernel_for_vcpus(&self, vcpus: u8, progress: &dyn Progress) -> Result<Kernel, Error> {
        self.kernel_for(&Plan::builtin(&self.kernel_source, vcpus), progress)
    }

    /// What [`Self::kernel_for_vcpus`] gives, if it is already built and intact.
    pub fn cached_kernel_for_vcpus(&self, vcpus: u8) -> Result<Option<Kernel>, Error> {
        load(&self.kernel_dir(&Plan::builtin(&self.kernel_source, vcpus)))
    }

    /// Rebuilds every stored kernel, to pick up a source that was updated in place, and returns the
    /// one for `vcpus`.
    pub fn rebuild_kernel_for_vcpus(
        &self,
        vcpus: u8,
        progress: &dyn Progress,
    ) -> Result<Kernel, Error> {
        let steps = Steps::new(progress);
        let _lock = self.lock_kernels(&steps)?;
        let other = if vcpus == 1 { SMP_VCPUS } else { 1 };
        if self.cached_kernel_for_vcpus(other)?.is_some() {
            self.make_kernel(&Plan::builtin(&self.kernel_source, other), None, &steps)?;
        }
        self.make_kernel(&Plan::builtin(&self.kernel_source, vcpus), None, &steps)
    }

    pub(crate) fn kernel_for(&self, plan: &Plan, progress: &dyn Progress) -> Result<Kernel, Error> {
        let dir = self.kernel_dir(plan);
        if let Some(kernel) = load(&dir)? {
            return Ok(kernel);
        }
        let steps = Steps::new(progress);
        let _lock = self.lock_kernels(&steps)?;
        load(&dir)?.map_or_else(|| self.make_kernel(plan, plan.packaged(), &steps), Ok)
    }

    /// One lock for all kernels: a build uses every core, so two at once gain nothing.
    fn lock_kernels(&self, steps: &Steps) -> Result<Lock, Error> {
        Lock::for_building(&self.lock_path(KERNELS), "the guest kernel", steps)
    }

    /// Builds the kernel, unless there is a `prebuilt` one to copy.
    fn make_kernel(
        &self,
        plan: &Plan,
        prebuilt: Option<PathBuf>,
        steps: &Steps,
    ) -> Result<Kernel, Error> {
        let temp = self.temp_dir()?;
        let staged = temp.create_dir("staged")?;
        let vmlinux = staged.join(VMLINUX);
        match prebuilt {
            Some(path) => fs::copy(&path, &vmlinux).map(drop).context("copy", &path)?,
            None => plan.build(temp.path(), &vmlinux, steps)?,
        }
        files::set_mode(&vmlinux, 0o444)?;
        self.publish_kernel(plan, &staged, &temp)
    }

    /// `staged` is a directory in `temp` that holds `vmlinux`.
    pub(super) fn publish_kernel(
        &self,
        plan: &Plan,
        staged: &Path,
        temp: &TempDir,
    ) -> Result<Kernel, Error> {
        let blob = Blob::hash_and_stamp(&staged.join(VMLINUX))?;
        manifest::write(&staged.join(MANIFEST), &blob)?;
        let dir = self.kernel_dir(plan);
        temp.publish(staged, &dir)?;
        Ok(Kernel { path: dir.join(VMLINUX), blob })
    }

    /// Where the kernels that this release boots are, or will be.
    pub(super) fn current_kernel_dirs(&self) -> [PathBuf; 2] {
        [1, SMP_VCPUS].map(|vcpus| self.kernel_dir(&Plan::builtin(&self.kernel_source, vcpus)))
    }

    fn kernel_dir(&self, plan: &Plan) -> PathBuf {
        self.path.join(KERNELS).join(digest::hex(&plan.cache_key()))
    }
}

fn load(dir: &Path) -> Result<Option<Kernel>, Error> {
    let Some(blob) = damaged_as_none(manifest::read::<Blob>(&dir.join(MANIFEST)))? else {
        return Ok(None);
    };
    record_use(dir);
    let path = dir.join(VMLINUX);
    damaged_as_none(blob.check(&path).map(|()| Some(Kernel { path, blob })))
}
