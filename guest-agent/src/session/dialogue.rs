//! The FIFOs through which a runner hands over displays and takes further cells.
//!
//! They have names, and are made on first use, so that a plain job pays nothing for them.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;

use oncevm_protocol::paths;

use crate::sys::{self, Attempt};

/// What a runner says. It then waits for a cue.
pub(super) enum Note {
    /// [`paths::DISPLAY`] is written.
    Display,
    /// The cell has ended, with this exit code and perhaps the runner's peak memory in KiB.
    Ended(u8, Option<u64>),
}

pub(super) struct Fifos {
    notes: File,
    seen: File,
    next_cell: File,
}

impl Fifos {
    pub(super) fn create() -> io::Result<Self> {
        let create = |path: &str| {
            let _ = fs::remove_file(path);
            // With both ends ours, opening one never waits, and none hangs up.
            let mut both_ends = File::options();
            both_ends.read(true).write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW);
            sys::files::make_fifo(path)
                .and_then(|()| both_ends.open(path))
                .to(format_args!("make {path}"))
        };
        Ok(Self {
            notes: create(paths::NOTES)?,
            seen: create(paths::SEEN)?,
            next_cell: create(paths::NEXT_CELL)?,
        })
    }

    /// Drops what an interrupted or killed runner has left.
    pub(super) fn clear(&self, buffer: &mut [u8]) {
        for mut fifo in [&self.notes, &self.seen, &self.next_cell] {
            let _ = fifo.read(buffer);
        }
    }

    pub(super) fn notes_fd(&self) -> RawFd {
        self.notes.as_raw_fd()
    }

    /// Only the last counts, since an interrupt may end the wait for a display's cue.
    pub(super) fn take_note(&self, buffer: &mut [u8]) -> Option<Note> {
        let count = (&self.notes).read(buffer).ok()?;
        match str::from_utf8(&buffer[..count]).ok()?.lines().last()? {
            "display" => Some(Note::Display),
            line => {
                let (code, peak_kib) = line.split_once(' ').unwrap_or((line, ""));
                Some(Note::Ended(code.parse().ok()?, peak_kib.parse().ok()))
            }
        }
    }

    pub(super) fn cue_seen(&self) {
        let _ = (&self.seen).write(b".");
    }

    pub(super) fn cue_next_cell(&self) {
        let _ = (&self.next_cell).write(b".");
    }
}
