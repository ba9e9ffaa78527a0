//! Writes a guest's changes back. Every path is walked by descriptor, and no link is followed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{self as at, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::{Project, Stamp, is_git, refusal};
use crate::{Change, ChangeKind, Changes, Error, FileKind, random};

const SET_ID_BITS: u32 = 0o6000;

impl Project {
    /// Makes the changes in the folder, and returns how many there were.
    ///
    /// It writes nothing if one of them is in `.git`, is set-ID, lies behind a link, makes a link
    /// lead out of the folder, or is to a file that has changed here since [`Self::open`].
    pub fn apply(&self, changes: &Changes) -> Result<usize, Error> {
        let selected = self.select(changes)?;
        selected
            .iter()
            .try_for_each(|(path, change)| self.check_harmless(path, change, &selected))?;
        self.check_links(&selected)?;
        let failed =
            |path: &Path, cause| Error::host_file("write back", &self.root.join(path), cause);
        // What only has to go goes last, so that a full disk loses no file that was moved.
        let is_replaced = |path: &Path| {
            selected
                .get(path)
                .is_some_and(|it| it.change != ChangeKind::Deleted && self.must_remove(path, it))
        };
        let removals = selected.iter().rev().filter(|(path, it)| self.must_remove(path, it));
        let (first, last): (Vec<_>, _) =
            removals.partition(|(path, _)| path.ancestors().any(is_replaced));
        let remove = |(path, change): (&&Path, &&Change)| {
            self.remove(path, change).map_err(|cause| failed(path, cause))
        };
        first.into_iter().try_for_each(remove)?;
        let umask = umask();
        for (path, change) in selected.iter().filter(|(_, it)| it.change != ChangeKind::Deleted) {
            self.make(path, change, umask).map_err(|cause| failed(path, cause))?;
        }
        last.into_iter().try_for_each(remove)?;
        Ok(selected.len())
    }

    fn check_harmless(
        &self,
        path: &Path,
        change: &Change,
        all: &BTreeMap<&Path, &Change>,
    ) -> Result<(), Error> {
        let stays = change.change != ChangeKind::Deleted;
        if path.iter().any(is_git) {
            Err(refusal(path, "it is in .git"))
        } else if stays && change.kind == FileKind::File && change.mode & SET_ID_BITS != 0 {
            Err(refusal(path, "it is set-user-ID or set-group-ID"))
        } else if stays && self.must_remove(path, change) && self.holds_more(path, all) {
            Err(refusal(path, "it replaces a folder that holds files which were not copied"))
        } else {
            Ok(())
        }
    }

    fn holds_more(&self, folder: &Path, all: &BTreeMap<&Path, &Change>) -> bool {
        let is_folder = self.entries.get(folder) == Some(&Stamp::Folder);
        let children = is_folder.then(|| self.root.join(folder).read_dir().ok()).flatten();
        let mut paths =
            children.into_iter().flatten().flatten().map(|it| folder.join(it.file_name()));
        paths.any(|path| !all.contains_key(&*path) || self.holds_more(&path, all))
    }

    /// A file or a link is replaced by renaming another over it.
    fn must_remove(&self, path: &Path, change: &Change) -> bool {
        let was_folder = self.entries.get(path).map(|stamp| *stamp == Stamp::Folder);
        change.change == ChangeKind::Deleted
            || was_folder == Some(change.kind != FileKind::Directory)
    }

    fn remove(&self, path: &Path, change: &Change) -> io::Result<()> {
        let is_folder = self.entries.get(path) == Some(&Stamp::Folder);
        let flags = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        match at::unlinkat(self.open_parent(path)?, path.file_name().unwrap_or_default(), flags) {
            // What the guest never saw stays, with its folder.
            Err(Errno::NOTEMPTY) if change.change == ChangeKind::Deleted => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    fn make(&self, path: &Path, change: &Change, umask: u32) -> io::Result<()> {
        let (parent, name) = (self.open_parent(path)?, path.file_name().unwrap_or_default());
        // It may keep the access that it had, but gains none that the umask withholds.
        let mode = |before: u32| change.mode & 0o777 & (before | !umask);
        if change.kind == FileKind::Directory {
            let folder = enter(&parent, name.as_ref())?;
            let before = at::fstat(&folder)?.st_mode & 0o7777;
            // Its owner must be able to fill it, and to remove it.
            return Ok(at::fchmod(folder, Mode::from(mode(before) | before & !0o777 | 0o700))?);
        }
        let before = match self.entries.get(path) {
            Some(Stamp::Other { mode, .. }) if FileType::from_raw_mode(*mode).is_file() => *mode,
            _ => 0,
        };
        let draft = format!(".oncevm-{}", random::new_id().map_err(io::Error::other)?);
        let drafted = match &change.target {
            Some(target) => at::symlinkat(target, &parent, &draft).map_err(io::Error::from),
            None => write_new(&parent, &draft, change, mode(before)),
        };
        let placed = drafted.and_then(|()| Ok(at::renameat(&parent, &draft, &parent, name)?));
        placed.inspect_err(|_| _ = at::unlinkat(&parent, &draft, AtFlags::empty()))
    }

    fn open_parent(&self, path: &Path) -> io::Result<OwnedFd> {
        let mut names = path.parent().into_iter().flatten();
        names.try_fold(File::open(&self.root)?.into(), |folder, name| enter(&folder, name.as_ref()))
    }
}

/// The system call cannot read it without changing it, under the feet of other threads.
fn umask() -> u32 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let text = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    text.and_then(|text| u32::from_str_radix(text.trim(), 8).ok()).unwrap_or(0o022)
}

/// Makes the folder if it is missing.
fn enter(parent: &OwnedFd, name: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let open = || at::openat(parent, name, flags, Mode::empty());
    Ok(open().or_else(|error| match error {
        Errno::NOENT => at::mkdirat(parent, name, Mode::from(0o777)).and_then(|()| open()),
        other => Err(other),
    })?)
}

fn write_new(parent: &OwnedFd, name: &str, change: &Change, mode: u32) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(at::openat(parent, name, flags, Mode::from(0o600))?);
    file.write_all(change.content.as_deref().unwrap_or_default())?;
    Ok(at::fchmod(&file, Mode::from(mode))?)
}
