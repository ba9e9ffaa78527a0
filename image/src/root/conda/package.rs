//! Unpacks a conda package, and rewrites the paths that it has of the machine that built it.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rattler_conda_types::package::{FileMode, PackageFile, PathsJson, PrefixPlaceholder};

use crate::error::{Context, Error};
use crate::host::files;
use crate::root::foreign::Unpacker;
use crate::root::foreign::compression::decoded;
use crate::root::tree::Tree;

const PREFIX: &str = "/opt/conda";

/// `python` is the major and minor version to install for, if the package suits any Python.
pub(super) fn unpack(
    archive: &Path,
    is_zip: bool,
    python: Option<(u64, u64)>,
    scratch: &Path,
    tree: &Tree,
) -> Result<(), Error> {
    let unpacked = Tree::new(scratch.into());
    extract(archive, is_zip, &unpacked).context("unpack a conda package into", scratch)?;
    let list = unpacked.resolve("info/paths.json")?;
    let paths = match list.exists() {
        true => PathsJson::from_path(&list).context("read", &list)?.paths,
        // The package only names others.
        false => Vec::new(),
    };
    for entry in paths {
        let (name, installed) =
            (&entry.relative_path, installed_path(&entry.relative_path, python));
        let (Some(from), Some(to)) = (name.parent(), installed.parent()) else { continue };
        let Some(file_name) = name.file_name() else { continue };
        let from = unpacked.resolve(from)?.join(file_name);
        let metadata = from.symlink_metadata().context("find in a conda package", name)?;
        if metadata.is_dir() {
            tree.create_dir(&installed)?;
            continue;
        }
        let to = tree.create_dir(to)?.join(file_name);
        files::remove(&to)?;
        match entry.prefix_placeholder.filter(|_| metadata.is_file()) {
            Some(placeholder) => {
                let content = relocate(&fs::read(&from).context("read", &from)?, &placeholder);
                fs::write(&to, content).context("write the image's", &installed)?;
                files::set_mode(&to, metadata.permissions().mode())?;
            }
            None => fs::rename(&from, &to).context("write the image's", &installed)?,
        }
    }
    files::remove(scratch)
}

fn extract(archive: &Path, is_zip: bool, tree: &Tree) -> io::Result<()> {
    let (file, mut unpacker) = (BufReader::new(File::open(archive)?), Unpacker::new(tree)?);
    if !is_zip {
        return unpacker.package(&mut bzip2_rs::DecoderReader::new(file));
    }
    let mut zip = zip::ZipArchive::new(file)?;
    for index in 0..zip.len() {
        let member = zip.by_index(index)?;
        if member.name_raw().ends_with(b".tar.zst") {
            unpacker.package(&mut decoded(member)?)?;
        }
    }
    Ok(())
}

fn installed_path(name: &Path, python: Option<(u64, u64)>) -> PathBuf {
    let prefix = Path::new(PREFIX);
    match (python, name.strip_prefix("python-scripts")) {
        (Some(_), Ok(script)) => prefix.join("bin").join(script),
        (Some((major, minor)), _) if name.starts_with("site-packages") => {
            prefix.join(format!("lib/python{major}.{minor}")).join(name)
        }
        _ => prefix.join(name),
    }
}

/// In a binary file, each C string keeps its length, so NULs follow what has become shorter.
fn relocate(content: &[u8], prefix: &PrefixPlaceholder) -> Vec<u8> {
    let (old, is_binary) = (prefix.placeholder.as_bytes(), prefix.file_mode == FileMode::Binary);
    let (mut relocated, mut rest) = (Vec::with_capacity(content.len()), content);
    while let [byte, after @ ..] = rest {
        if old.first() == Some(byte) && rest.starts_with(old) {
            relocated.extend(PREFIX.bytes());
            rest = &rest[old.len()..];
            continue;
        }
        if is_binary && *byte == 0 {
            relocated.resize(content.len() - rest.len(), 0);
        }
        relocated.push(*byte);
        rest = after;
    }
    if is_binary {
        relocated.resize(content.len(), 0);
    }
    relocated
}
