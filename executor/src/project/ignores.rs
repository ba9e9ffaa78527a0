//! Which paths in a project Git would ignore.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::git::{Repository, exclude_file};
use super::patterns::add_patterns;
use crate::Error;

/// Every path here is absolute. The default ignores nothing.
#[derive(Debug, Default)]
pub(super) struct Ignores {
    is_enabled: bool,
    /// By directory.
    rules: HashMap<PathBuf, Gitignore>,
    /// The work trees, and whether each ignores case. Rules from outside a work tree do not apply
    /// in it.
    repositories: HashMap<PathBuf, bool>,
    tracked: BTreeSet<PathBuf>,
    /// Ignored directories that are listed for the tracked files in them.
    tracked_only: HashSet<PathBuf>,
}

impl Ignores {
    /// Reads the rules from `top` down to the directory above `root`.
    pub(super) fn above(root: &Path, top: &Path) -> Result<Self, Error> {
        let mut ignores = Self { is_enabled: true, ..Self::default() };
        let outer: Vec<_> = root.ancestors().skip(1).take_while(|it| it.starts_with(top)).collect();
        outer.into_iter().rev().try_for_each(|it| ignores.read_rules(it)).map(|()| ignores)
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    /// Call it for each directory that is listed, after its parents.
    pub(super) fn enter(&mut self, directory: &Path, is_root: bool) -> Result<(), Error> {
        if !self.is_enabled {
            return Ok(());
        }
        if !is_root && self.rules_match(directory, 1, true) && Repository::at(directory).is_none() {
            self.tracked_only.insert(directory.into());
            return Ok(());
        }
        self.read_rules(directory)
    }

    /// Whether a path is ignored. Its last `count` components have not been passed to
    /// [`Self::enter`].
    pub(super) fn ignores(&self, path: &Path, count: usize, is_directory: bool) -> bool {
        let mut from_here =
            self.tracked.range::<Path, _>((Bound::Included(path), Bound::Unbounded));
        let is_tracked = from_here.next().is_some_and(|it| it.starts_with(path));
        count > 0 && !is_tracked && self.rules_match(path, count, is_directory)
    }

    fn read_rules(&mut self, directory: &Path) -> Result<(), Error> {
        let mut files = Vec::new();
        if let Some(repository) = Repository::at(directory) {
            let ignores_case =
                repository.setting("core.ignoreCase")?.is_some_and(|it| it == "true");
            self.repositories.insert(directory.into(), ignores_case);
            self.tracked.extend(repository.tracked_paths()?);
            files.extend(repository.excludes_file()?);
        }
        files.push(exclude_file(directory));
        // Like Git, do not follow a symbolic link here.
        files.extend(Some(directory.join(".gitignore")).filter(|it| !it.is_symlink()));

        let unusable = |cause| {
            Error::host_file("use the ignore files in", directory, std::io::Error::other(cause))
        };
        let ignores_case = directory.ancestors().find_map(|it| self.repositories.get(it));
        let mut builder = GitignoreBuilder::new(directory);
        builder.case_insensitive(ignores_case == Some(&true)).map_err(unusable)?;
        for path in files.iter().filter(|it| it.is_file()) {
            let bytes = fs::read(path).map_err(|cause| Error::host_file("read", path, cause))?;
            add_patterns(&mut builder, &bytes);
        }
        let built = builder.build().map_err(unusable)?;
        self.rules.extend((!built.is_empty()).then(|| (directory.into(), built)));
        Ok(())
    }

    /// The nearest file with a rule that matches decides.
    fn rules_match(&self, path: &Path, count: usize, is_directory: bool) -> bool {
        let mut nearest_first = Vec::new();
        for directory in path.ancestors().skip(count) {
            if self.tracked_only.contains(directory) {
                return true;
            }
            nearest_first.extend(self.rules.get(directory));
            if self.repositories.contains_key(directory) {
                break;
            }
        }
        path.ancestors().take(count).enumerate().any(|(height, path)| {
            let mut matches =
                nearest_first.iter().map(|it| it.matched(path, is_directory || height > 0));
            matches.find(|it| !it.is_none()).is_some_and(|it| it.is_ignore())
        })
    }
}
