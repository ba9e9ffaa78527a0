//! Unpacks tar files, OCI layers and the files of Debian and conda packages.
//! Every path is resolved by [`Tree`], so none can escape it.

use std::cell::Cell;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use tar::EntryType;

use super::input::{invalid, within};
use crate::Changed;
use crate::host::files;
use crate::root::tree::{Owner, ROOT_OWNER, Tree};

/// These three limits apply to all layers together.
const MAX_ENTRIES: u64 = 2_000_000;
const MAX_PATH_BYTES: u64 = 512 << 20;
const MAX_CONTENT_BYTES: u64 = 64 << 30;
/// For one entry. The tar crate holds long names and extended headers in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_TRAILER_BYTES: u64 = 64 << 20;
/// Walking and packing a tree both recurse.
const MAX_DEPTH: usize = 256;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

pub(crate) enum Entry<'a> {
    Plain(Changed<'a>),
    HardLink(&'a Path),
    /// A device, pipe or socket. It replaces what was there, but is not made.
    Special,
}

pub(crate) struct Unpacker<'a> {
    tree: &'a Tree,
    /// The paths that the current layer created, and their parents. Its whiteouts skip these.
    created: HashSet<PathBuf>,
    skipped: HashSet<PathBuf>,
    /// Whether a directory merges with one that a link of its name leads to, as with dpkg.
    keeps_links: bool,
    /// Whether every file gets the time that the archive has for it.
    keeps_times: bool,
    refuses_sparse: bool,
    entries: u64,
    path_bytes: u64,
    content_bytes: u64,
}

impl<'a> Unpacker<'a> {
    /// Makes the tree's directory, if it is missing.
    pub(crate) fn new(tree: &'a Tree) -> io::Result<Self> {
        fs::create_dir_all(tree.path())?;
        fs::set_permissions(tree.path(), fs::Permissions::from_mode(0o755))?;
        let (created, skipped, keeps_links, keeps_times) = Default::default();
        let (entries, path_bytes, content_bytes) = (0, 0, 0);
        Ok(Self {
            tree,
            created,
            skipped,
            keeps_links,
            keeps_times,
            refuses_sparse: false,
            entries,
            path_bytes,
            content_bytes,
        })
    }

    /// For a root that is still being built, in which `make` and its like compare files' times.
    pub(crate) fn keeping_times(self) -> Self {
        Self { keeps_times: true, ..self }
    }

    /// For a tar file whose own size is the limit on what it may write.
    pub(crate) fn refusing_sparse(self) -> Self {
        Self { refuses_sparse: true, ..self }
    }

    /// Adds the files of a tar file, which may have none.
    pub(crate) fn files(&mut self, tar: &mut dyn Read) -> io::Result<()> {
        self.read(tar, false)
    }

    /// Adds the files of a package.
    pub(crate) fn package(&mut self, tar: &mut dyn Read) -> io::Result<()> {
        self.keeps_links = true;
        self.read(tar, false)
    }

    /// Unpacks a tar file, in which no name has a special meaning.
    pub(super) fn archive(&mut self, tar: &mut dyn Read) -> io::Result<()> {
        self.read(tar, false)?;
        if self.entries == 0 { Err(invalid("it holds no files")) } else { Ok(()) }
    }

    /// Applies an OCI layer over the ones before it.
    pub(crate) fn layer(&mut self, tar: &mut dyn Read) -> io::Result<()> {
        self.created.clear();
        self.read(tar, true)
    }

    fn read(&mut self, source: &mut dyn Read, is_layer: bool) -> io::Result<()> {
        let budget = Cell::new(MAX_HEADER_BYTES);
        let mut archive = tar::Archive::new(Metered { source, budget: &budget });
        for entry in archive.entries()? {
            // The crate's messages quote the header, which may be any bytes at all.
            let mut entry = entry.map_err(|cause| {
                let cause: String = cause.to_string().escape_debug().take(100).collect();
                invalid(format!("it is damaged or is not a tar file ({cause})"))
            })?;
            budget.set(u64::MAX);
            let name = PathBuf::from(OsStr::from_bytes(&entry.path_bytes()));
            self.tar_entry(&name, &mut entry, is_layer)
                .map_err(|cause| within(format!("{:.200}", format!("{name:?}")))(cause))?;
            budget.set(MAX_HEADER_BYTES);
        }
        // Checksums and digests cover what follows the last entry too.
        budget.set(MAX_TRAILER_BYTES);
        io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
    }

    fn tar_entry(
        &mut self,
        name: &Path,
        entry: &mut tar::Entry<impl Read>,
        is_layer: bool,
    ) -> io::Result<()> {
        let (kind, size) = (entry.header().entry_type(), entry.size());
        add_within_limit(&mut self.entries, 1, MAX_ENTRIES, "2,000,000 entries")?;
        add_within_limit(&mut self.content_bytes, size, MAX_CONTENT_BYTES, "64 GiB of files")?;
        let mut content = match kind {
            // A comment or defaults, such as `git archive` writes.
            EntryType::XGlobalHeader => return io::copy(entry, &mut io::sink()).map(drop),
            EntryType::GNUSparse if self.refuses_sparse => {
                return Err(invalid("it is a sparse file"));
            }
            _ if is_pax_sparse(entry)? => {
                return Err(invalid("it is a sparse file in pax form; pack it without --sparse"));
            }
            _ => entry.take(size),
        };
        let header = content.get_ref().header();
        // Some writers leave these blank.
        let ids = [header.uid(), header.gid()].map(Result::unwrap_or_default);
        // To the kernel, `u32::MAX` means "unchanged".
        if ids.iter().any(|id| *id >= u32::MAX.into()) {
            return Err(invalid(format!("its owner {}:{} is out of range", ids[0], ids[1])));
        }
        let owner = ids.map(|id| id as u32);
        let (mode, modified) = (header.mode(), header.mtime().unwrap_or_default());
        let target = content.get_ref().link_name_bytes().unwrap_or_default().into_owned();
        let target = Path::new(OsStr::from_bytes(&target));

        if is_layer && name.iter().any(|part| part.as_bytes().starts_with(WHITEOUT)) {
            self.white_out(&absolute_name(name)?)?;
        } else {
            // Before ustar, only a final slash marked a directory.
            let ends_in_slash = name.as_os_str().as_bytes().ends_with(b"/");
            let entry = match kind {
                EntryType::Directory => Entry::Plain(Changed::Directory(mode?)),
                EntryType::Regular if ends_in_slash => Entry::Plain(Changed::Directory(mode?)),
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                    Entry::Plain(Changed::File(mode?, &mut content))
                }
                EntryType::Symlink => Entry::Plain(Changed::Symlink(target)),
                EntryType::Link => Entry::HardLink(target),
                EntryType::Char | EntryType::Block | EntryType::Fifo => Entry::Special,
                _ => {
                    let kind = char::from(kind.as_byte());
                    return Err(invalid(format!("it has the unknown tar type {kind:?}")));
                }
            };
            self.add(name, owner, entry)?;
            self.keep_source_time(name, modified)?;
        }
        io::copy(&mut content, &mut io::sink())?;
        if content.limit() > 0 { Err(invalid("it is truncated")) } else { Ok(()) }
    }

    /// Replaces whatever is at `name` with `entry`. Two directories are merged.
    pub(crate) fn add(&mut self, name: &Path, owner: Owner, entry: Entry<'_>) -> io::Result<()> {
        let name = absolute_name(name)?;
        let Some(path) = self.locate(&name)? else {
            let is_dir = matches!(entry, Entry::Plain(Changed::Directory(_)));
            return if is_dir { Ok(()) } else { Err(invalid("the root must be a directory")) };
        };
        self.record_created(&path)?;
        match entry {
            Entry::Plain(Changed::Directory(_)) if self.keeps_links && path.is_symlink() => {
                return self.tree.create_dir(&name).map(drop).map_err(io::Error::other);
            }
            Entry::Plain(change) => self.tree.apply(&name, change)?,
            Entry::HardLink(target) => return self.hard_link(&name, path, target),
            Entry::Special => return self.skip(path),
        }
        if owner != ROOT_OWNER {
            self.tree.apply(&name, Changed::Owner(owner))?;
        }
        Ok(())
    }

    /// Python's bytecode records the time of its source, which shows whether it is still valid.
    pub(crate) fn keep_source_time(&self, name: &Path, seconds: u64) -> io::Result<()> {
        if (self.keeps_times || name.extension().is_some_and(|it| it == "py"))
            && let Some(path) = self.locate(&absolute_name(name)?)?
            && path.symlink_metadata().is_ok_and(|it| it.is_file())
        {
            // The bytecode has only these bits of it.
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs((seconds as u32).into());
            fs::File::open(path)?.set_modified(time)?;
        }
        Ok(())
    }

    fn hard_link(&mut self, name: &Path, path: PathBuf, target: &Path) -> io::Result<()> {
        let no_file = || {
            invalid(format!("it is a hard link to {target:?}, which is not a file in the archive"))
        };
        let first = absolute_name(target).map_err(|_| no_file())?;
        let original = self.locate(&first)?.ok_or_else(no_file)?;
        match original.symlink_metadata() {
            Ok(found) if !found.is_dir() => {}
            Err(_) if self.skipped.contains(&original) => return self.skip(path),
            _ => return Err(no_file()),
        }
        self.tree.apply(name, Changed::HardLink(&first))
    }

    fn skip(&mut self, path: PathBuf) -> io::Result<()> {
        files::remove(&path).map_err(io::Error::other)?;
        self.skipped.insert(path);
        Ok(())
    }

    fn white_out(&self, marker: &Path) -> io::Result<()> {
        let (Some(parent), Some(name)) = (marker.parent(), marker.file_name()) else {
            return Ok(());
        };
        // If a symlink has replaced the directory, the whiteout must not apply to the link's
        // target.
        let dir = self.tree.resolve(parent).map_err(io::Error::other)?;
        if dir.strip_prefix(self.tree.path()) != parent.strip_prefix("/") || !dir.is_dir() {
            return Ok(());
        }
        match name.as_bytes().strip_prefix(WHITEOUT) {
            _ if name.as_bytes() == OPAQUE => self.hide_children(&dir),
            Some(b"" | b"." | b"..") => Err(invalid("it is a whiteout that names no file")),
            Some(hidden) => self.hide(&dir.join(OsStr::from_bytes(hidden))),
            None => Ok(()),
        }
    }

    /// Removes what earlier layers put at `path` and below it.
    fn hide(&self, path: &Path) -> io::Result<()> {
        if !self.created.contains(path) {
            return files::remove(path).map_err(io::Error::other);
        }
        match path.symlink_metadata() {
            Ok(found) if found.is_dir() => self.hide_children(path),
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cause),
            _ => Ok(()),
        }
    }

    fn hide_children(&self, dir: &Path) -> io::Result<()> {
        files::children(dir).map_err(io::Error::other)?.iter().try_for_each(|it| self.hide(it))
    }

    /// The host's path for `name`, whose last part is not followed. The root has none.
    fn locate(&self, name: &Path) -> io::Result<Option<PathBuf>> {
        let (Some(parent), Some(last)) = (name.parent(), name.file_name()) else { return Ok(None) };
        Ok(Some(self.tree.resolve(parent).map_err(io::Error::other)?.join(last)))
    }

    fn record_created(&mut self, path: &Path) -> io::Result<()> {
        let below_root = || path.ancestors().take_while(|it| *it != self.tree.path());
        if below_root().count() > MAX_DEPTH {
            return Err(invalid(format!("it is more than {MAX_DEPTH} directories deep")));
        }
        for path in below_root() {
            if !self.created.insert(path.into()) {
                break;
            }
            let length = path.as_os_str().len() as u64;
            add_within_limit(&mut self.path_bytes, length, MAX_PATH_BYTES, "512 MiB of paths")?;
        }
        Ok(())
    }
}

/// The absolute path that an entry's name stands for.
fn absolute_name(name: &Path) -> io::Result<PathBuf> {
    if name.as_os_str().len() > 4096 {
        return Err(invalid("its name is longer than 4096 bytes"));
    }
    if name.components().any(|part| part == Component::ParentDir) {
        return Err(invalid("its name has \"..\" in it"));
    }
    Ok(Path::new("/").join(name).components().collect())
}

/// The tar crate would unpack such a file's sparse map as its content, under another name.
fn is_pax_sparse(entry: &mut tar::Entry<impl Read>) -> io::Result<bool> {
    // For a pax header that it did not recognize, `pax_extensions` would read the whole entry.
    if entry.header().entry_type().is_pax_local_extensions() {
        return Ok(false);
    }
    let mut records = entry.pax_extensions()?.into_iter().flatten().map_while(Result::ok);
    Ok(records.any(|record| record.key_bytes().starts_with(b"GNU.sparse.")))
}

fn add_within_limit(total: &mut u64, amount: u64, limit: u64, description: &str) -> io::Result<()> {
    *total = total.saturating_add(amount);
    if *total > limit { Err(invalid(format!("a root has at most {description}"))) } else { Ok(()) }
}

/// A reader that fails once its byte budget is used up.
struct Metered<'a> {
    source: &'a mut dyn Read,
    budget: &'a Cell<u64>,
}

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let left = self.budget.get().checked_sub(count as u64);
        self.budget.set(left.ok_or_else(|| invalid("a header or the trailer is too large"))?);
        Ok(count)
    }
}
