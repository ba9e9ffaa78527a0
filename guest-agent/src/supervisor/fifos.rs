//! The FIFOs through which a runner reports displays and the end of a cell, and gets the next cell.

use std::fs::File;
use std::io::{self, Read, Write};

use oncevm_protocol::paths;
use rustix::fs::{CWD, Mode, OFlags, mkfifoat, open};

use crate::error::Context;
use crate::events::Watched;

pub(super) const PATHS: [&str; 3] = [paths::NOTES, paths::SEEN, paths::NEXT_CELL];

/// What a runner reports. It then waits for an answer.
pub(super) enum Note {
    /// [`paths::DISPLAY`] is written.
    Display,
    CellEnded {
        code: u8,
        peak_kib: Option<u64>,
        /// The result itself, which is empty if there is none. Without this it is in its file.
        result: Option<Vec<u8>>,
    },
}

pub(super) struct Fifos {
    notes: Watched,
    seen: File,
    next_cell: File,
}

impl Fifos {
    pub(super) fn create(context: u32) -> io::Result<Self> {
        // With both ends ours, opening one never waits, and none hangs up.
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::NOATIME | OFlags::CLOEXEC;
        let create = |path: &str| {
            let path = &*paths::in_context(context, path);
            let made = mkfifoat(CWD, path, Mode::RUSR | Mode::WUSR);
            made.and_then(|()| open(path, flags, Mode::empty()))
                .context(format_args!("make {path}"))
        };
        Ok(Self {
            notes: Watched::input(create(paths::NOTES)?)?,
            seen: create(paths::SEEN)?.into(),
            next_cell: create(paths::NEXT_CELL)?.into(),
        })
    }

    /// Drops what an interrupted or killed runner has left.
    pub(super) fn clear(&mut self, buffer: &mut [u8]) {
        self.notes.discard_input(buffer);
        for mut fifo in [&self.seen, &self.next_cell] {
            let _ = fifo.read(buffer);
        }
    }

    /// Only the last counts, since an interrupt may end the wait after a display. The flag says
    /// whether it was the only one.
    pub(super) fn read_note(&mut self, buffer: &mut [u8]) -> Option<(Note, bool)> {
        let count = self.notes.read(buffer).ok()?;
        let mut lines = buffer[..count].trim_ascii_end().rsplit(|byte| *byte == b'\n');
        let mut parts = lines.next()?.splitn(2, |byte| *byte == b'=');
        let mut words = str::from_utf8(parts.next()?).ok()?.split(' ');
        let note = match words.next()? {
            "display" => Note::Display,
            code => Note::CellEnded {
                code: code.parse().ok()?,
                peak_kib: words.next().and_then(|it| it.parse().ok()),
                result: parts.next().map(Vec::from),
            },
        };
        Some((note, lines.next().is_none()))
    }

    pub(super) fn acknowledge_display(&self) {
        let _ = (&self.seen).write(b".");
    }

    /// Without `source`, the runner reads it from its file.
    pub(super) fn start_cell(&self, source: Option<&[u8]>) {
        let message = source.map_or(b".".into(), |source| [b"=", source].concat());
        let _ = (&self.next_cell).write(&message);
    }
}
