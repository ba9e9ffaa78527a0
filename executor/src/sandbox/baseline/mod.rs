//! The host's copy of a workspace as it was at the baseline, from which patches are made.
//!
//! The agent keeps only hashes.

mod archive;
mod index;
mod moves;
mod walk;

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use oncevm_protocol::{Kind, Request, paths};

pub(crate) use self::archive::Baseline;
use self::archive::{Contents, Recorder};
use self::walk::Walk;
use super::Sandbox;
use crate::guest::Session;
use crate::job::user::{blame_request, check_user};
use crate::project::{Blob, write_patch};
use crate::scheduler::{Scheduler, block_on};
use crate::{Change, ChangeKind, Changes, Error, FileKind, Job, lock};

/// A path, with what it was and what it is.
type Difference = (PathBuf, [Option<Blob>; 2]);

impl Sandbox {
    /// Returns the changes to `/workspace` since the baseline, as a patch for `git apply`. It leaves
    /// out `.git`, caches, and new files that Git would ignore, unless a file was moved there. It is
    /// empty if nothing has changed.
    pub fn patch(&self) -> Result<Vec<u8>, Error> {
        self.patch_of("")
    }

    /// Like [`Self::patch`] for one directory in `/workspace`, such as a clone, with paths from there.
    pub fn patch_of(&self, directory: impl AsRef<Path>) -> Result<Vec<u8>, Error> {
        let directory = in_workspace(directory.as_ref())?;
        let (differences, uses_sha256) = self.compare(&directory)?;
        Ok(as_patch(
            &differences,
            |path| path.strip_prefix(&directory).ok().map(Into::into),
            uses_sha256,
        ))
    }

    /// The changes that [`Self::patch`] holds, in the form that [`crate::Project`] takes. Unlike a
    /// [diff](Self::diff), they leave out what was installed or built.
    pub fn workspace_changes(&self) -> Result<Changes, Error> {
        Ok(as_changes(self.compare("".as_ref())?.0))
    }

    /// For the MCP server: both from one reading of the files. The patch's paths start with `prefix`.
    #[doc(hidden)]
    pub fn workspace_changes_and_patch(&self, prefix: &Path) -> Result<(Changes, Vec<u8>), Error> {
        let (differences, uses_sha256) = self.compare("".as_ref())?;
        let patch = as_patch(&differences, |path| Some(prefix.join(path)), uses_sha256);
        Ok((as_changes(differences), patch))
    }

    /// Like [`Self::write_tar_as`] and then [`Self::reset_diff`], for a project. A patch then has the
    /// changes to all of its files, even those that its ignore files name.
    pub fn write_tar_as_baseline(
        &self,
        user: Option<&str>,
        directory: impl AsRef<Path>,
        tar: impl Read,
    ) -> Result<(), Error> {
        let (directory, mut written) = (in_workspace(directory.as_ref())?, BTreeSet::new());
        let mut room = self.ceilings().changes_bytes;
        let (git, user) = (directory.join(".git"), user.map(check_user).transpose()?);
        let has_repository = self.list_as(user, &git).is_ok();
        self.unpack(user, &directory, tar, |path| {
            if has_repository && path.starts_with(&git) {
                let problem = "the directory already has a repository; remove its .git first";
                return Err(Error::invalid("archive", problem));
            }
            walk::spend(&mut room, path)?;
            written.insert(path.to_owned());
            Ok(())
        })
        .map_err(blame_request)?;
        self.rebase(written)
    }

    /// What later patches are relative to. A copy or a saved sandbox must take it along.
    pub(crate) fn baseline(&self) -> Baseline {
        lock(&self.baseline).clone()
    }

    pub(crate) fn set_baseline(&self, baseline: Baseline) {
        *lock(&self.baseline) = baseline;
    }

    /// Keeps the files that the sandbox has just been given.
    pub(super) fn record_first_baseline(&self, job: &Job) {
        if self.recipe().may_fill_workspace() {
            let given = job.files.iter().filter_map(|(path, _)| in_workspace(path).ok());
            return self.set_baseline(self.read_baseline(given.collect()));
        }
        let mut recorder = self.recorder();
        let recorded = job.files.iter().try_for_each(|(path, upload)| {
            let path = in_workspace(path)?;
            if walk::is_in_git(&path) { Ok(()) } else { recorder.upload(&path, upload) }
        });
        self.set_baseline(recorder.finish(recorded));
    }

    /// `tracked` names files to keep even if they are ignored, beside those that are kept now.
    pub(super) fn rebase(&self, mut tracked: BTreeSet<PathBuf>) -> Result<(), Error> {
        let _active = self.activity.begin()?;
        let _script = block_on(self.script.acquire(&Scheduler::Thread, None))?;
        self.session.call(Request::Rebase)?;
        tracked.extend(self.baseline().contents().iter().flat_map(Contents::paths));
        // The old one gives up its part of the tenant's share first.
        self.set_baseline(Baseline::Lost("it is being replaced".into()));
        self.set_baseline(self.read_baseline(tracked));
        self.session.check()
    }

    fn read_baseline(&self, tracked: BTreeSet<PathBuf>) -> Baseline {
        let mut recorder = self.recorder();
        let recorded =
            self.walk(tracked).run("".as_ref(), &mut |path, kind, mode, content| match kind {
                Kind::Symlink => recorder.link(path, content),
                _ => recorder.file(path, mode, content),
            });
        recorder.finish(recorded.map(drop))
    }

    fn recorder(&self) -> Recorder<'_> {
        Recorder::new(self.shared(), self.tenant(), self.writable_bytes())
    }

    fn walk(&self, tracked: BTreeSet<PathBuf>) -> Walk<'_> {
        let names_bytes = self.ceilings().changes_bytes;
        Walk::new(&self.session, self.recipe(), tracked, names_bytes, self.writable_bytes())
    }

    fn writable_bytes(&self) -> u64 {
        let machine = &self.recipe().machine;
        u64::from(machine.scratch_mib.unwrap_or(machine.writable_mib)) << 20
    }

    /// Also says whether the repository in `directory` uses SHA-256.
    fn compare(&self, directory: &Path) -> Result<(Vec<Difference>, bool), Error> {
        let _active = self.activity.begin()?;
        let (differences, uses_sha256) = self.compare_with(BTreeSet::new(), directory)?;
        let (names, content) = (self.ceilings().changes_bytes, self.writable_bytes());
        let moved =
            moves::moved_to_ignored(&self.session, &differences, directory, names, content)?;
        if moved.is_empty() {
            return Ok((differences, uses_sha256));
        }
        drop(differences);
        self.compare_with(moved, directory)
    }

    /// The files in `tracked` count even if they are ignored.
    fn compare_with(
        &self,
        mut tracked: BTreeSet<PathBuf>,
        directory: &Path,
    ) -> Result<(Vec<Difference>, bool), Error> {
        let (ceilings, mut old) = (self.ceilings(), self.baseline().contents()?);
        let (mut differences, mut room) = (Vec::new(), ceilings.changes_bytes);
        let mut keep = |path: &Path, blobs: [Option<Blob>; 2], room: &mut u64| {
            *room = room.saturating_sub(blobs.iter().flatten().map(Blob::len).sum());
            differences.push((path.to_owned(), blobs));
            if differences.len() as u64 <= ceilings.changes {
                return Ok(());
            }
            let problem = format!("the patch would have over {} files", ceilings.changes);
            Err(Error::Changes { problem })
        };
        tracked.extend(old.paths());
        let walk = self.walk(tracked);
        let uses_sha256 = walk.run(directory, &mut |path, kind, mode, content| {
            let blobs = old.take_if_differs(path, (kind, mode), content, room)?;
            blobs.map_or(Ok(()), |blobs| keep(path, blobs, &mut room))
        })?;
        for path in Vec::from_iter(old.paths().filter(|path| path.starts_with(directory))) {
            keep(&path, [old.take(&path, room)?, None], &mut room)?;
        }
        differences.sort_unstable_by(|first, second| first.0.cmp(&second.0));
        Ok((differences, uses_sha256))
    }
}

fn as_patch(
    differences: &[Difference],
    name: impl Fn(&Path) -> Option<PathBuf>,
    uses_sha256: bool,
) -> Vec<u8> {
    let named = (differences.iter())
        .filter_map(|(path, [old, new])| Some((name(path)?, [old.as_ref(), new.as_ref()])));
    write_patch(named, uses_sha256)
}

/// A file that has become a directory is the only directory that is listed.
fn as_changes(differences: Vec<Difference>) -> Changes {
    let parents: BTreeSet<PathBuf> = (differences.iter().filter(|(_, [_, new])| new.is_some()))
        .flat_map(|(path, _)| path.ancestors().skip(1).map(PathBuf::from))
        .collect();
    let list = differences.into_iter().filter_map(|(path, [old, new])| {
        let absolute = Path::new(paths::WORKSPACE).join(&path);
        Some(match (old, new) {
            (None, new) => new?.into_change(absolute, ChangeKind::Added),
            (Some(_), Some(new)) => new.into_change(absolute, ChangeKind::Modified),
            (Some(old), None) if parents.contains(&path) => Change {
                change: ChangeKind::Modified,
                kind: FileKind::Directory,
                mode: 0o755,
                size: 0,
                ..old.into_change(absolute, ChangeKind::Deleted)
            },
            (Some(old), None) => old.into_change(absolute, ChangeKind::Deleted),
        })
    });
    let mut list = Vec::from_iter(list);
    list.sort_unstable_by(|first, second| first.path.as_os_str().cmp(second.path.as_os_str()));
    Changes { list, ..Changes::default() }
}

/// The same path, relative to the workspace.
fn in_workspace(path: &Path) -> Result<PathBuf, Error> {
    let absolute = Session::locate(path)?;
    let inside = absolute.strip_prefix(paths::WORKSPACE).ok();
    let inside = inside.filter(|it| it.components().all(|part| part != Component::ParentDir));
    let outside = || Error::invalid("path", "it must be in /workspace, with no ..");
    Ok(inside.ok_or_else(outside)?.components().collect())
}
