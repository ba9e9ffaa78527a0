//! The caches that tools leave in a project, which its own ignore files need not name.

use std::collections::HashSet;
use std::path::Path;

use super::{Project, below_workspace};
use crate::{Change, ChangeKind, Changes};

impl Project {
    /// Returns a test for [`Self::leaves_out`] that also knows of caches: Python's bytecode, and
    /// each new directory whose own `.gitignore` ignores all of it, as pytest's does.
    pub(super) fn omits<'a>(&'a self, changes: &'a Changes) -> impl Fn(&Change) -> bool + 'a {
        let is_enabled = self.ignores.is_enabled();
        let ignore_files = changes.list.iter().filter(|it| is_enabled && ignores_everything(it));
        let caches: HashSet<&Path> = (ignore_files.filter_map(|it| below_workspace(it)?.parent()))
            .filter(|dir| *dir != "" && !self.entries.contains_key(*dir))
            .collect();
        move |change| {
            let is_cache = |path: &Path| caches.contains(path) || path.ends_with("__pycache__");
            let path = below_workspace(change).filter(|_| change.change != ChangeKind::Deleted);
            self.leaves_out(change)
                || (is_enabled && path.is_some_and(|it| it.ancestors().any(is_cache)))
        }
    }
}

fn ignores_everything(change: &Change) -> bool {
    let content = change.content.as_deref().filter(|_| change.path.ends_with(".gitignore"));
    let lines = content.into_iter().flat_map(|text| text.split(|byte| *byte == b'\n'));
    let rules = lines.map(<[u8]>::trim_ascii).filter(|it| !it.is_empty() && !it.starts_with(b"#"));
    rules.eq([&b"*"[..]])
}
