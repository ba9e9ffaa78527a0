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
        for path in [".git/info/exclude", ".gitignore"].map(|name| folder.join(name)) {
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

    /// Whether they name this absolute path itself. The nearest file that has a say decides.
    pub(super) fn name(&self, path: &Path, is_folder: bool) -> bool {
        let nearest_first = path.ancestors().skip(1).flat_map(|it| self.rules.as_ref()?.get(it));
        let mut verdicts = nearest_first.map(|rules| rules.matched(path, is_folder));
        verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
    }
}
