//! The agent's rights over files: the user's for what the host asks, and root's for its own work.
//!
//! What it creates always belongs to the user. Root's rights are the capabilities that override
//! permissions, since changing those takes one system call, and changing IDs two.

use std::cell::Cell;
use std::io;

use rustix::thread::{CapabilitySets, capabilities, set_capabilities};

use crate::sys;

thread_local! {
    /// The user's and root's.
    static CAPABILITIES: Cell<Option<[CapabilitySets; 2]>> = const { Cell::new(None) };
    static IS_ROOT: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn set_up(user: [u32; 2]) -> io::Result<()> {
    let of_root = capabilities(None)?;
    sys::set_file_system_ids(user);
    CAPABILITIES.set(Some([capabilities(None)?, of_root]));
    as_root()
}

/// It lasts until [`as_root`], so call it before each use of a path that the host chose.
pub(crate) fn as_user() -> io::Result<()> {
    switch(false)
}

pub(crate) fn as_root() -> io::Result<()> {
    switch(true)
}

fn switch(is_root: bool) -> io::Result<()> {
    if let Some(sets) = CAPABILITIES.get().filter(|_| IS_ROOT.get() != is_root) {
        set_capabilities(None, sets[usize::from(is_root)])?;
        IS_ROOT.set(is_root);
    }
    Ok(())
}
