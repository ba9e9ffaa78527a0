//! Access to files.

use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// From now on this thread has the rights of that user and group over files, and only over files.
pub(crate) fn access_as([user, group]: [u32; 2]) {
    // SAFETY: no pointer is passed.
    unsafe {
        libc::setfsgid(group);
        libc::setfsuid(user);
    }
}

/// Only its owner may use it.
pub(crate) fn make_fifo(path: &str) -> io::Result<()> {
    let path = CString::new(path)?;
    // SAFETY: it is a C string.
    super::check(unsafe { libc::mkfifo(path.as_ptr(), 0o600) }).map(drop)
}

/// Swaps what is at two paths, in one step.
pub(crate) fn exchange(first: &Path, second: &Path) -> io::Result<()> {
    let first = CString::new(first.as_os_str().as_bytes())?;
    let second = CString::new(second.as_os_str().as_bytes())?;
    let (here, flags) = (libc::AT_FDCWD, libc::RENAME_EXCHANGE);
    // SAFETY: both are C strings.
    let result = unsafe {
        libc::syscall(libc::SYS_renameat2, here, first.as_ptr(), here, second.as_ptr(), flags)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Whether a folder of the overlay's upper layer hides the lower one of its name, or shows another.
pub(crate) fn replaces_lower(folder: &Path) -> bool {
    let Ok(path) = CString::new(folder.as_os_str().as_bytes()) else { return false };
    [c"trusted.overlay.opaque", c"trusted.overlay.redirect"].iter().any(|name| {
        // SAFETY: both are C strings, and with a size of zero nothing is written.
        unsafe { libc::lgetxattr(path.as_ptr(), name.as_ptr(), std::ptr::null_mut(), 0) >= 0 }
    })
}
