//! Supplies what Debian's installer and maintainer scripts, or a container runtime, would have.

use std::fs;

use super::tree::Tree;
use crate::Error;
use crate::host::files;
use crate::recipe::EMPTY_DIRS;

const DIRS: &[&str] =
    &["/mnt", "/opt", "/srv", "/usr/local/bin", "/usr/local/lib", "/usr/local/sbin"];

const FILES: &[(&str, &str)] = &[
    (
        "/etc/passwd",
        "root:x:0:0:root:/root:/bin/bash\n\
         user:x:1000:1000:user:/home/user:/bin/bash\n\
         nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n",
    ),
    ("/etc/group", "root:x:0:\ntty:x:5:\nuser:x:1000:\nnogroup:x:65534:\n"),
    ("/etc/hostname", "oncevm\n"),
    (
        "/etc/hosts",
        "127.0.0.1\tlocalhost\n\
         127.0.1.1\toncevm\n\
         ::1\tlocalhost ip6-localhost ip6-loopback\n\
         ::1\toncevm\n",
    ),
    (
        "/etc/nsswitch.conf",
        "passwd: files\ngroup: files\nshadow: files\nhosts: files dns\nnetworks: files\n\
         protocols: files\nservices: files\nethers: files\nrpc: files\n",
    ),
    // The agent answers there.
    ("/etc/resolv.conf", "nameserver 127.0.0.53\n"),
    ("/etc/shells", "/bin/sh\n/bin/bash\n/usr/bin/sh\n/usr/bin/bash\n"),
    ("/etc/timezone", "Etc/UTC\n"),
];

const SYMLINKS: &[(&str, &str)] = &[
    ("/etc/localtime", "/usr/share/zoneinfo/Etc/UTC"),
    ("/etc/mtab", "../proc/self/mounts"),
    ("/etc/profile", "../usr/share/base-files/profile"),
    ("/usr/bin/awk", "mawk"),
    ("/usr/bin/which", "which.debianutils"),
    ("/var/run", "../run"),
];

pub(super) fn complete(tree: &Tree) -> Result<(), Error> {
    DIRS.iter().try_for_each(|path| tree.create_dir(path).map(drop))?;
    FILES.iter().try_for_each(|(path, text)| tree.write(path, text))?;
    // A package ships this as an empty directory, which its script then replaces.
    tree.remove("/var/run")?;
    SYMLINKS.iter().try_for_each(|(path, target)| tree.symlink(path, target))?;
    bundle_certificates(tree)?;
    empty_dirs(tree)
}

/// Like [`complete`], for a root whose maintainer scripts have run.
pub(super) fn complete_installed(tree: &Tree) -> Result<(), Error> {
    let is_missing = |path: &str| !matches!(path, "/etc/passwd" | "/etc/group" | "/etc/shells");
    let mut files = FILES.iter().filter(|(path, _)| is_missing(path));
    files.try_for_each(|(path, text)| tree.write(path, text))?;
    let mut links = SYMLINKS.iter().filter(|(path, _)| *path == "/etc/mtab");
    links.try_for_each(|(path, target)| tree.symlink(path, target))?;
    empty_dirs(tree)
}

/// For a root that has the package ca-certificates.
fn bundle_certificates(tree: &Tree) -> Result<(), Error> {
    let dir = tree.resolve("/usr/share/ca-certificates/mozilla")?;
    let Ok(entries) = fs::read_dir(&dir) else { return Ok(()) };
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    let texts = paths.iter().filter(|path| !path.is_symlink()).flat_map(fs::read_to_string);
    tree.write("/etc/ssl/certs/ca-certificates.crt", &texts.collect::<Vec<_>>().join("\n"))
}

pub(super) fn empty_dirs(tree: &Tree) -> Result<(), Error> {
    // ldconfig's private cache holds the host's inode numbers, so no two disks would be equal.
    tree.remove("/var/cache/ldconfig")?;
    EMPTY_DIRS.iter().try_for_each(|&(path, mode)| {
        tree.remove(path)?;
        files::set_mode(&tree.create_dir(path)?, mode)
    })
}

/// Like [`complete`], for a root that is already a system. Existing files are mostly kept.
pub(super) fn complete_foreign(tree: &Tree) -> Result<(), Error> {
    let lacks = |path: &str| {
        let (parent, name) = path.rsplit_once('/').expect("these paths are absolute");
        tree.resolve(parent).map(|dir| dir.join(name).symlink_metadata().is_err())
    };
    for &(path, text) in FILES {
        // An image's own host name files describe the container that built it.
        if matches!(path, "/etc/hostname" | "/etc/hosts")
            || path == "/etc/nsswitch.conf" && lacks(path)?
        {
            tree.write(path, text)?;
        }
    }
    for &(path, target) in SYMLINKS {
        if matches!(path, "/etc/mtab" | "/var/run") && lacks(path)? {
            tree.symlink(path, target)?;
        }
    }
    if lacks("/root")? {
        files::set_mode(&tree.create_dir("/root")?, 0o700)?;
    }
    Ok(())
}

/// Like [`empty_dirs`], but keeps the two directories where an image may have its user's files,
/// and those in `kept`.
pub(super) fn empty_foreign_dirs(tree: &Tree, kept: &[&str]) -> Result<(), Error> {
    EMPTY_DIRS.iter().try_for_each(|&(path, mode)| {
        if (matches!(path, "/home/user" | "/workspace") || kept.contains(&path))
            && tree.resolve(path)?.is_dir()
        {
            return Ok(());
        }
        tree.remove(path)?;
        files::set_mode(&tree.create_dir(path)?, mode)
    })
}
