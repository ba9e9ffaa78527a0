//! The user and the capabilities.

use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::error::{Context, Error};

const NOBODY: u32 = 65534;

/// It matters only to `execve`, which seccomp forbids, so a host may refuse it.
pub(super) fn empty_bounding_set() {
    for bit in 0..u64::BITS {
        let _ =
            thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit));
    }
}

pub(super) fn leave_root() -> Result<(), Error> {
    let held = thread::capabilities(None).context("read the capabilities")?.effective;
    if !held.contains(CapabilitySet::KILL) {
        return Err(Error::new(
            "without CAP_KILL, root could not end another user's worker".into(),
        ));
    }
    let (user, group) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
    thread::set_thread_groups(&[])
        .and_then(|()| thread::set_thread_res_gid(group, group, group))
        .and_then(|()| thread::set_thread_res_uid(user, user, user))
        .context("become the user nobody")
}

pub(super) fn drop_capabilities() -> Result<(), Error> {
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    thread::set_capabilities(None, sets).context("drop the capabilities")?;
    thread::set_no_new_privs(true).context("give up new privileges")
}
