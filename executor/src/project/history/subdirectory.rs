//! Makes a directory below a repository's top the top of the copy.
//!
//! The commits stay as they are, ids included. A replace ref has Git read the directory's tree in
//! place of each commit's own, so no file from outside the directory is copied.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::Export;
use crate::Error;
use crate::project::git::lines;

impl Export<'_> {
    /// Adds the replace refs to `refs`, and returns the objects to pack.
    pub(super) fn narrow(
        &self,
        tips: &[u8],
        missing: &str,
        refs: &mut Vec<u8>,
    ) -> Result<Vec<u8>, Error> {
        let prefix = self.prefix.as_os_str().as_bytes();
        if prefix.contains(&b'\n') {
            return Err(Error::invalid("history", "the directory's path has a line break"));
        }
        let listed =
            self.copy.run_with(&["rev-list", "--all", "--format=%H %T", "--stdin"], tips)?;
        let listed = String::from_utf8_lossy(&listed);
        let pairs = listed.lines().filter_map(|line| line.split_once(' '));
        let commits = Vec::from_iter(pairs.filter(|(first, _)| *first != "commit"));

        let names = commits.iter().map(|(_, tree)| [tree.as_bytes(), b":", prefix, b"\n"].concat());
        let check = ["cat-file", "--batch-check=%(objecttype) %(objectname)"];
        let found = self.copy.run_with(&check, &Vec::from_iter(names.flatten()))?;
        let (found, empty) = (String::from_utf8_lossy(&found), self.empty_tree()?);
        let subtrees =
            Vec::from_iter(found.lines().map(|line| line.strip_prefix("tree ").unwrap_or(&empty)));

        let list = ["rev-list", "--objects", missing, "--stdin"];
        let input = String::from_iter(subtrees.iter().flat_map(|id| [id, "\n"]));
        let mut objects =
            self.copy.run_with(&[&list[..], &["--indexed-objects"]].concat(), input.as_bytes())?;
        let kept: HashSet<&[u8]> = lines(&objects).filter_map(|it| it.get(..empty.len())).collect();
        let (mut replacements, mut made) = (BTreeMap::new(), Vec::new());
        for ((commit, tree), subtree) in commits.into_iter().zip(subtrees) {
            if !kept.contains(tree.as_bytes()) {
                replacements.insert(tree, subtree.to_owned());
            } else if tree != subtree {
                // The whole project was later moved into the directory, so this tree must stay.
                let id = self.with_tree(commit, subtree)?;
                made.extend(format!("{id}\n").bytes());
                replacements.insert(commit, id);
            }
        }
        for (old, new) in replacements {
            refs.extend(format!("{new} refs/replace/{old}\n").bytes());
        }
        let commits_and_tags = [&list[..], &["--all", "--filter=tree:0"]].concat();
        objects.extend(self.copy.run_with(&commits_and_tags, tips)?);
        objects.extend(made);
        Ok(objects)
    }

    /// Returns the id of a commit that differs from this one only in its tree.
    fn with_tree(&self, commit: &str, tree: &str) -> Result<String, Error> {
        let mut text = self.copy.run(&["cat-file", "commit", commit])?;
        text.splice("tree ".len().."tree ".len() + tree.len(), tree.bytes());
        let write = ["hash-object", "-t", "commit", "-w", "--literally", "--stdin"];
        Ok(String::from_utf8_lossy(self.copy.run_with(&write, &text)?.trim_ascii()).into())
    }
}

/// Rewrites an ignore or attributes file for the directory that is `prefix` below it.
pub(super) fn rules(text: &[u8], prefix: &Path) -> Vec<u8> {
    let text = String::from_utf8_lossy(text);
    let lines = text.trim_start_matches('\u{feff}').lines();
    let rules = lines.filter(|line| !line.starts_with('#')).filter_map(|line| {
        let (sign, rule) = line.split_at(line.starts_with('!').into());
        let pattern = rule.split_ascii_whitespace().next()?;
        if prefix == "" || !pattern.trim_end_matches('/').contains('/') {
            return Some(format!("{line}\n"));
        }
        let mut rest = rule.trim_start_matches('/');
        for name in prefix {
            match rest.split_once('/')? {
                ("**", _) => break,
                (first, after) if first == "*" || name == first => rest = after,
                _ => return None,
            }
        }
        (!rest.is_empty()).then(|| format!("{sign}/{rest}\n"))
    });
    rules.collect::<String>().into()
}
