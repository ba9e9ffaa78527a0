//! The `.gitignore` files in and above a project.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::Error;
use crate::job::as_utf8;

#[derive(Debug)]
pub(super) struct Ignores {
    /// The folder that holds `.git`, or else the project's.
    pub(super) repository: PathBuf,
    /// By folder. `None` if they do not count.
    rules: Option<HashMap<PathBuf, Gitignore>>,
}

impl Ignores {
    pub(super) fn above(root: &Path, count: bool) -> Result<Self, Error> {
        let repository =
            root.ancestors().find(|folder| folder.join(".git").exists()).unwrap_or(root);
        let mut ignores = Self { repository: repository.into(), rules: count.then(HashMap::new) };
        let mut outer = root.ancestors().skip(1).take_while(|it| it.starts_with(repository));
        outer.try_for_each(|folder| ignores.add(folder)).map(|()| ignores)
    }

    pub(super) fn add(&mut self, folder: &Path) -> Result<(), Error> {
        let Some(rules) = &mut self.rules else { return Ok(()) };
        let mut builder = GitignoreBuilder::new(folder);
        for path in [git_folder(folder).join("info/exclude"), folder.join(".gitignore")] {
            // Git follows no link here either.
            if path.symlink_metadata().is_ok_and(|it| it.is_file()) {
                let bytes =
                    fs::read(&path).map_err(|cause| Error::host_file("read", &path, cause))?;
                let text = as_utf8(&bytes).unwrap_or((&bytes).into());
                // A line that is no pattern matches nothing.
                String::from_utf8_lossy(&text)
                    .lines()
                    .for_each(|it| _ = builder.add_line(None, it));
            }
        }
        let unusable = |cause| {
            Error::host_file("use the ignore files in", folder, std::io::Error::other(cause))
        };
        let built = builder.build().map_err(unusable)?;
        rules.extend((!built.is_empty()).then(|| (folder.into(), built)));
        Ok(())
    }

    /// Whether they name one of the first `count` of this absolute path and the folders above it,
    /// none of which has an ignore file that counts. The nearest file that has a say decides.
    pub(super) fn name_any(&self, path: &Path, count: usize, is_folder: bool) -> bool {
        let Some(rules) = &self.rules else { return false };
        let nearest_first: Vec<_> =
            path.ancestors().skip(count).flat_map(|it| rules.get(it)).collect();
        path.ancestors().take(count).enumerate().any(|(height, path)| {
            let mut verdicts =
                nearest_first.iter().map(|it| it.matched(path, is_folder || height > 0));
            verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
        })
    }
}

/// A linked work tree or a submodule has a file in place of `.git`, which says where that is.
fn git_folder(folder: &Path) -> PathBuf {
    let follow = |base: &Path, name, prefix| {
        let path = Some(base.join(name)).filter(|path: &PathBuf| path.is_file())?;
        Some(base.join(fs::read_to_string(path).ok()?.strip_prefix(prefix)?.trim()))
    };
    let own = follow(folder, ".git", "gitdir:").unwrap_or_else(|| folder.join(".git"));
    follow(&own, "commondir", "").unwrap_or(own)
}
