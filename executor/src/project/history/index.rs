//! Builds the copy's index from a listing of the source's, whatever form that one has on disk.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::Export;
use crate::Error;
use crate::project::git::fields;
use crate::project::is_git;

impl Export<'_> {
    /// Returns the paths of the submodules.
    pub(super) fn write_index(&self) -> Result<Vec<PathBuf>, Error> {
        let arguments = ["diff-index", "-z", "--cached", "--name-only", "--ita-invisible-in-index"];
        let empty = self.empty_tree()?;
        let staged =
            self.source.run(&[&arguments[..], &["--ignore-submodules=none", &empty]].concat())?;
        let staged: HashSet<&[u8]> = fields(&staged).collect();

        let [mut entries, mut skipped, mut assumed, mut intended] = [const { Vec::new() }; 4];
        let mut submodules = Vec::new();
        for line in fields(&self.source.run(&["ls-files", "-z", "--stage", "-v"])?) {
            // A tag, the mode, the object and the stage come before the tab.
            let mut parts = line.splitn(2, |byte| *byte == b'\t');
            let (Some([tag, _, entry @ ..]), Some(name)) = (parts.next(), parts.next()) else {
                continue;
            };
            let Ok(path) = Path::new(OsStr::from_bytes(name)).strip_prefix(self.prefix) else {
                continue;
            };
            // An index may name any path, and Git checks that only as it adds one.
            if !path.components().all(|it| matches!(it, Component::Normal(name) if !is_git(name))) {
                continue;
            }
            let field = [path.as_os_str().as_bytes(), b"\0"].concat();
            if !staged.contains(name) {
                // `git add --intent-to-add` needs a file, and never reads it.
                self.write(Path::new("..").join(path), "")?;
                intended.extend(field);
                continue;
            }
            entries.extend([entry, b"\t", &field].concat());
            if tag.eq_ignore_ascii_case(&b'S') {
                skipped.extend(&field);
            }
            if tag.is_ascii_lowercase() {
                assumed.extend(&field);
            }
            submodules.extend(entry.starts_with(b"160000").then(|| path.to_owned()));
        }
        let add = ["--literal-pathspecs", "add", "-fN", "--pathspec-file-nul"];
        for (arguments, input) in [
            (&["update-index", "-z", "--index-info"][..], entries),
            (&["update-index", "-z", "--skip-worktree", "--stdin"], skipped),
            (&["update-index", "-z", "--assume-unchanged", "--stdin"], assumed),
            (&[&add[..], &["--pathspec-from-file=-"]].concat(), intended),
        ] {
            if !input.is_empty() {
                self.copy.run_with(arguments, &input)?;
            }
        }
        submodules.dedup();
        Ok(submodules)
    }

    pub(super) fn empty_tree(&self) -> Result<String, Error> {
        let id = self.copy.run(&["hash-object", "-t", "tree", "--stdin"])?;
        Ok(String::from_utf8_lossy(id.trim_ascii()).into())
    }
}
