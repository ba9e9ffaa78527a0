//! `--patch` and `--apply`. Changes that cannot be applied are saved to a file.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use oncevm_executor::{Change, ChangeKind, Changes, FileKind, Project};
use oncevm_server::error_message;
use serde::Serialize;

use crate::output::notify;

/// Writes the patch if there is a path for it, and then applies the changes if asked to.
pub(crate) fn write_back(
    project: &Project,
    changes: &Changes,
    patch: Option<&Path>,
    apply: bool,
) -> Result<()> {
    ensure!(
        !(changes.is_truncated && changes.list.is_empty()),
        "the guest's changes could not be fetched, so the project is unchanged"
    );
    let attempt = || {
        report_left_out(project, changes)?;
        if let Some(path) = patch {
            write_patch(path, &project.patch(changes)?)?;
        }
        match (changes.is_interrupted, apply) {
            (false, true) => {
                notify(format_args!("changes written back: {}", project.apply(changes)?));
            }
            (false, false) => {}
            (true, true) => save_instead_of_applying(project, changes)?,
            (true, false) => {
                notify("a process was killed, so a file in the patch may be half written");
            }
        }
        Ok(())
    };
    attempt().map_err(|error: anyhow::Error| match save_json(changes) {
        Ok(path) => {
            let message =
                format!("{}. The changes are in {}", error_message(&*error), path.display());
            error.context(message)
        }
        Err(_) => error,
    })
}

fn report_left_out(project: &Project, changes: &Changes) -> Result<()> {
    #[derive(Serialize)]
    struct LeftOut<'a> {
        changes: Vec<&'a Change>,
    }

    let mut left_out = project.left_out(changes);
    left_out.retain(|it| it.kind != FileKind::Directory);
    let Some(first) = left_out.first() else { return Ok(()) };
    let (path, more) = (&first.path, left_out.len() - 1);
    let message = format!("left out {path:?} and {more} more that are ignored; see --no-ignore");
    // Content that was deleted or overwritten may have moved into an ignored file, so save those.
    let removes_content = |it: &Change| it.change != ChangeKind::Added && !project.leaves_out(it);
    if changes.list.iter().any(removes_content) {
        let saved = save_json(&LeftOut { changes: left_out })
            .context("cannot save the changes to ignored files")?;
        notify(format_args!("{message}. They are in {}", saved.display()));
    } else {
        notify(message);
    }
    Ok(())
}

fn save_instead_of_applying(project: &Project, changes: &Changes) -> Result<()> {
    const REASON: &str =
        "a process was killed and may have left a file half written, so nothing was written back";
    let patch = project.patch(changes).context(REASON)?;
    if patch.is_empty() {
        notify("a process was killed, and no file of the project had changed");
    } else {
        let path = save(".patch", |file| file.write_all(&patch))?;
        notify(format_args!("{REASON}. The changes are in {}", path.display()));
    }
    Ok(())
}

fn write_patch(path: &Path, patch: &[u8]) -> Result<()> {
    let written = if path == "-" { io::stdout().write_all(patch) } else { replace(path, patch) };
    written.with_context(|| format!("cannot write {}", path.display()))?;
    if patch.is_empty() {
        notify("the patch is empty: nothing changed that a patch can represent");
    }
    Ok(())
}

/// Replaces a regular file atomically. A symbolic link or a device is written in place.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let old = path.symlink_metadata().ok();
    if old.as_ref().is_some_and(|it| !it.is_file()) {
        return fs::write(path, bytes);
    }
    let mut builder = tempfile::Builder::new();
    builder.prefix(".oncevm-").permissions(Permissions::from_mode(0o666));
    let mut file = builder.tempfile_in(Path::new(".").join(path).with_file_name(""))?;
    if let Some(old) = old {
        // Only root may change a file's owner, so this can fail.
        let _ = fchown(file.as_file(), Some(old.uid()), Some(old.gid()));
        file.as_file().set_permissions(old.permissions())?;
    }
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

fn save_json(changes: &impl Serialize) -> io::Result<PathBuf> {
    save(".json", |file| Ok(serde_json::to_writer(file, changes)?))
}

/// Makes a file in the temporary directory that only the user can read.
fn save(suffix: &str, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<PathBuf> {
    let file = tempfile::Builder::new().prefix("oncevm-changes-").suffix(suffix).tempfile()?;
    let mut buffered = BufWriter::new(file);
    write(&mut buffered)?;
    Ok(buffered.into_inner()?.keep()?.1)
}
