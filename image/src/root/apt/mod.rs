//! Has dpkg and apt install a root's packages, with their scripts, so that a guest can add more.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::debian::{self, Archive};
use super::debian_base::{self, BASE_PACKAGES};
use super::tree::{Attributes, FILE_TIME, Tree};
use crate::error::Context;
use crate::host::files;
use crate::progress::Steps;
use crate::{Error, Root};

/// With Debian's essential packages, these can run [`INSTALL`].
const INSTALLERS: [&str; 3] = ["apt", "fakeroot", "passwd"];
/// Holds the packages and the script during the build.
const DIRECTORY: &str = "/var/cache/oncevm";
const INSTALL: &str = "/var/cache/oncevm/install";

const SETTINGS: [(&str, &str); 3] = [
    (
        "/etc/dpkg/dpkg.cfg.d/oncevm",
        "# Nothing outlasts a crash of the guest, so there is no need to flush.\n\
         force-unsafe-io\n\
         path-exclude /usr/share/doc/*\n\
         path-include /usr/share/doc/*/copyright\n\
         path-exclude /usr/share/info/*\n\
         path-exclude /usr/share/locale/*/*\n\
         path-exclude /usr/share/man/*/*\n",
    ),
    (
        "/etc/apt/apt.conf.d/10oncevm",
        "Acquire::Languages \"none\";\nDir::Cache::srcpkgcache \"\";\n",
    ),
    ("/usr/sbin/policy-rc.d", "#!/bin/sh\n# Installing a package starts no service.\nexit 101\n"),
];

/// Unpacks the base system, and leaves the packages for [`command`] in the tree.
pub(super) fn stage(root: &Root, tree: &Tree, work: &Path, steps: &Steps) -> Result<(), Error> {
    let archive = Archive::open(&root.suite, work, steps)?;
    let mut names = [BASE_PACKAGES, &INSTALLERS].concat();
    let base =
        archive.download_with_essentials(&names, ("Downloading Debian's base system", steps))?;
    debian_base::unpack_packages(&base, tree, steps)?;
    names.extend(root.packages.iter().map(String::as_str));
    let all = archive.download(
        (&names, &root.without),
        |_| true,
        ("Downloading Debian packages", steps),
    )?;

    let others = Vec::from_iter(all.into_iter().filter(|package| !base.contains(package)));
    for (name, packages) in [("base", base), ("other", others)] {
        move_into(&tree.create_dir(format!("{DIRECTORY}/{name}"))?, &packages)?;
    }
    tree.write(INSTALL, include_str!("install.sh"))?;
    SETTINGS.iter().try_for_each(|(path, text)| tree.write(path, text))?;
    // Manuals are left out, but scripts make links there.
    (1..=8).try_for_each(|it| tree.create_dir(format!("/usr/share/man/man{it}")).map(drop))?;
    tree.write("/etc/apt/sources.list.d/debian.sources", &debian::sources(&root.suite)?)?;
    archive.remove()
}

fn move_into(directory: &Path, packages: &[PathBuf]) -> Result<(), Error> {
    packages.iter().enumerate().try_for_each(|(index, package)| {
        fs::rename(package, directory.join(format!("{index:05}.deb"))).context("move", package)
    })
}

/// What installs the staged packages. Without root's rights, fakeroot keeps track of the owners.
pub(super) fn command(root: &Root, is_root: bool) -> Vec<String> {
    let time = format!("SOURCE_DATE_EPOCH={FILE_TIME}");
    let words = match is_root {
        // Files leave a VM without their times, so Python's bytecode must not depend on those.
        true => vec!["env", &time, INSTALL],
        // A user namespace refuses another owner with an error that fakeroot does not expect.
        false => vec!["env", "FAKEROOTDONTTRYCHOWN=1", "fakeroot-sysv", INSTALL],
    };
    let words = words.into_iter().map(String::from);
    words.chain(root.without.iter().filter(|it| !root.packages.contains(it)).cloned()).collect()
}

/// Takes in the owners and modes that fakeroot knew, if it ran.
pub(super) fn finish(tree: &Tree) -> Result<(), Error> {
    let list = tree.resolve(DIRECTORY)?.join("attributes");
    let records = if list.exists() { fs::read(&list).context("read", &list)? } else { Vec::new() };
    files::remove(&list)?;
    for record in records.split(|byte| *byte == 0).filter(|record| !record.is_empty()) {
        let (path, attributes) = parse(record).ok_or_else(|| Error::Build {
            action: "list the owners of the installed files".into(),
            detail: format!("find printed {:?}", String::from_utf8_lossy(record)),
        })?;
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { continue };
        let path = tree.resolve(parent)?.join(name);
        if let Ok(metadata) = path.symlink_metadata() {
            tree.set_attributes(&path, &metadata, attributes).context("set the mode of", &path)?;
        }
    }
    tree.remove(DIRECTORY)
}

/// Reads `USER GROUP MODE PATH`.
fn parse(record: &[u8]) -> Option<(&Path, Attributes)> {
    let mut fields = record.splitn(4, |byte| *byte == b' ');
    let mut number = |radix| u32::from_str_radix(str::from_utf8(fields.next()?).ok()?, radix).ok();
    let attributes = Attributes { owner: [number(10)?, number(10)?], mode: number(8)? & 0o7777 };
    Some((Path::new(OsStr::from_bytes(fields.next()?)), attributes))
}
