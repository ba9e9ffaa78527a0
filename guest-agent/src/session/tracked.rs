//! One process of a session: its input, and its output until that is asked for.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};

use oncevm_protocol::Exit;
use oncevm_protocol::session::{Dialogue, Tag};

use crate::process::{LARGEST_PIPE, Process};

/// Of each output. Past it a process waits, or in the background loses the oldest.
const MOST_UNREAD: usize = 1 << 20;

/// How far a display has got, while its runner waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Handover {
    BehindOutput,
    HostIsTold,
}

#[derive(Default)]
pub(super) struct Tracked {
    pub(super) process: Option<Process>,
    pub(super) exit: Option<Exit>,
    pub(super) unread: [VecDeque<u8>; 2],
    /// How much more of each output is kept. `None` in the background.
    pub(super) room: Option<[u64; 2]>,
    pub(super) has_gap: bool,
    pub(super) unwritten: Vec<u8>,
    pub(super) ends_input: bool,
    pub(super) is_alone: bool,
    /// Only a warm runner announces its ending.
    pub(super) may_announce: bool,
    pub(super) kills_before: u64,
    pub(super) poll: Option<Tag>,
    pub(super) inputs: Vec<Tag>,
    pub(super) dialogue: Option<Dialogue>,
    pub(super) display: Option<Handover>,
}

impl Tracked {
    pub(super) fn terminal(&self) -> Option<&File> {
        self.process.as_ref().filter(|it| it.outputs.len() == 1).map(|it| &it.outputs[0])
    }

    pub(super) fn read_output(&mut self, index: usize, buffer: &mut [u8]) -> usize {
        let output = self.process.as_mut().and_then(|process| process.outputs.get_mut(index));
        let count = output.and_then(|output| output.read(buffer).ok()).unwrap_or(0);
        let unread = &mut self.unread[index];
        match &mut self.room {
            Some(room) => {
                let kept = room[index].min(count as u64);
                room[index] -= kept;
                unread.extend(&buffer[..kept as usize]);
            }
            None => {
                let surplus = (unread.len() + count).saturating_sub(MOST_UNREAD);
                self.has_gap |= unread.drain(..surplus).len() > 0;
                unread.extend(&buffer[..count]);
            }
        }
        count
    }

    /// Takes what it has written so far.
    pub(super) fn drain_outputs(&mut self, buffer: &mut [u8]) {
        for index in 0..self.unread.len() {
            let mut left = LARGEST_PIPE;
            while let count @ 1.. = self.read_output(index, buffer).min(left) {
                left -= count;
            }
        }
    }

    pub(super) fn end(&mut self, exit: Exit, buffer: &mut [u8]) -> Option<Process> {
        self.drain_outputs(buffer);
        (self.exit, self.unwritten, self.display) = (Some(exit), Vec::new(), None);
        self.process.take()
    }

    /// Whether to read more of this output now. None may overtake a display.
    pub(super) fn has_room(&self, index: usize) -> bool {
        self.display.is_none() && (self.room.is_none() || self.unread[index].len() < MOST_UNREAD)
    }

    /// Input for a process that has ended, or whose input has, is dropped.
    pub(super) fn write_input(&mut self) {
        let Some(Process { stdin: slot @ Some(_), .. }) = &mut self.process else {
            return self.unwritten.clear();
        };
        if !self.unwritten.is_empty() {
            let written = slot.as_ref().and_then(|mut stdin| stdin.write(&self.unwritten).ok());
            self.unwritten.drain(..written.unwrap_or(0));
        }
        if self.unwritten.is_empty() && self.ends_input {
            *slot = None;
        }
    }
}
