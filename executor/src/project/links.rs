//! Checks where symbolic links will point once a guest's changes are applied.

use std::collections::BTreeMap;
use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;

use super::{Project, Stamp, is_git, refusal};
use crate::{Change, ChangeKind, Error, FileKind};

/// Limits the work of resolving a link, since the guest chooses the targets.
const MAX_STEPS: usize = 512;

impl Project {
    /// Refuses a new link that may point outside the project or into `.git`, and changes that make
    /// an existing link do so.
    pub(super) fn check_links(&self, all: &BTreeMap<&Path, &Change>) -> Result<(), Error> {
        let escapes = |path: &Path, change: &Change| {
            let target = change.target.as_ref();
            target.is_some_and(|it| !stays_inside(path, it) || self.leads_out(path, all))
        };
        if let Some((path, _)) = all.iter().find(|(path, change)| escapes(path, change)) {
            return Err(refusal(
                path,
                "it is a link that may lead out of the directory, or into .git",
            ));
        }
        // Only a change to a link can alter where another link points.
        if !all.iter().any(|(path, change)| change.target.is_some() || self.was_link(path)) {
            return Ok(());
        }
        for link in self.links_on_host()?.iter().filter(|it| !all.contains_key(it.as_path())) {
            if self.leads_out(link, all)
                && self.resolve_link(link, all) != self.resolve_link(link, &BTreeMap::new())
            {
                let problem = "this link would come to lead out of the directory, or into .git";
                return Err(refusal(link, problem));
            }
        }
        Ok(())
    }

    /// Lists every link in the project, including ignored ones and those in `.git`.
    fn links_on_host(&self) -> Result<Vec<PathBuf>, Error> {
        let (mut links, mut directories) = (Vec::new(), vec![PathBuf::new()]);
        while let Some(directory) = directories.pop() {
            let absolute = self.root.join(&directory);
            let unreadable = |cause| Error::host_file("list", &absolute, cause);
            let entries = match absolute.read_dir() {
                // For example, a database's files that belong to another user.
                Err(error) if matches!(error.kind(), PermissionDenied | NotFound) => continue,
                entries => entries.map_err(unreadable)?,
            };
            for entry in entries {
                let entry = entry.map_err(unreadable)?;
                let kind = entry.file_type().map_err(unreadable)?;
                if kind.is_dir() {
                    directories.push(directory.join(entry.file_name()));
                } else if kind.is_symlink() {
                    links.push(directory.join(entry.file_name()));
                }
            }
        }
        Ok(links)
    }

    fn was_link(&self, path: &Path) -> bool {
        matches!(self.entries.get(path), Some(Stamp::Other { mode, .. })
            if FileType::from_raw_mode(*mode).is_symlink())
    }

    fn leads_out(&self, link: &Path, changes: &BTreeMap<&Path, &Change>) -> bool {
        match self.resolve_link(link, changes) {
            Ok(end) => end.strip_prefix(&self.root).map_or(true, |it| it.iter().any(is_git)),
            Err(Unresolved::Loop) => false,
            Err(Unresolved::TooManySteps) => true,
        }
    }

    fn resolve_link(
        &self,
        link: &Path,
        changes: &BTreeMap<&Path, &Change>,
    ) -> Result<PathBuf, Unresolved> {
        let mut walk = Walk { project: self, changes, following: Vec::new(), steps: 0 };
        walk.follow(self.root.clone(), link)
    }
}

/// Resolves a path as if the changes had been applied.
struct Walk<'a> {
    project: &'a Project,
    changes: &'a BTreeMap<&'a Path, &'a Change>,
    following: Vec<PathBuf>,
    steps: usize,
}

#[derive(PartialEq)]
enum Unresolved {
    Loop,
    TooManySteps,
}

impl Walk<'_> {
    /// A missing name counts as a directory, since it may become one.
    fn follow(&mut self, mut here: PathBuf, path: &Path) -> Result<PathBuf, Unresolved> {
        for part in path.components().filter(|part| *part != Component::CurDir) {
            self.steps += 1;
            if self.steps > MAX_STEPS {
                return Err(Unresolved::TooManySteps);
            } else if part == Component::ParentDir {
                here.pop();
                continue;
            }
            here.push(part);
            let Some(target) = self.target_at(&here) else { continue };
            if self.following.contains(&here) {
                return Err(Unresolved::Loop);
            }
            self.following.push(here.clone());
            here.pop();
            here = self.follow(here, &target)?;
            self.following.pop();
        }
        Ok(here)
    }

    fn target_at(&self, absolute: &Path) -> Option<PathBuf> {
        let Ok(path) = absolute.strip_prefix(&self.project.root) else {
            return absolute.read_link().ok();
        };
        if let Some(change) = self.changes.get(path) {
            // A guest may send a target with a change that is not a link.
            let is_link =
                change.change != ChangeKind::Deleted && change.kind != FileKind::Directory;
            return change.target.clone().filter(|_| is_link);
        }
        // Once a link is changed, the paths that went through it no longer exist.
        let is_changed_link =
            |it: &Path| self.changes.contains_key(it) && self.project.was_link(it);
        absolute.read_link().ok().filter(|_| !path.ancestors().any(is_changed_link))
    }
}

/// Allows `..` only at the start of a target: after a name that is a link, it could go anywhere.
fn stays_inside(link: &Path, target: &Path) -> bool {
    let parts = || target.components().filter(|part| *part != Component::CurDir);
    let ups = parts().take_while(|part| *part == Component::ParentDir).count();
    ups < link.iter().count()
        && parts().skip(ups).all(|part| matches!(part, Component::Normal(name) if !is_git(name)))
}
