//! Finds files that a guest moved to an ignored path. Skipping those would lose their only copy.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use super::{Project, Stamp, below_workspace};
use crate::{Change, ChangeKind, Changes, FileKind};

/// From each directory that files have moved to, to the one that they came from.
#[derive(Default)]
pub(crate) struct MovedDirectories<'a>(HashMap<&'a Path, &'a Path>);

impl<'a> MovedDirectories<'a> {
    /// Notes the move of a file.
    pub(crate) fn add(&mut self, from: &'a Path, to: &'a Path) {
        let pairs = to.ancestors().zip(from.ancestors());
        let same_names = pairs.take_while(|(to, from)| to.file_name() == from.file_name());
        self.0.extend(same_names.filter_map(|(to, from)| to.parent().zip(from.parent())));
    }

    /// Where `path` may have been, if it has moved with one of those files.
    pub(crate) fn origins(&self, path: &Path) -> impl Iterator<Item = PathBuf> {
        path.ancestors()
            .filter_map(move |to| Some(self.0.get(to)?.join(path.strip_prefix(to).ok()?)))
    }
}

impl Project {
    /// Returns the ignored files whose content is that of a deleted file and of no unignored
    /// change, and the files that moved to the same directory with them.
    pub(super) fn moved_to_ignored<'a>(
        &self,
        changes: &'a Changes,
    ) -> BTreeMap<&'a Path, &'a Change> {
        let files = changes.list.iter().filter(|it| it.kind == FileKind::File);
        let files = files.filter_map(|change| Some((below_workspace(change)?, change)));
        let files = files.filter(|(path, _)| !self.is_history(path));
        let (deleted, written): (Vec<_>, Vec<_>) =
            files.partition(|(_, it)| it.change == ChangeKind::Deleted);
        let mut moved = BTreeMap::new();
        if deleted.is_empty() {
            return moved;
        }
        // Maps each content to its first ignored file, or to `None` if an unignored file has it.
        let (mut by_content, mut unknown_by_size) = (HashMap::new(), HashMap::new());
        let omits = self.omits(changes);
        for (path, change) in written {
            let is_ignored = omits(change);
            match change.content.as_deref() {
                Some([]) => {}
                Some(content) if is_ignored => {
                    by_content.entry(content).or_insert(Some((path, change)));
                }
                Some(content) => _ = by_content.insert(content, None),
                None => _ = unknown_by_size.insert(change.size, (path, change)),
            }
        }
        let has_ignored = by_content.values().any(Option::is_some);
        let mut directories = MovedDirectories::default();
        for (path, _) in deleted {
            let Some(Stamp::Other { size, .. }) = self.entries.get(path) else { continue };
            // A file of the same size whose content is missing may be the copy. It is refused
            // later.
            moved.extend(unknown_by_size.get(size).copied());
            if has_ignored
                && let Some(content) = self.read_regular(path, *size)
                && let Some(Some((to, change))) = by_content.get(&*content)
                && self.read_regular(to, *size).is_none_or(|there| there != content)
            {
                moved.insert(*to, *change);
                directories.add(path, to);
            }
        }
        if !directories.0.is_empty() {
            moved.extend(self.moved_along(changes, &directories));
        }
        moved
    }

    /// Matches by name, since links, empty files and duplicates cannot be identified by content.
    fn moved_along<'a>(
        &self,
        changes: &'a Changes,
        directories: &MovedDirectories,
    ) -> Vec<(&'a Path, &'a Change)> {
        let all = changes.list.iter().filter(|it| it.kind != FileKind::Directory);
        let all = all.filter_map(|change| Some((below_workspace(change)?, change)));
        let (deleted, mut written): (Vec<_>, Vec<_>) =
            all.partition(|(_, it)| it.change == ChangeKind::Deleted);
        let deleted: HashSet<_> = deleted.into_iter().map(|(path, _)| path).collect();
        let omits = self.omits(changes);
        written.retain(|(path, change)| {
            omits(change)
                && !self.is_history(path)
                && directories.origins(path).any(|it| deleted.contains(&*it))
                && self.root.join(path).symlink_metadata().is_err()
        });
        written
    }

    /// The guest chose the path, so it may contain `..`, go through a link, or name a huge file.
    fn read_regular(&self, path: &Path, size: u64) -> Option<Vec<u8>> {
        let absolute = self.root.join(path);
        let is_plain = absolute.canonicalize().is_ok_and(|real| real == absolute)
            && absolute.metadata().is_ok_and(|it| it.is_file() && it.len() == size);
        is_plain.then(|| fs::read(absolute).ok()).flatten()
    }
}
