//! The steps of an installation that execute something, and so take place in a VM.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

use super::MOUNT_POINT;
use super::site::{Site, Size};
use crate::root::tree::Tree;
use crate::{Changed, Error, Task};

/// Walking a tree recurses, and the guest chooses how deep.
const MAX_DEPTH: usize = 100;
/// A guest reports no changes under [`MOUNT_POINT`], so the files are there only while a step runs.
const HANDOVER: &str = "/opt/handover";

pub(super) struct Step<'a> {
    /// Such as "Building docopt".
    pub(super) label: &'a str,
    /// What the guest has at [`MOUNT_POINT`].
    pub(super) input: &'a Path,
    pub(super) command: Vec<String>,
    /// Takes what the guest changes in the folder `kept` of that. Other changes are dropped.
    pub(super) output: &'a Tree,
    pub(super) kept: &'a str,
}

/// A command of `words` and then `arguments`.
pub(super) fn command(words: &[&str], arguments: impl IntoIterator<Item = String>) -> Vec<String> {
    words.iter().map(|&word| word.to_owned()).chain(arguments).collect()
}

impl Site<'_> {
    pub(super) fn in_guest(&self, step: Step<'_>) -> Result<(), Error> {
        self.steps.begin(step.label, None);
        self.check_size(Size::of(step.input))?;
        // A message may begin by quoting it, and our scripts mean nothing to a requester.
        let quoted = format!("{:.200} ", format!("{:?}", step.command));
        let task = Task {
            image: self.image,
            input: Some((step.input, HANDOVER)),
            commands: &[
                command(&["mv", "-T", HANDOVER, MOUNT_POINT], []),
                step.command,
                command(&["mv", "-T", MOUNT_POINT, HANDOVER], []),
            ],
            env: &BTreeMap::new(),
        };
        let (kept, mut taken) = (Path::new(HANDOVER).join(step.kept), Size::default());
        let outcome = self.guests.run(&task, &mut |path, change| match path.strip_prefix(&kept) {
            Ok(inside) => {
                take(step.output, &Path::new("/").join(inside), change, &mut taken, self.limit)
            }
            Err(_) => Ok(()),
        });
        self.check_size(taken)?;
        outcome.map_err(|error| match error {
            Error::Build { detail, .. } => self.refusal(format!(
                "{} failed in a VM, which has no network and only the tools of image {}: {}",
                step.label.to_lowercase(),
                self.image.name(),
                detail.strip_prefix(&quoted).unwrap_or(&detail)
            )),
            other => other,
        })
    }
}

fn take(
    tree: &Tree,
    path: &Path,
    change: Changed<'_>,
    taken: &mut Size,
    limit: Size,
) -> io::Result<()> {
    if path.components().count() > MAX_DEPTH {
        return Err(io::Error::other(format!("a path is over {MAX_DEPTH} folders deep")));
    }
    taken.files += 1;
    if let Changed::File(mode, content) = change {
        let allowed = limit.bytes.saturating_sub(taken.bytes) + 1;
        let mut content = content.take(allowed);
        tree.apply(path, Changed::File(mode, &mut content))?;
        taken.bytes += allowed - content.limit();
    } else {
        tree.apply(path, change)?;
    }
    if taken.exceeds(limit) { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(()) }
}
