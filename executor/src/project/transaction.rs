//! Changes to a directory of the host that are undone unless all of them succeed.
//!
//! New content is first written under temporary names. Only renames then change the project, and
//! what they replace keeps a temporary name until the last has succeeded. Every path is relative to
//! the root and is walked by descriptor, and no link is followed.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{self as at, AtFlags, FileType, Gid, Mode, OFlags, RenameFlags, Stat, Uid};
use rustix::io::Errno;

use crate::{Change, FileKind, random};

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

pub(super) struct Transaction {
    root: OwnedFd,
    umask: u32,
    is_superuser: bool,
    /// The temporary path beside each destination. A new directory is staged with all its content.
    staged: BTreeMap<PathBuf, PathBuf>,
    /// What to delete once every rename has succeeded, and whether each is a directory.
    obsolete: Vec<(PathBuf, bool)>,
    steps: Vec<Step>,
}

enum Step {
    Created { path: PathBuf, is_directory: bool },
    Renamed { from: PathBuf, to: PathBuf },
    Exchanged([PathBuf; 2]),
    ChangedMode { path: PathBuf, old: u32 },
}

impl Transaction {
    pub(super) fn begin(root: &Path) -> io::Result<Self> {
        Ok(Self {
            root: at::open(root, DIRECTORY, Mode::empty())?,
            umask: umask(),
            is_superuser: rustix::process::geteuid().is_root(),
            staged: BTreeMap::new(),
            obsolete: Vec::new(),
            steps: Vec::new(),
        })
    }

    /// Writes the new content of `path` under a temporary name. Stage a directory before its
    /// content.
    pub(super) fn stage(&mut self, path: &Path, change: &Change) -> io::Result<()> {
        let parents: Vec<_> =
            path.ancestors().skip(1).filter(|it| it.file_name().is_some()).collect();
        for parent in parents.into_iter().rev() {
            self.ensure_directory(parent)?;
        }
        if change.kind == FileKind::Directory {
            let place = self.ensure_directory(path)?;
            let directory = self.open(&place)?;
            let old = at::fstat(&directory)?.st_mode & 0o7777;
            // Its owner must be able to fill it, and to remove it.
            let mode = self.mode(change, old) | old & !0o777 | 0o700;
            if mode != old {
                at::fchmod(directory, Mode::from(mode))?;
                self.steps.push(Step::ChangedMode { path: place, old });
            }
            return Ok(());
        }
        let (place, old) = self.reserve(path)?;
        let (parent, name) = self.open_parent(&place)?;
        let created = Step::Created { path: place.clone(), is_directory: false };
        if let Some(target) = &change.target {
            at::symlinkat(target, &parent, name)?;
            self.steps.push(created);
            return self.set_owner(&parent, name, old.as_ref());
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(at::openat(&parent, name, flags, Mode::from(0o600))?);
        self.steps.push(created);
        file.write_all(change.content.as_deref().unwrap_or_default())?;
        self.set_owner(&parent, name, old.as_ref())?;
        let old_mode = old.map(|it| it.st_mode).filter(|it| FileType::from_raw_mode(*it).is_file());
        at::fchmod(&file, Mode::from(self.mode(change, old_mode.unwrap_or(0))))?;
        // After a power cut, the rename could otherwise be on the disk without the content.
        if old.is_some() { file.sync_data() } else { Ok(()) }
    }

    /// The paths to give to [`Self::put_in_place`].
    pub(super) fn destinations(&self) -> Vec<PathBuf> {
        self.staged.keys().cloned().collect()
    }

    /// Delete a directory's content before the directory, and all before [`Self::put_in_place`].
    pub(super) fn delete(&mut self, path: &Path, is_directory: bool) -> io::Result<()> {
        let place = if is_directory { path.into() } else { temporary_beside(path)? };
        if !is_directory {
            self.rename(path, &place)?;
        }
        // If a parent directory is replaced, this path moves with it to its temporary name.
        self.obsolete.push((self.locate(&place), is_directory));
        Ok(())
    }

    pub(super) fn put_in_place(&mut self, destination: &Path) -> io::Result<()> {
        let temporary = self.locate(destination);
        let Some(old) = self.stat(destination)? else {
            return self.rename(&temporary, destination);
        };
        match self.exchange(&temporary, destination) {
            Ok(()) => self.steps.push(Step::Exchanged([temporary.clone(), destination.into()])),
            // Some file systems, such as NFS, cannot exchange.
            Err(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP) => {
                let spare = temporary_beside(destination)?;
                self.rename(destination, &spare)?;
                self.rename(&temporary, destination)?;
                self.rename(&spare, &temporary)?;
            }
            Err(error) => return Err(error.into()),
        }
        self.obsolete.push((temporary, is_directory(&old)));
        Ok(())
    }

    /// Keeps the changes, and deletes what they replaced. An error names the first path left
    /// behind.
    pub(super) fn commit(mut self) -> Result<(), (PathBuf, io::Error)> {
        self.steps.clear();
        // Sorted, a directory comes before what it holds.
        self.obsolete.sort();
        let mut outcome = Ok(());
        for (path, is_directory) in self.obsolete.iter().rev() {
            match self.unlink(path, *is_directory) {
                // A directory that holds files which the guest never saw is kept.
                Ok(()) | Err(Errno::NOTEMPTY) => {}
                Err(error) => outcome = outcome.and(Err((path.clone(), error.into()))),
            }
        }
        outcome
    }

    /// Returns the directory's path until the commit, creating it if necessary.
    fn ensure_directory(&mut self, path: &Path) -> io::Result<PathBuf> {
        let place = self.locate(path);
        if self.stat(&place)?.is_some_and(|it| is_directory(&it)) {
            return Ok(place);
        }
        let (place, old) = self.reserve(path)?;
        let (parent, name) = self.open_parent(&place)?;
        at::mkdirat(&parent, name, Mode::from(0o777))?;
        self.steps.push(Step::Created { path: place.clone(), is_directory: true });
        self.set_owner(&parent, name, old.as_ref())?;
        Ok(place)
    }

    /// Chooses where to stage `path`, and returns that with the metadata of what it will replace.
    fn reserve(&mut self, path: &Path) -> io::Result<(PathBuf, Option<Stat>)> {
        let place = self.locate(path);
        if place != path {
            return Ok((place, None));
        }
        let temporary = temporary_beside(path)?;
        self.staged.insert(place, temporary.clone());
        Ok((temporary, self.stat(path)?))
    }

    /// The path below a temporary name, if it or a directory above it is staged.
    fn locate(&self, path: &Path) -> PathBuf {
        let below = |top: &Path| {
            Some(self.staged.get(top)?.iter().chain(path.strip_prefix(top).ok()?).collect())
        };
        path.ancestors().find_map(below).unwrap_or_else(|| path.into())
    }

    /// A file may keep the permissions that it had, but gains none that the umask withholds.
    fn mode(&self, change: &Change, old: u32) -> u32 {
        change.mode & 0o777 & (old | !self.umask)
    }

    /// A replacement keeps the old owner. A new file that the superuser writes gets its directory's
    /// owner.
    fn set_owner(&self, parent: &OwnedFd, name: &OsStr, old: Option<&Stat>) -> io::Result<()> {
        let wanted = match old {
            Some(old) => *old,
            None if self.is_superuser => at::fstat(parent)?,
            None => return Ok(()),
        };
        let now = at::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let user = (self.is_superuser && wanted.st_uid != now.st_uid).then_some(wanted.st_uid);
        let group = (wanted.st_gid != now.st_gid).then_some(wanted.st_gid);
        if user.is_none() && group.is_none() {
            return Ok(());
        }
        let (user, group) = (user.map(Uid::from_raw), group.map(Gid::from_raw));
        match at::chownat(parent, name, user, group, AtFlags::SYMLINK_NOFOLLOW) {
            // An ordinary user can give a file only to a group of their own.
            Err(Errno::PERM | Errno::INVAL) if !self.is_superuser => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        self.rename_unrecorded(from, to)?;
        self.steps.push(Step::Renamed { from: from.into(), to: to.into() });
        Ok(())
    }

    /// Both paths must be in the same directory.
    fn rename_unrecorded(&self, from: &Path, to: &Path) -> Result<(), Errno> {
        let (parent, name) = self.open_parent(from)?;
        at::renameat(&parent, name, &parent, to.file_name().unwrap_or_default())
    }

    /// Both paths must be in the same directory.
    fn exchange(&self, first: &Path, second: &Path) -> Result<(), Errno> {
        let ((parent, name), other) = (self.open_parent(first)?, second.file_name());
        at::renameat_with(&parent, name, &parent, other.unwrap_or_default(), RenameFlags::EXCHANGE)
    }

    fn unlink(&self, path: &Path, is_directory: bool) -> Result<(), Errno> {
        let (parent, name) = self.open_parent(path)?;
        at::unlinkat(parent, name, if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() })
    }

    fn stat(&self, path: &Path) -> Result<Option<Stat>, Errno> {
        let (parent, name) = self.open_parent(path)?;
        match at::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            found => found.map(Some),
        }
    }

    fn open_parent<'a>(&self, path: &'a Path) -> Result<(OwnedFd, &'a OsStr), Errno> {
        Ok((self.open(path.parent().unwrap_or(path))?, path.file_name().unwrap_or_default()))
    }

    fn open(&self, directory: &Path) -> Result<OwnedFd, Errno> {
        let root = rustix::io::fcntl_dupfd_cloexec(&self.root, 0)?;
        directory
            .iter()
            .try_fold(root, |parent, name| at::openat(parent, name, DIRECTORY, Mode::empty()))
    }

    fn undo(&self, step: &Step) -> Result<(), Errno> {
        match step {
            Step::Created { path, is_directory } => self.unlink(path, *is_directory),
            Step::Renamed { from, to } => self.rename_unrecorded(to, from),
            Step::Exchanged([first, second]) => self.exchange(first, second),
            Step::ChangedMode { path, old } => at::fchmod(self.open(path)?, Mode::from(*old)),
        }
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        for step in self.steps.iter().rev() {
            // Stop if a rename cannot be undone, since a temporary name may hold the user's
            // content.
            if self.undo(step).is_err() && matches!(step, Step::Renamed { .. } | Step::Exchanged(_))
            {
                break;
            }
        }
    }
}

fn is_directory(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode).is_dir()
}

fn temporary_beside(path: &Path) -> io::Result<PathBuf> {
    Ok(path.with_file_name(format!(".oncevm-{}", random::new_id().map_err(io::Error::other)?)))
}

/// Reads `/proc`, since `umask(2)` cannot read the mask without changing it for other threads too.
fn umask() -> u32 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let text = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    text.and_then(|text| u32::from_str_radix(text.trim(), 8).ok()).unwrap_or(0o022)
}
