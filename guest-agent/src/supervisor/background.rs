//! The output of a background process, which is kept so that the host can read it by offset.

use std::io::{self, ErrorKind};

use oncevm_protocol::{Exit, Reply, Tag};

use super::ring::Ring;
use crate::link::Link;

#[derive(Default)]
pub(crate) struct Background {
    pub(super) outputs: [Ring; 2],
    pub(super) exit: Option<Exit>,
    pub(super) is_terminal: bool,
    /// Whether the process waits for a reader. Otherwise the oldest output is dropped.
    pub(crate) holds_output: bool,
    /// The reads that wait for output past these offsets.
    pub(super) reads: Vec<(Tag, [u64; 2])>,
}

impl Background {
    pub(super) fn has_room(&self) -> bool {
        !self.holds_output || !self.outputs.iter().any(Ring::is_full)
    }

    pub(super) fn push(&mut self, index: usize, bytes: &[u8]) {
        match self.holds_output {
            true => self.outputs[index].push(bytes),
            false => self.outputs[index].push_overwriting(bytes),
        }
    }

    pub(crate) fn read(&mut self, tag: Tag, offsets: [u64; 2]) -> io::Result<()> {
        if self.outputs.iter().zip(offsets).any(|(output, offset)| offset > output.end()) {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it is past the output's end"));
        }
        for (output, offset) in self.outputs.iter_mut().zip(offsets) {
            output.acknowledge(offset);
        }
        self.reads.push((tag, offsets));
        Ok(())
    }

    pub(crate) fn stop_waiting(&mut self, read: Tag, link: &mut Link) {
        self.answer_reads(link, |tag, _| tag == read);
    }

    /// Answers the reads that have anything to report.
    pub(super) fn advance(&mut self, link: &mut Link) {
        let (has_exited, ends) = (self.exit.is_some(), self.outputs.each_ref().map(Ring::end));
        self.answer_reads(link, |_, offsets| has_exited || offsets != ends);
    }

    fn answer_reads(&mut self, link: &mut Link, is_due: impl Fn(Tag, [u64; 2]) -> bool) {
        for (tag, offsets) in self.reads.extract_if(.., |(tag, offsets)| is_due(*tag, *offsets)) {
            let parts = [0, 1].map(|index| self.outputs[index].read_at(offsets[index]));
            let dropped = parts.each_ref().map(|(dropped, _)| *dropped);
            let ends =
                [0, 1].map(|index| offsets[index] + dropped[index] + parts[index].1.len() as u64);
            let exit = self.exit.filter(|_| ends == self.outputs.each_ref().map(Ring::end));
            let [(_, stdout), (_, stderr)] = &parts;
            link.reply(tag, Reply::Progress { stdout, stderr, dropped, exit });
        }
    }
}
