//! A root directory and a network with nothing in them.

use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{chdir, chroot, pivot_root};
use rustix::thread::UnshareFlags;

use crate::error::{Context, Error};
use crate::sys;

pub(super) fn enter() -> Result<(), Error> {
    let all =
        UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
    // An ordinary user gets the right to make the others from a user namespace.
    sys::unshare(all)
        .or_else(|_| sys::unshare(all | UnshareFlags::NEWUSER))
        .context("make namespaces")?;
    empty_root().context("mount an empty root")
}

fn empty_root() -> rustix::io::Result<()> {
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    // Any directory would do, and a host with /dev/kvm has this one.
    mount::mount("none", "/dev", "tmpfs", flags, c"size=4k,mode=0555")?;
    chdir("/dev")?;
    match pivot_root(".", ".") {
        Ok(()) => mount::unmount(".", UnmountFlags::DETACH),
        // A root that is the initramfs cannot be moved.
        Err(_) => chroot("."),
    }
}
