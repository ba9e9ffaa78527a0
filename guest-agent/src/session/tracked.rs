//! One process of a session: its input, and its output.

use std::fs::File;
use std::io::{self, Read, Write};

use oncevm_protocol::Exit;
use oncevm_protocol::session::{Dialogue, Reply, Tag};

use super::answer;
use super::output::Output;
use crate::link::Link;
use crate::process::{LARGEST_PIPE, Process};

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
    pub(super) outputs: [Output; 2],
    /// How much more of each output is kept. `None` in the background.
    pub(super) room: Option<[u64; 2]>,
    pub(super) unwritten: Vec<u8>,
    pub(super) ends_input: bool,
    pub(super) is_alone: bool,
    /// Only a warm runner announces its ending.
    pub(super) may_announce: bool,
    pub(super) kills_before: u64,
    pub(super) poll: Option<Tag>,
    /// The reads that wait for output past these offsets.
    pub(super) reads: Vec<(Tag, [u64; 2])>,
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
        match &mut self.room {
            Some(room) => {
                let kept = room[index].min(count as u64);
                room[index] -= kept;
                self.outputs[index].push(&buffer[..kept as usize]);
            }
            None => self.outputs[index].push_overwriting(&buffer[..count]),
        }
        count
    }

    /// Whether a read at these offsets has anything to report.
    pub(super) fn has_news_at(&self, offsets: [u64; 2]) -> bool {
        self.exit.is_some() || offsets != self.outputs.each_ref().map(Output::end)
    }

    pub(super) fn answer_read(
        &self,
        tag: Tag,
        offsets: [u64; 2],
        link: &mut Link,
    ) -> io::Result<()> {
        let parts = [0, 1].map(|index| self.outputs[index].read_at(offsets[index]));
        let ends =
            [0, 1].map(|index| offsets[index] + parts[index].0 + parts[index].1.len() as u64);
        let exit = self.exit.filter(|_| ends == self.outputs.each_ref().map(Output::end));
        let [(_, stdout), (_, stderr)] = &parts;
        let dropped = parts.each_ref().map(|(dropped, _)| *dropped);
        answer(link, tag, Reply::Progress { stdout, stderr, dropped, exit })
    }

    /// Takes what it has written so far.
    pub(super) fn drain_outputs(&mut self, buffer: &mut [u8]) {
        for index in 0..self.outputs.len() {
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
        self.display.is_none() && (self.room.is_none() || !self.outputs[index].is_full())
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
