//! Reads the files of a workspace that Git would see. It never enters an ignored directory, so what
//! was installed or built there costs nothing. The guest decides all that it finds.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read};
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use oncevm_image::Recipe;
use oncevm_protocol::{Kind, Source, paths};

use super::index;
use crate::Error;
use crate::guest::{Entries, Listed, Reader, Session};
use crate::job::source::separate_path;
use crate::project::{MAX_DEPTH, add_patterns, is_git};

/// Directories that are left out even if no ignore file names them, by their name or by a file in them.
const CACHES: [&str; 2] = ["__pycache__", "node_modules"];
const CACHE_MARKERS: [&str; 2] = ["CACHEDIR.TAG", "pyvenv.cfg"];
const UPLOAD_PREFIX: &[u8] = b".oncevm-upload-";
/// Compiled rules take far more memory than their text. This bounds those that apply at once.
const MAX_RULES_BYTES: u64 = 256 << 10;
/// Rules can be written to make compiling and matching slow. Real ones take a fraction of this.
const MAX_RULES_TIME: Duration = Duration::from_secs(30);
/// What a path costs in memory, beyond its bytes.
const PATH_OVERHEAD: u64 = 128;
/// So many files are asked for at once, which saves round trips.
const BATCH: usize = 16;
/// As for a diff, it does not matter which user made a file.
pub(super) const ROOT: Option<&str> = Some("0:0");

/// Gets a path from the workspace, its kind and mode, and a file's content or a link's target.
pub(super) type Visit<'a> = &'a mut dyn FnMut(&Path, Kind, u32, &mut dyn Read) -> Result<(), Error>;

pub(super) struct Walk<'a> {
    session: &'a Arc<Session>,
    source: Option<PathBuf>,
    /// Files that count even if they are ignored.
    tracked: BTreeSet<PathBuf>,
    /// The rules of each directory from the top down, with their size and whether it is a repository.
    rules: Vec<(Gitignore, u64, bool)>,
    /// How much more may be spent on names, ignore files and indexes, and on content.
    names_room: u64,
    content_room: u64,
    rules_time: Duration,
    uses_sha256: bool,
}

impl<'a> Walk<'a> {
    pub(super) fn new(
        session: &'a Arc<Session>,
        recipe: &Recipe,
        tracked: BTreeSet<PathBuf>,
        names_room: u64,
        content_room: u64,
    ) -> Self {
        let (source, rules) = (separate_path(recipe), Vec::new());
        let (rules_time, uses_sha256) = (Duration::ZERO, false);
        Self { session, source, tracked, rules, names_room, content_room, rules_time, uses_sha256 }
    }

    /// Visits what is below `only`, and says whether the repository that has it uses SHA-256.
    pub(super) fn run(mut self, only: &Path, visit: Visit) -> Result<bool, Error> {
        self.enter("".as_ref(), false, only, visit).map(|()| self.uses_sha256)
    }

    fn enter(
        &mut self,
        directory: &Path,
        mut is_ignored: bool,
        only: &Path,
        visit: Visit,
    ) -> Result<(), Error> {
        if self.rules.len() > MAX_DEPTH {
            return Err(refusal(format!("{directory:?} is over {MAX_DEPTH} directories deep")));
        }
        let entries = self.list(directory)?;
        let has =
            |name: &str, kind| entries.iter().any(|it| it.path.ends_with(name) && it.kind == kind);
        let is_above = only.starts_with(directory);
        is_ignored |= CACHE_MARKERS.iter().any(|name| has(name, Kind::File));
        is_ignored &= !is_above;
        let is_repository = has(".git", Kind::Directory) || has(".git", Kind::File);
        if is_repository {
            let uses_sha256 = self.read_index(directory, has(".git", Kind::File))?;
            self.uses_sha256 = if is_above { uses_sha256 } else { self.uses_sha256 };
        }
        let files =
            [(".git/info/exclude", is_repository), (".gitignore", has(".gitignore", Kind::File))];
        let files = files.into_iter().filter(|it| it.1).map(|it| it.0);
        self.push_rules(directory, files, is_repository)?;

        let (mut regular, mut has_reached) = (Vec::new(), directory.starts_with(only));
        for entry in &entries {
            let (path, is_directory) = (&entry.path, entry.kind == Kind::Directory);
            let is_on_the_way = is_directory && only.starts_with(path);
            let is_ignored = is_ignored || self.timed(|walk| walk.ignores(path, is_directory))?;
            if is_in_git(path) || self.is_ours(path) {
                continue;
            } else if is_on_the_way {
                has_reached = true;
            } else if !directory.starts_with(only) || (is_ignored && !self.is_tracked(path)) {
                continue;
            }
            match (entry.kind, &entry.target) {
                (Kind::Directory, _) => self.enter(path, is_ignored, only, visit)?,
                (Kind::File, _) => regular.push(entry),
                (Kind::Symlink, Some(target)) => {
                    visit(path, Kind::Symlink, 0, &mut target.as_os_str().as_bytes())?;
                }
                _ => {}
            }
        }
        self.rules.pop();
        if !has_reached {
            let problem = format!("{:?} is not a directory", absolute(only));
            return Err(Error::Guest { kind: ErrorKind::NotFound, problem });
        }
        regular.chunks(BATCH).try_for_each(|batch| self.visit_files(batch, visit))
    }

    /// A process may remove a file or a directory while this runs, which then counts as absent.
    fn visit_files(&mut self, files: &[&Listed], visit: Visit) -> Result<(), Error> {
        let request = |file: &Listed, user| {
            let path = absolute(&file.path);
            Reader::request(self.session, user, Source::File(path.as_os_str().as_bytes()))
        };
        // Naming a user costs the guest a lookup for each file, so that is only the second try.
        let readers = files.iter().map(|it| request(it, None)).collect::<Result<Vec<_>, _>>()?;
        for (file, reader) in files.iter().zip(readers) {
            let opened = match reader.opened() {
                Err(Error::Guest { kind: ErrorKind::PermissionDenied, .. }) => {
                    request(file, ROOT)?.opened()
                }
                other => other,
            };
            let Some(reader) = if_exists(opened)? else { continue };
            let mut content = reader.take(self.content_room + 1);
            visit(&file.path, Kind::File, file.mode, &mut content)?;
            self.content_room = content.limit().checked_sub(1).ok_or_else(too_much_content)?;
        }
        Ok(())
    }

    /// With paths from the workspace.
    fn list(&mut self, directory: &Path) -> Result<Vec<Listed>, Error> {
        let (whole, mut list) = (absolute(directory), Vec::new());
        let opened =
            Entries::open_as(self.session, ROOT, Source::Directory(whole.as_os_str().as_bytes()));
        let Some(mut entries) = if_exists(opened)? else { return Ok(list) };
        while let Some(listed) = entries.next()? {
            let name = listed.path.file_name().filter(|_| listed.path.parent() == Some(&whole));
            let path = directory.join(name.ok_or_else(|| entries.malformed())?);
            for kept in [&path].into_iter().chain(&listed.target) {
                spend(&mut self.names_room, kept)?;
            }
            list.push(Listed { path, ..listed });
        }
        Ok(list)
    }

    /// Reads up to `max` bytes of a file that need not exist.
    fn read(&mut self, path: &Path, max: u64) -> Result<Vec<u8>, Error> {
        let (whole, mut bytes) = (Session::locate(path)?, Vec::new());
        let max = max.min(self.names_room);
        if let Some(file) = if_exists(Reader::open_as(
            self.session,
            ROOT,
            Source::File(whole.as_os_str().as_bytes()),
        ))? {
            let failed = |cause: io::Error| cause.downcast().unwrap_or_else(refusal);
            file.take(max.saturating_add(1)).read_to_end(&mut bytes).map_err(failed)?;
        }
        if bytes.len() as u64 > max {
            return Err(refusal(format!("{whole:?} is too large")));
        }
        self.names_room -= bytes.len() as u64;
        Ok(bytes)
    }

    /// Adds what the repository tracks, and says whether it uses SHA-256.
    fn read_index(&mut self, directory: &Path, is_elsewhere: bool) -> Result<bool, Error> {
        let mut git = directory.join(".git");
        if is_elsewhere {
            let link = self.read(&git, 4096)?;
            let Some(target) = link.strip_prefix(b"gitdir:") else { return Ok(false) };
            git = directory.join(OsStr::from_bytes(target.trim_ascii()));
        }
        let (bytes, mut spent) = (self.read(&git.join("index"), u64::MAX)?, Ok(()));
        let uses_sha256 = index::read(&bytes, |name| {
            let path = directory.join(OsStr::from_bytes(name));
            spent = spend(&mut self.names_room, &path);
            self.tracked.insert(path);
            spent.is_ok()
        });
        spent.map(|()| uses_sha256.unwrap_or_default())
    }

    fn push_rules<'n>(
        &mut self,
        directory: &Path,
        files: impl Iterator<Item = &'n str>,
        is_repository: bool,
    ) -> Result<(), Error> {
        let (mut builder, mut size) = (GitignoreBuilder::new(absolute(directory)), 0);
        let room = MAX_RULES_BYTES - self.rules.iter().map(|it| it.1).sum::<u64>();
        for name in files {
            let text = self.read(&directory.join(name), room - size)?;
            size += text.len() as u64;
            add_patterns(&mut builder, &text);
        }
        let unusable =
            |cause| refusal(format!("cannot use the ignore files in {directory:?}: {cause}"));
        let rules = self.timed(|_| builder.build())?.map_err(unusable)?;
        self.rules.push((rules, size, is_repository));
        Ok(())
    }

    /// Counts the time that work on the guest's rules takes.
    fn timed<T>(&mut self, work: impl FnOnce(&Self) -> T) -> Result<T, Error> {
        self.session.check()?;
        if self.rules_time > MAX_RULES_TIME {
            return Err(refusal("the ignore files take too long to apply"));
        }
        let (started, outcome) = (Instant::now(), work(self));
        self.rules_time += started.elapsed();
        Ok(outcome)
    }

    /// The nearest file with a rule that matches decides. None from outside a repository applies in it.
    fn ignores(&self, path: &Path, is_directory: bool) -> bool {
        let (top, whole) = (self.rules.iter().rposition(|it| it.2).unwrap_or(0), absolute(path));
        let mut matches =
            self.rules[top..].iter().rev().map(|it| it.0.matched(&whole, is_directory));
        let is_cache = || is_directory && CACHES.iter().any(|name| path.ends_with(name));
        matches.find(|it| !it.is_none()).map_or_else(is_cache, |it| it.is_ignore())
    }

    /// Whether it is tracked, or has a tracked file below it.
    fn is_tracked(&self, path: &Path) -> bool {
        let mut from_here =
            self.tracked.range::<Path, _>((Bound::Included(path), Bound::Unbounded));
        from_here.next().is_some_and(|it| it.starts_with(path))
    }

    /// A job's source, or part of an upload that is under way.
    fn is_ours(&self, path: &Path) -> bool {
        self.source.as_ref().is_some_and(|source| source.file_name() == path.file_name())
            || path.file_name().is_some_and(|name| name.as_bytes().starts_with(UPLOAD_PREFIX))
    }
}

pub(super) fn is_in_git(path: &Path) -> bool {
    path.iter().any(is_git)
}

/// Counts a path that the host is about to keep in memory.
pub(super) fn spend(room: &mut u64, path: &Path) -> Result<(), Error> {
    let left = room.checked_sub(path.as_os_str().len() as u64 + PATH_OVERHEAD);
    *room =
        left.ok_or_else(|| refusal("the workspace's names exceed the ceiling changes_bytes"))?;
    Ok(())
}

pub(super) fn absolute(path: &Path) -> PathBuf {
    Path::new(paths::WORKSPACE).components().chain(path.components()).collect()
}

pub(super) fn if_exists<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(Error::Guest { kind: ErrorKind::NotFound | ErrorKind::NotADirectory, .. }) => Ok(None),
        other => other.map(Some),
    }
}

pub(super) fn too_much_content() -> Error {
    refusal("the files are larger than the sandbox's writable space")
}

fn refusal(problem: impl ToString) -> Error {
    Error::Changes { problem: problem.to_string() }
}
