//! What a build needs from the host.

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::Error;
use crate::kernel::{Plan, Source};

/// Something that builds need and this host lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MissingTool {
    /// A program's name or a file's path.
    pub name: &'static str,
    /// The Debian package that has it.
    pub debian_package: &'static str,
}

impl MissingTool {
    /// The command that installs all of `tools` on Debian.
    pub fn install_command(tools: &[Self]) -> String {
        let mut packages: Vec<_> = tools.iter().map(|tool| tool.debian_package).collect();
        packages.sort_unstable();
        packages.dedup();
        format!("sudo apt-get install {}", packages.join(" "))
    }
}

/// Programs and files, each with its Debian package.
const ROOT_DISK_TOOLS: &[(&str, &str)] = &[
    ("mmdebstrap", "mmdebstrap"),
    ("mkfs.erofs", "erofs-utils"),
    ("unshare", "util-linux"),
    ("mount", "mount"),
    ("/usr/share/keyrings/debian-archive-keyring.gpg", "debian-archive-keyring"),
];
const KERNEL_TOOLS: &[(&str, &str)] = &[
    ("make", "make"),
    ("gcc", "gcc"),
    ("strip", "binutils"),
    ("flex", "flex"),
    ("bison", "bison"),
    ("bc", "bc"),
    ("patch", "patch"),
    ("tar", "tar"),
    ("xz", "xz-utils"),
    ("/usr/include/gelf.h", "libelf-dev"),
];

/// Everything that this host lacks for building a kernel and a root disk.
pub fn missing_tools() -> Vec<MissingTool> {
    let source = Source::from_env();
    match Plan::builtin(&source, 1).packaged() {
        Some(_) => missing_for_root_disk(),
        None => [missing_for_kernel(&source), missing_for_root_disk()].concat(),
    }
}

pub(crate) fn missing_for_root_disk() -> Vec<MissingTool> {
    missing(ROOT_DISK_TOOLS)
}

pub(crate) fn missing_for_foreign_root() -> Vec<MissingTool> {
    missing(&[("mkfs.erofs", "erofs-utils")])
}

pub(crate) fn missing_for_registry() -> Vec<MissingTool> {
    missing(&[("skopeo", "skopeo")])
}

pub(crate) fn missing_for_kernel(source: &Source) -> Vec<MissingTool> {
    let mut tools = KERNEL_TOOLS.to_vec();
    if matches!(source, Source::Debian) {
        tools.push((Source::DEBIAN_TARBALL, "linux-source-6.12"));
    }
    missing(&tools)
}

pub(crate) fn require(missing: Vec<MissingTool>) -> Result<(), Error> {
    if missing.is_empty() { Ok(()) } else { Err(Error::MissingTools(missing)) }
}

/// `PATH`, then the folders that Debian leaves out of an ordinary user's.
pub(crate) fn search_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    path
}

pub(crate) fn missing(tools: &[(&'static str, &'static str)]) -> Vec<MissingTool> {
    let absent = tools.iter().filter(|(name, _)| !is_installed(name));
    absent.map(|&(name, debian_package)| MissingTool { name, debian_package }).collect()
}

fn is_installed(name: &str) -> bool {
    if name.starts_with('/') {
        return Path::new(name).exists();
    }
    env::split_paths(&search_path())
        .filter_map(|folder| folder.join(name).metadata().ok())
        .any(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}
