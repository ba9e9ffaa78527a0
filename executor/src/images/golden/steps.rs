//! The snapshot from which each `RUN` of a Dockerfile gets its VM. It holds nothing of any image, so
//! one boot serves every step of every build.

use std::fs::File;
use std::path::Path;

use oncevm_image::{CacheEntry, Image, Lease, Machine};
use oncevm_protocol::build_step::{PREPARE, PROGRAM};
use oncevm_worker::Guest;

use super::{BuildContext, boot};
use crate::Error;
use crate::vm::open_template;

/// A restored VM's disks must be as long as the snapshot's, so each is padded to this with a hole.
/// It is twice the limit on a root's files.
const DISK_BYTES: u64 = 128 << 30;

pub(crate) struct StepSnapshot {
    guest: Guest,
    _held: (CacheEntry, Option<Lease>),
}

impl StepSnapshot {
    /// `work` is a directory that outlives it. Each tenant has its own.
    pub(crate) fn open_or_build(
        context: &BuildContext,
        mut machine: Machine,
        tenant: &str,
        work: &Path,
    ) -> Result<Self, Error> {
        (machine.user, machine.processes) = (Some([0, 0]), 32_768);
        machine.start = Some(vec![PROGRAM.into(), PREPARE.into()]);
        let mut spec = context.snapshot_spec(Image::empty(machine, work)?)?;
        // The step mounts it, so that it can hold the upper layer of another overlay.
        spec.settings.has_scratch_disk = false;
        let blank = work.join("blank");
        File::create(&blank).map_err(|cause| Error::host_file("create", &blank, cause))?;
        pad(&blank)?;
        spec.guest.disks.extend([blank.clone(), blank]);

        let open = |entry: CacheEntry| {
            let guest = Guest { snapshot: entry.path().into(), ..spec.guest.clone() };
            open_template(&context.host, &guest)?;
            let kernel = spec.kernel.parent().and_then(|dir| Lease::hold(dir).ok());
            Ok(Self { guest, _held: (entry, kernel) })
        };
        let (key, progress) = (format!("{}\n{tenant}", spec.key), &*context.progress);
        context.store.cached_or_made(("snapshot", &key), false, progress, open, |directory| {
            spec.stored_kernel.verify()?;
            progress.step("Booting the VM for build steps to make its snapshot", None);
            let made = boot::to_snapshot(&spec, &context.isolation, None, directory);
            progress.finish();
            made
        })
    }

    /// The machine with a step's own disks.
    pub(crate) fn guest(&self, root: &Path, inputs: &Path) -> Result<Guest, Error> {
        [root, inputs].into_iter().try_for_each(pad)?;
        let disks = vec![self.guest.disks[0].clone(), root.into(), inputs.into()];
        Ok(Guest { disks, ..self.guest.clone() })
    }
}

fn pad(disk: &Path) -> Result<(), Error> {
    let padded =
        File::options().write(true).open(disk).and_then(|file| match file.metadata()?.len() {
            0..=DISK_BYTES => file.set_len(DISK_BYTES),
            _ => Err(std::io::Error::other("it is larger than 128 GiB")),
        });
    padded.map_err(|cause| Error::host_file("lengthen", disk, cause))
}
