//! `--patch` and `--apply`. Changes that cannot go into the project are kept in a file.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use oncevm_executor::{Change, ChangeKind, Changes, FileKind, Project};
use serde::Serialize;

use crate::{Failure, tell};

/// Writes the patch if there is a path for it, and then applies the changes if asked to.
pub(crate) fn deliver(
    project: &Project,
    changes: &Changes,
    patch: Option<&Path>,
    applies: bool,
) -> Result<(), Failure> {
    if changes.is_truncated && changes.list.is_empty() {
        return Err("the guest's changes could not be fetched, so the project is unchanged".into());
    }
    let attempt = || {
        report_left_out(project, changes)?;
        if let Some(path) = patch {
            write_patch(path, &project.patch(changes)?)?;
        }
        match (changes.is_interrupted, applies) {
            (false, true) => {
                tell(format_args!("changes written back: {}", project.apply(changes)?));
            }
            (false, false) => {}
            (true, true) => withhold(project, changes)?,
            (true, false) => {
                tell("a process was killed, so a file in the patch may be half written");
            }
        }
        Ok(())
    };
    attempt().map_err(|error: Failure| match keep_json(changes) {
        Ok(path) => format!("{error}. The changes are in {}", path.display()).into(),
        Err(_) => error,
    })
}

fn report_left_out(project: &Project, changes: &Changes) -> Result<(), Failure> {
    #[derive(Serialize)]
    struct LeftOut<'a> {
        changes: Vec<&'a Change>,
    }

    let mut left_out = project.left_out(changes);
    left_out.retain(|it| it.kind != FileKind::Directory);
    let Some(first) = left_out.first() else { return Ok(()) };
    let (path, more) = (&first.path, left_out.len() - 1);
    let message = format!("left out {path:?} and {more} more that are ignored; see --no-ignore");
    // What was deleted or overwritten may live on only there, edited or in an archive.
    let removes_content = |it: &Change| it.change != ChangeKind::Added && !project.leaves_out(it);
    if changes.list.iter().any(removes_content) {
        let kept = keep_json(&LeftOut { changes: left_out })
            .map_err(|error| format!("cannot keep the changes to ignored files: {error}"))?;
        tell(format_args!("{message}. They are in {}", kept.display()));
    } else {
        tell(message);
    }
    Ok(())
}

fn withhold(project: &Project, changes: &Changes) -> Result<(), Failure> {
    const WHY: &str =
        "a process was killed and may have left a file half written, so nothing was written back";
    let patch = project.patch(changes).map_err(|error| format!("{WHY}, and {error}"))?;
    if patch.is_empty() {
        tell("a process was killed, and no file of the project had changed");
    } else {
        let path = keep(".patch", |file| file.write_all(&patch))?;
        tell(format_args!("{WHY}. The changes are in {}", path.display()));
    }
    Ok(())
}

fn write_patch(path: &Path, patch: &[u8]) -> Result<(), Failure> {
    let written = if path == "-" { io::stdout().write_all(patch) } else { replace(path, patch) };
    written.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    if patch.is_empty() {
        tell("nothing changed that a patch can hold, so it is empty");
    }
    Ok(())
}

/// An old file stays until the new one is whole. A link or a device is written through.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let old = path.symlink_metadata().ok();
    if old.as_ref().is_some_and(|it| !it.is_file()) {
        return fs::write(path, bytes);
    }
    let mut builder = tempfile::Builder::new();
    builder.prefix(".oncevm-").permissions(Permissions::from_mode(0o666));
    let mut file = builder.tempfile_in(Path::new(".").join(path).with_file_name(""))?;
    if let Some(old) = old {
        // Only the superuser may give a file away.
        let _ = fchown(file.as_file(), Some(old.uid()), Some(old.gid()));
        file.as_file().set_permissions(old.permissions())?;
    }
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

fn keep_json(changes: &impl Serialize) -> io::Result<PathBuf> {
    keep(".json", |file| Ok(serde_json::to_writer(file, changes)?))
}

/// Makes a file in the temporary directory that only the user can read.
fn keep(suffix: &str, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<PathBuf> {
    let file = tempfile::Builder::new().prefix("oncevm-changes-").suffix(suffix).tempfile()?;
    let mut buffered = BufWriter::new(file);
    write(&mut buffered)?;
    Ok(buffered.into_inner()?.keep()?.1)
}
