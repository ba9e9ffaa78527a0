//! Keeps Python's bytecode valid when its sources get another modification time.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use crate::error::{Context, Error};
use crate::host::files;

/// After its magic number, a header has flags, and then the source's time and size (PEP 552).
const FLAGS_AT: u64 = 4;
const TIME_AT: u64 = 8;

/// Records `time` in each bytecode file under `root` that is valid for its source as that is now.
pub(super) fn redate(root: &Path, time: u32) -> Result<(), Error> {
    files::walk(root, &mut |path, metadata| {
        let Some(source) = source_of(path).filter(|_| metadata.is_file()) else { return Ok(()) };
        let valid = [0, source.mtime() as u32, source.len() as u32].map(u32::to_le_bytes);
        let mut header = [[0; 4]; 3];
        let read = |file: File| file.read_exact_at(header.as_flattened_mut(), FLAGS_AT);
        if File::open(path).and_then(read).is_err() || header != valid {
            return Ok(());
        }
        let mode = metadata.mode() & 0o7777;
        files::set_mode(path, mode | 0o200)?;
        let file = File::options().write(true).open(path);
        file.and_then(|it| it.write_all_at(&time.to_le_bytes(), TIME_AT)).context("write", path)?;
        files::set_mode(path, mode)
    })
}

/// For `__pycache__/NAME.TAG.pyc`, the regular file `NAME.py` beside that directory.
fn source_of(path: &Path) -> Option<Metadata> {
    let cache = path.parent().filter(|dir| dir.ends_with("__pycache__"))?;
    let (name, _) = path.file_name()?.to_str()?.strip_suffix(".pyc")?.split_once('.')?;
    cache.with_file_name(format!("{name}.py")).symlink_metadata().ok().filter(Metadata::is_file)
}
