//! Installation steps that execute package code, and therefore run in a VM.

use std::io::{self, Read};
use std::path::Path;

use super::staging::{MOUNT_POINT, Size, Staging};
use crate::root::tree::Tree;
use crate::{Changed, Error, Task};

/// Tree walks are recursive, and the guest controls the depth.
const MAX_DEPTH: usize = 100;
/// A guest reports no changes under [`MOUNT_POINT`], so files are copied in and out through here.
const TRANSFER_DIR: &str = "/opt/handover";

/// A command of `words` and then `arguments`.
pub(super) fn command(words: &[&str], arguments: impl IntoIterator<Item = String>) -> Vec<String> {
    words.iter().map(|&word| word.to_owned()).chain(arguments).collect()
}

/// A command to run in a VM.
pub(super) struct Step<'a> {
    /// A phrase such as "Installing the gems".
    pub(super) label: &'a str,
    /// The host's directory that the guest gets at [`MOUNT_POINT`].
    pub(super) input: &'a Path,
    pub(super) command: Vec<String>,
    pub(super) needs_compiler: bool,
}

impl Staging<'_> {
    /// Applies the step's changes under [`MOUNT_POINT`] to the volume.
    pub(super) fn run_in_guest(&self, step: Step) -> Result<(), Error> {
        self.run_in_guest_keeping(step, "", &self.volume)
    }

    /// Like [`Self::run_in_guest`], but keeps only the subdirectory `kept`, in `output`.
    pub(super) fn run_in_guest_keeping(
        &self,
        Step { label, input, command: step, needs_compiler }: Step,
        kept: &str,
        output: &Tree,
    ) -> Result<(), Error> {
        let tools = if needs_compiler { (self.tools)()? } else { None };
        self.steps.begin(label, None);
        self.check_size(Size::of(input))?;
        // An error may start by quoting the command, which is only noise to the requester.
        let quoted = format!("{:.200} ", format!("{step:?}"));
        let mv = |from, to| command(&["mv", "-T", from, to], []);
        let commands = &[mv(TRANSFER_DIR, MOUNT_POINT), step, mv(MOUNT_POINT, TRANSFER_DIR)];
        let input = Some((input, TRANSFER_DIR));
        let task =
            Task { image: self.image, tools: tools.as_ref(), input, commands, makes_layer: false };
        let (kept, mut total) = (Path::new(TRANSFER_DIR).join(kept), Size::default());
        let outcome = self.guests.run(&task, &mut |path, change| {
            let Ok(inside) = path.strip_prefix(&kept) else { return Ok(()) };
            apply_within_limit(output, &Path::new("/").join(inside), change, &mut total, self.limit)
        });
        self.check_size(total)?;
        outcome.map_err(|error| match error {
            Error::Build { detail, .. } => self.request_error(format!(
                "{} failed in a VM, which has no network and only the packages and build_packages of \
                 image {}: {}",
                label.to_lowercase(),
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
