//! Checks a guest's changes, and writes them back.

use std::collections::BTreeMap;
use std::path::Path;

use super::transaction::Transaction;
use super::{Project, Stamp, is_git, refusal};
use crate::{Change, ChangeKind, Changes, Error, FileKind};

const SET_ID_BITS: u32 = 0o6000;

impl Project {
    /// Applies the changes to the directory, and returns how many there were.
    ///
    /// It writes nothing if any change is in `.git`, is set-ID, goes through a link, makes a link
    /// point outside the directory, or is to a file that has changed on the host since
    /// [`Self::open`]. If one cannot be written, the others are undone.
    ///
    /// It refuses changes that [were interrupted](Changes::is_interrupted).
    pub fn apply(&self, changes: &Changes) -> Result<usize, Error> {
        if changes.is_interrupted {
            let problem = "a process was killed and may have left a file half written".into();
            return Err(Error::Changes { problem });
        }
        let selected = self.select(changes)?;
        for (path, change) in &selected {
            self.check_allowed(path, change, &selected)?;
        }
        self.check_links(&selected)?;
        let failed =
            |path: &Path, cause| Error::host_file("write back", &self.root.join(path), cause);
        let mut transaction =
            Transaction::begin(&self.root).map_err(|cause| failed("".as_ref(), cause))?;
        let (deleted, written): (Vec<_>, Vec<_>) =
            selected.iter().partition(|(_, it)| it.change == ChangeKind::Deleted);
        for (path, change) in written {
            transaction.stage(path, change).map_err(|cause| failed(path, cause))?;
        }
        // Check again, since a file may have been edited while the new content was written.
        self.check_paths(&selected)?;
        for (path, _) in deleted.into_iter().rev() {
            transaction
                .delete(path, self.was_directory(path))
                .map_err(|cause| failed(path, cause))?;
        }
        for path in transaction.destinations() {
            transaction.put_in_place(&path).map_err(|cause| failed(&path, cause))?;
        }
        transaction.commit().map_err(|(path, cause)| {
            Error::host_file("remove, after writing all else back,", &self.root.join(path), cause)
        })?;
        Ok(selected.len())
    }

    fn check_allowed(
        &self,
        path: &Path,
        change: &Change,
        all: &BTreeMap<&Path, &Change>,
    ) -> Result<(), Error> {
        let stays = change.change != ChangeKind::Deleted;
        if path.iter().any(is_git) {
            Err(refusal(path, "it is in .git"))
        } else if stays && change.kind == FileKind::File && change.mode & SET_ID_BITS != 0 {
            Err(refusal(path, "it is set-user-ID or set-group-ID"))
        } else if stays && change.kind != FileKind::Directory && self.has_uncopied_files(path, all)
        {
            Err(refusal(path, "it replaces a directory that holds files which were not copied"))
        } else {
            Ok(())
        }
    }

    fn has_uncopied_files(&self, directory: &Path, all: &BTreeMap<&Path, &Change>) -> bool {
        if !self.was_directory(directory) {
            return false;
        }
        let Ok(children) = self.root.join(directory).read_dir() else { return false };
        let mut paths = children.flatten().map(|it| directory.join(it.file_name()));
        paths.any(|path| !all.contains_key(&*path) || self.has_uncopied_files(&path, all))
    }

    fn was_directory(&self, path: &Path) -> bool {
        self.entries.get(path) == Some(&Stamp::Directory)
    }
}
