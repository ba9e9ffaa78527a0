//! What a build needs from the host.

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::{Error, MissingTool};

/// A program or a file, and the Debian package that has it.
pub(crate) type Tool = (&'static str, &'static str);

pub(crate) const MKFS: Tool = ("mkfs.erofs", "erofs-utils");
pub(crate) const FOR_DEBIAN_ROOT: &[Tool] = &[
    ("mmdebstrap", "mmdebstrap"),
    MKFS,
    ("unshare", "util-linux"),
    ("mount", "mount"),
    ("/usr/share/keyrings/debian-archive-keyring.gpg", "debian-archive-keyring"),
];

pub(crate) fn require(tools: &[Tool]) -> Result<(), Error> {
    let missing = missing(tools);
    if missing.is_empty() { Ok(()) } else { Err(Error::MissingTools(missing)) }
}

/// `PATH`, plus the `sbin` directories that Debian omits for ordinary users.
pub(crate) fn search_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    path
}

pub(crate) fn missing(tools: &[Tool]) -> Vec<MissingTool> {
    let absent = tools.iter().filter(|(name, _)| !is_installed(name));
    absent.map(|&(name, debian_package)| MissingTool { name, debian_package }).collect()
}

fn is_installed(name: &str) -> bool {
    if name.starts_with('/') {
        return Path::new(name).exists();
    }
    env::split_paths(&search_path())
        .filter_map(|dir| dir.join(name).metadata().ok())
        .any(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}
