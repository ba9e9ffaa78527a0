//! The Debian packages of a root, without what a guest has no use for.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use super::debian::{self, Archive};
use super::tree::Tree;
use crate::error::Context;
use crate::host::files;
use crate::progress::Steps;
use crate::{Error, Root};

/// In every image: what scripts assume of any Linux system.
pub(super) const BASE_PACKAGES: &[&str] = &[
    "base-files",
    "bash",
    "coreutils",
    "dash",
    "debianutils",
    "diffutils",
    "findutils",
    "grep",
    "gzip",
    "hostname",
    "libc-bin",
    "mawk",
    "ncurses-base",
    "ncurses-bin",
    "netbase",
    "procps",
    "sed",
    "tar",
    "tzdata",
];

/// Each is a link into /usr before anything is unpacked, so that what packages put there lands in it.
const MERGED_DIRS: [&str; 4] = ["bin", "sbin", "lib", "lib64"];

/// Documentation and translations.
const LEFTOVERS: &[&str] = &[
    "/etc/apt",
    "/usr/share/doc-base",
    "/usr/share/info",
    "/usr/share/lintian",
    "/usr/share/locale",
    "/usr/share/man",
];

pub(super) fn unpack(root: &Root, tree: &Tree, work: &Path, steps: &Steps) -> Result<(), Error> {
    let extra = root.packages.iter().map(String::as_str);
    let names: Vec<_> = BASE_PACKAGES.iter().copied().chain(extra).collect();
    let archive = Archive::open(&root.suite, work, steps)?;
    let packages = archive.download(
        (&names, &root.without),
        |_| true,
        ("Downloading Debian packages", steps),
    )?;
    unpack_packages(&packages, tree, steps)?;
    archive.remove()
}

pub(super) fn unpack_packages(
    packages: &[PathBuf],
    tree: &Tree,
    steps: &Steps,
) -> Result<(), Error> {
    steps.begin("Unpacking Debian packages", Some(packages.len() as u64));
    for dir in MERGED_DIRS {
        tree.create_dir(format!("/usr/{dir}"))?;
        tree.symlink(&format!("/{dir}"), &format!("usr/{dir}"))?;
    }
    for (done, package) in (1..).zip(packages) {
        debian::unpack(package, tree)?;
        steps.advance(done);
    }
    Ok(())
}

pub(super) fn strip_leftovers(tree: &Tree) -> Result<(), Error> {
    LEFTOVERS.iter().try_for_each(|path| tree.remove(path))?;
    // Licences stay, and so do the links by which packages share one.
    for package in files::children(&tree.resolve("/usr/share/doc")?)? {
        if package.is_dir() && !package.is_symlink() {
            let documents = files::children(&package)?;
            let is_licence = |path: &Path| path.file_name() == Some(OsStr::new("copyright"));
            let mut others = documents.iter().filter(|path| !is_licence(path));
            others.try_for_each(|path| files::remove(path))?;
        }
    }
    Ok(())
}

/// The version of the unpacked C library, which names the symbols of each release that it has had.
pub(super) fn glibc_version(tree: &Tree) -> Result<String, Error> {
    let path = tree.resolve("/usr/lib/x86_64-linux-gnu/libc.so.6")?;
    let library = fs::read(&path).context("read", &path)?;
    let names = library.split(|byte| *byte == 0);
    let minor = |name: &[u8]| str::from_utf8(name.strip_prefix(b"GLIBC_2.")?).ok()?.parse().ok();
    Ok(format!("2.{}", names.filter_map(minor).max().unwrap_or(0u8)))
}
