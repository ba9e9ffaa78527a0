//! A tar file in the build cache: a step's changes, or the content of a cache mount.

use std::fs::{self, File};
use std::io::{self, BufReader, Seek};
use std::path::Path;

use crate::error::{Context, Error};
use crate::root::foreign::Unpacker;
use crate::root::tree::Tree;
use crate::{CacheEntry, digest};

const TAR: &str = "files.tar";
const DIGEST: &str = "digest";

pub(super) struct Layer {
    /// Open, since another build may replace the entry.
    file: File,
    pub(super) digest: String,
}

impl Layer {
    /// Fails if it is damaged.
    pub(super) fn open(entry: CacheEntry) -> Result<Layer, Error> {
        let (path, stated) = (entry.path().join(TAR), entry.path().join(DIGEST));
        let file = File::open(&path).context("open", &path)?;
        let (digest, _) = digest::of_reader(&file).context("read", &path)?;
        if digest != fs::read_to_string(&stated).context("read", &stated)? {
            return Err(Error::Damaged { path, problem: "does not match its digest".into() });
        }
        Ok(Layer { file, digest })
    }

    /// Makes one in `dir`, from what `write` puts in the file.
    pub(super) fn create(
        dir: &Path,
        write: impl FnOnce(File) -> Result<(), Error>,
    ) -> Result<Layer, Error> {
        let path = dir.join(TAR);
        write(File::create_new(&path).context("create", &path)?)?;
        let (digest, _) = digest::of_file(&path)?;
        fs::write(dir.join(DIGEST), &digest).context("write to", dir)?;
        Ok(Layer { file: File::open(&path).context("open", &path)?, digest })
    }

    pub(super) fn apply(&self, tree: &Tree, has_whiteouts: bool) -> io::Result<()> {
        apply(&self.file, tree, has_whiteouts)
    }
}

pub(super) fn apply(mut file: &File, tree: &Tree, has_whiteouts: bool) -> io::Result<()> {
    file.rewind()?;
    let mut unpacker = Unpacker::new(tree)?.keeping_times().refusing_sparse();
    let tar = &mut BufReader::with_capacity(64 << 10, file);
    if has_whiteouts { unpacker.layer(tar) } else { unpacker.files(tar) }
}
