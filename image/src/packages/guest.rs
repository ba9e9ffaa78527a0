//! Installation steps that execute package code, and therefore run in a VM.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

use super::staging::{MOUNT_POINT, Size, Staging};
use crate::root::tree::Tree;
use crate::{Changed, Error, Task};

/// Tree walks are recursive, and the guest controls the depth.
const MAX_DEPTH: usize = 100;
/// A guest reports no changes under [`MOUNT_POINT`], so files are copied in and out through here.
const TRANSFER_DIR: &str = "/opt/handover";

pub(super) struct Step<'a> {
    /// Such as "Building docopt".
    pub(super) label: &'a str,
    /// The host directory that the guest sees at [`MOUNT_POINT`].
    pub(super) input: &'a Path,
    pub(super) command: Vec<String>,
    /// Receives the guest's changes below the subdirectory `kept`. Other changes are dropped.
    pub(super) output: &'a Tree,
    pub(super) kept: &'a str,
}

/// A command of `words` and then `arguments`.
pub(super) fn command(words: &[&str], arguments: impl IntoIterator<Item = String>) -> Vec<String> {
    words.iter().map(|&word| word.to_owned()).chain(arguments).collect()
}

impl Staging<'_> {
    pub(super) fn run_in_guest(&self, step: Step<'_>) -> Result<(), Error> {
        self.steps.begin(step.label, None);
        self.check_size(Size::of(step.input))?;
        // An error may start by quoting the command, which is only noise to the requester.
        let quoted = format!("{:.200} ", format!("{:?}", step.command));
        let task = Task {
            image: self.image,
            input: Some((step.input, TRANSFER_DIR)),
            commands: &[
                command(&["mv", "-T", TRANSFER_DIR, MOUNT_POINT], []),
                step.command,
                command(&["mv", "-T", MOUNT_POINT, TRANSFER_DIR], []),
            ],
            env: &BTreeMap::new(),
        };
        let (kept, mut total) = (Path::new(TRANSFER_DIR).join(step.kept), Size::default());
        let outcome = self.guests.run(&task, &mut |path, change| match path.strip_prefix(&kept) {
            Ok(inside) => apply_within_limit(
                step.output,
                &Path::new("/").join(inside),
                change,
                &mut total,
                self.limit,
            ),
            Err(_) => Ok(()),
        });
        self.check_size(total)?;
        outcome.map_err(|error| match error {
            Error::Build { detail, .. } => self.request_error(format!(
                "{} failed in a VM, which has no network and only the tools of image {}: {}",
                step.label.to_lowercase(),
                self.image.name(),
                detail.strip_prefix(&quoted).unwrap_or(&detail)
            )),
            other => other,
        })
    }
}

fn apply_within_limit(
    tree: &Tree,
    path: &Path,
    change: Changed<'_>,
    total: &mut Size,
    limit: Size,
) -> io::Result<()> {
    if path.components().count() > MAX_DEPTH {
        return Err(io::Error::other(format!("a path is over {MAX_DEPTH} directories deep")));
    }
    total.files += 1;
    if let Changed::File(mode, content) = change {
        let allowed = limit.bytes.saturating_sub(total.bytes) + 1;
        let mut content = content.take(allowed);
        tree.apply(path, Changed::File(mode, &mut content))?;
        total.bytes += allowed - content.limit();
    } else {
        tree.apply(path, change)?;
    }
    if total.exceeds(limit) { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(()) }
}
