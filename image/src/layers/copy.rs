//! Writes the layer of a `COPY`, an `ADD` or a `WORKDIR`. It reads the tree that the layer is for,
//! and leaves it as it is.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use lzma_rust2::XzReader;
use tar::{EntryType, Header};

use super::selection::{Files, Item, Selected};
use crate::dockerfile::{Copy, chmod};
use crate::host::files;
use crate::root::foreign::{Unpacker, accounts, compression};
use crate::root::tree::{Attributes, Owner, ROOT_OWNER, Tree};

pub(super) struct LayerWriter<'a> {
    tar: tar::Builder<BufWriter<File>>,
    tree: &'a Tree,
    /// The values of `--chown` and `--chmod`.
    owner: Option<Owner>,
    mode: Option<&'a str>,
    /// The directories that this layer makes, by their paths on the host.
    created: HashSet<PathBuf>,
    /// By inode, the first name of each file that has several.
    first_names: HashMap<u64, PathBuf>,
}

impl<'a> LayerWriter<'a> {
    pub(super) fn new(file: File, tree: &'a Tree) -> Self {
        let (owner, mode, created, first_names) = Default::default();
        Self {
            tar: tar::Builder::new(BufWriter::new(file)),
            tree,
            owner,
            mode,
            created,
            first_names,
        }
    }

    /// Gives what it writes to `USER[:GROUP]`, as the tree's own accounts have them.
    pub(super) fn owned_by(self, owner: &str) -> io::Result<Self> {
        Ok(Self { owner: Some(accounts::owner(self.tree, owner)?), ..self })
    }

    pub(super) fn finish(self) -> io::Result<()> {
        self.tar.into_inner()?.flush()
    }

    /// `work` is a path at which archives can be unpacked.
    pub(super) fn copy(
        mut self,
        copy: &'a Copy,
        sources: Option<(Files, &[Selected])>,
        work: &Path,
    ) -> io::Result<()> {
        if let Some(owner) = &copy.owner {
            self = self.owned_by(owner)?;
        }
        self.mode = copy.mode.as_deref();
        let destination = Path::new(&copy.destination);
        let mut has_file = false;
        let mut place_of = |writer: &mut Self, name: &Path| {
            let path = writer.resolve(destination)?;
            if copy.destination.ends_with('/') || writer.is_dir(&path) {
                return Ok(writer.create_dir(destination)?.join(name));
            } else if std::mem::replace(&mut has_file, true) {
                let problem = "it copies several files, so its destination must end with a slash";
                return Err(io::Error::other(problem));
            }
            let path = writer.in_guest(&path);
            writer.create_dir(path.parent().unwrap_or(&path)).map(|_| path)
        };
        if let Some((files, all)) = sources {
            for Selected { top, below } in all {
                if top.metadata.is_dir() {
                    let dir = self.create_dir(destination)?;
                    below
                        .iter()
                        .try_for_each(|item| self.item(files, item, &dir.join(&item.name)))?;
                } else if let Some(mut tar) =
                    copy.unpacks.then(|| as_tar(files.open(top).ok()?)).flatten()
                {
                    self.unpack(&mut tar, destination, work).map_err(about(&top.name))?;
                } else {
                    let path = place_of(&mut self, &top.name)?;
                    self.item(files, top, &path)?;
                }
            }
        }
        for (name, text) in &copy.texts {
            let path =
                place_of(&mut self, Path::new(name).file_name().unwrap_or_default().as_ref())?;
            self.text(&path, text, 0o644)?;
        }
        self.finish()
    }

    /// Writes `selected` itself at `path`, where a copy would write only a directory's content.
    pub(super) fn place(
        &mut self,
        files: Files,
        selected: &Selected,
        path: &Path,
    ) -> io::Result<()> {
        self.item(files, &selected.top, path)?;
        selected.below.iter().try_for_each(|item| self.item(files, item, &path.join(&item.name)))
    }

    pub(super) fn text(&mut self, path: &Path, text: &str, mode: u32) -> io::Result<()> {
        let attributes = self.changed(Attributes { owner: ROOT_OWNER, mode }, false)?;
        let mut header = header(EntryType::Regular, attributes, now());
        header.set_size(text.len() as u64);
        self.tar.append_data(&mut header, relative(path), text.as_bytes())
    }

    pub(super) fn dir(&mut self, path: &Path, attributes: Attributes) -> io::Result<()> {
        // Its time is not kept, and the present would give each build another digest.
        let mut header = header(EntryType::Directory, attributes, 0);
        self.tar.append_data(&mut header, relative(path), io::empty())
    }

    /// Makes a directory and its parents where they are missing. Returns its path without links.
    pub(super) fn create_dir(&mut self, path: &Path) -> io::Result<PathBuf> {
        let dir = self.resolve(path)?;
        let missing: Vec<_> = dir.ancestors().take_while(|it| !self.is_dir(it)).collect();
        // Only an octal mode applies, and whoever may read the directory may also enter it.
        let mode = self.mode.and_then(|it| u32::from_str_radix(it, 8).ok()).unwrap_or(0o755);
        let (owner, mode) = (self.owner.unwrap_or(ROOT_OWNER), mode | (mode & 0o444) >> 2);
        for host_path in missing.into_iter().rev() {
            let path = self.in_guest(host_path);
            if host_path.symlink_metadata().is_ok() {
                return Err(io::Error::other(format!("{path:?} is not a directory")));
            }
            self.dir(&path, Attributes { owner, mode })?;
            self.created.insert(host_path.into());
        }
        Ok(self.in_guest(&dir))
    }

    fn item(&mut self, files: Files, item: &Item, path: &Path) -> io::Result<()> {
        self.try_item(files, item, path).map_err(about(path))
    }

    fn try_item(&mut self, files: Files, item: &Item, path: &Path) -> io::Result<()> {
        let (metadata, name) = (&item.metadata, relative(path));
        let parent = self.resolve(path.parent().unwrap_or(path))?;
        let existing = parent.join(path.file_name().unwrap_or_default()).symlink_metadata().ok();
        match (metadata.is_dir(), existing) {
            // As where /bin leads to /usr/bin. Its content goes through the link.
            (true, Some(it)) if it.is_symlink() && self.resolve(path)?.is_dir() => return Ok(()),
            (true, Some(it)) if !it.is_dir() => {
                return Err(io::Error::other("a directory cannot replace a file"));
            }
            (false, Some(it)) if it.is_dir() => {
                return Err(io::Error::other("a file cannot replace a directory"));
            }
            _ => {}
        }
        let attributes = self.changed(files.attributes(item), metadata.is_dir())?;
        let header = |kind| header(kind, attributes, metadata.mtime().try_into().unwrap_or(0));
        if metadata.is_dir() {
            return self.dir(path, attributes);
        } else if metadata.is_symlink() {
            let target = fs::read_link(&item.path)?;
            return self.tar.append_link(&mut header(EntryType::Symlink), name, target);
        } else if metadata.nlink() > 1 && !files.is_context() {
            let first = self.first_names.entry(metadata.ino()).or_insert_with(|| name.into());
            if first != name {
                return self.tar.append_link(&mut header(EntryType::Link), name, first);
            }
        }
        let (mut header, mut content) =
            (header(EntryType::Regular), files.open(item)?.take(metadata.len()));
        header.set_size(metadata.len());
        self.tar.append_data(&mut header, name, &mut content)?;
        if content.limit() > 0 {
            Err(io::Error::other("it changed during the build"))
        } else {
            Ok(())
        }
    }

    /// Its files keep their modes, and directories that exist already keep theirs.
    fn unpack(&mut self, tar: &mut dyn Read, destination: &Path, work: &Path) -> io::Result<()> {
        let (unpacked, mode) = (Tree::new(work.into()), self.mode.take());
        Unpacker::new(&unpacked)?.keeping_times().files(tar)?;
        let (files, dir) = (Files::of_tree(&unpacked), self.create_dir(destination)?);
        for item in files.select_one("/").map_err(io::Error::other)?.below {
            let path = dir.join(&item.name);
            if !item.metadata.is_dir() || !self.resolve(&path)?.is_dir() {
                self.item(files, &item, &path)?;
            }
        }
        // The next archive's files may get the same inodes.
        self.first_names.clear();
        self.mode = mode;
        files::remove(work).map_err(io::Error::other)
    }

    fn changed(
        &self,
        Attributes { owner, mode }: Attributes,
        is_dir: bool,
    ) -> io::Result<Attributes> {
        let mode = self.mode.map_or(Ok(mode), |change| chmod::apply(change, mode, is_dir));
        Ok(Attributes { owner: self.owner.unwrap_or(owner), mode: mode.map_err(io::Error::other)? })
    }

    fn is_dir(&self, host_path: &Path) -> bool {
        host_path.is_dir() || self.created.contains(host_path)
    }

    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        self.tree.resolve(path).map_err(io::Error::other)
    }

    fn in_guest(&self, host_path: &Path) -> PathBuf {
        Path::new("/").join(host_path.strip_prefix(self.tree.path()).unwrap_or(host_path))
    }
}

fn header(kind: EntryType, Attributes { owner, mode }: Attributes, modified: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_uid(owner[0].into());
    header.set_gid(owner[1].into());
    header.set_mtime(modified);
    header.set_size(0);
    header
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn relative(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

fn about(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |cause| io::Error::new(cause.kind(), format!("{path:?}: {cause}"))
}

/// The decompressed file, if its content is a tar file. Its name does not count.
fn as_tar(file: File) -> Option<impl Read> {
    let mut file = BufReader::new(file);
    let mut tar: Box<dyn Read> = match file.fill_buf().ok()? {
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(XzReader::new(file, true)),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => Box::new(bzip2_rs::DecoderReader::new(file)),
        _ => compression::decoded(file).ok()?,
    };
    let mut first = [0; 512];
    tar.read_exact(&mut first).ok()?;
    let (header, mut summed) = (Header::from_byte_slice(&first), Header::new_old());
    *summed.as_mut_bytes() = first;
    summed.set_cksum();
    (header.cksum().ok()? == summed.cksum().ok()?).then(|| io::Cursor::new(first).chain(tar))
}
