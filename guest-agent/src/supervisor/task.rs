//! One program that the host has started: its input, and where its output goes.

use std::io;
use std::rc::Rc;

use oncevm_protocol::{Exit, Program, Reply, Tag};

use super::background::Background;
use super::foreground::Foreground;
use super::interpreters::Interpreters;
use super::process::{self, Process, Streams};
use super::terminal;
use crate::accounts::Account;
use crate::link::Link;
use crate::sys;

const END_OF_TRANSMISSION: u8 = 4;

pub(crate) struct Task {
    /// `None` once it has ended.
    pub(super) process: Option<Process>,
    pub(super) output: Output,
    /// How many processes the kernel had killed for lack of memory when it started.
    pub(super) oom_kills: u64,
    pub(super) ends_input: bool,
    /// The `Input` requests that wait for `unwritten` to be taken.
    pub(super) inputs: Vec<Tag>,
    unwritten: Vec<u8>,
}

pub(super) enum Output {
    Foreground(Foreground),
    Background(Background),
}

impl Output {
    pub(super) fn push(&mut self, index: usize, bytes: &[u8]) {
        match self {
            Self::Foreground(output) => output.push(index, bytes),
            Self::Background(output) => output.push(index, bytes),
        }
    }

    fn has_room(&self) -> bool {
        match self {
            Self::Foreground(output) => output.has_room(),
            Self::Background(output) => output.has_room(),
        }
    }

    /// Returns whether the host has had its last reply.
    fn send(&mut self, link: &mut Link, interpreters: &Interpreters, buffer: &mut [u8]) -> bool {
        match self {
            Self::Foreground(output) => output.send(link, interpreters, buffer),
            Self::Background(output) => {
                output.advance(link);
                false
            }
        }
    }

    fn finish(&mut self, exit: Exit, inline_result: Option<Vec<u8>>, link: &mut Link) {
        match self {
            Self::Foreground(output) => output.finish(exit, inline_result, link),
            Self::Background(output) => output.exit = Some(exit),
        }
    }
}

impl Task {
    pub(super) fn new(output: Output, oom_kills: u64) -> Self {
        let (ends_input, inputs, unwritten) = Default::default();
        Self { process: None, output, oom_kills, ends_input, inputs, unwritten }
    }

    /// A program that cannot be started ends at once.
    pub(super) fn start(
        &mut self,
        program: &Program,
        is_runner: bool,
        streams: Streams,
        account: &Rc<Account>,
        link: &mut Link,
    ) {
        match Process::start(program, is_runner, streams, account) {
            Ok(process) => self.process = Some(process),
            Err(error) => {
                let (message, exit) = process::start_failure(program, &error);
                let has_stderr = !matches!(streams, Streams::Terminal(_));
                self.output.push(usize::from(has_stderr), message.as_bytes());
                self.output.finish(exit, None, link);
            }
        }
    }

    /// Passes on the rest of its output and its exit, and returns its process. See
    /// [`Process::drain_outputs`] for `trusts_readiness`.
    pub(super) fn finish(
        &mut self,
        exit: Exit,
        trusts_readiness: bool,
        link: &mut Link,
        buffer: &mut [u8],
    ) -> Option<Process> {
        let mut process = self.process.take()?;
        match self.foreground().filter(|it| it.held_bytes.is_some()) {
            Some(output) => output.push_pipes(&process.outputs),
            None => process.drain_outputs(trusts_readiness, buffer, |index, bytes| {
                self.output.push(index, bytes);
            }),
        }
        let base_memory_bytes = process.base_memory_bytes;
        self.output.finish(Exit { base_memory_bytes, ..exit }, None, link);
        Some(process)
    }

    pub(super) fn foreground(&mut self) -> Option<&mut Foreground> {
        match &mut self.output {
            Output::Foreground(output) => Some(output),
            Output::Background(_) => None,
        }
    }

    pub(super) fn background(&mut self) -> Option<&mut Background> {
        match &mut self.output {
            Output::Foreground(_) => None,
            Output::Background(output) => Some(output),
        }
    }

    pub(crate) fn write(&mut self, tag: Tag, bytes: &[u8]) {
        self.unwritten.extend_from_slice(bytes);
        self.inputs.push(tag);
    }

    pub(crate) fn end_input(&mut self) {
        match self.background().is_some_and(|it| it.is_terminal) {
            true => self.unwritten.push(END_OF_TRANSMISSION),
            false => self.ends_input = true,
        }
    }

    pub(crate) fn signal(&self, signal: u8) {
        if let Some(process) = &self.process {
            sys::signal_group(process.pid, signal);
        }
    }

    pub(crate) fn resize(&self, size: [u16; 2]) -> io::Result<()> {
        let output = self.process.as_ref().map(|process| &process.outputs[0]);
        output.filter(|it| it.is_terminal).map_or(Ok(()), |it| terminal::resize(&it.file, size))
    }

    /// Input for a process that has ended, or whose input has, is dropped.
    pub(super) fn write_input(&mut self, link: &mut Link) {
        let stdin = self.process.as_mut().and_then(|process| process.stdin.as_mut());
        if stdin.is_none_or(|stdin| stdin.write(&mut self.unwritten).is_err()) {
            self.unwritten.clear();
        }
        if self.unwritten.is_empty() {
            for tag in self.inputs.drain(..) {
                link.reply(tag, Reply::Done);
            }
            if let Some(process) = self.process.as_mut().filter(|_| self.ends_input) {
                process.stdin = None;
            }
        }
    }

    /// Moves input and output as far as possible. Returns whether nothing more is wanted of it.
    pub(super) fn advance(
        &mut self,
        link: &mut Link,
        interpreters: &Interpreters,
        buffer: &mut [u8],
    ) -> bool {
        self.write_input(link);
        if self.output.send(link, interpreters, buffer) {
            return true;
        }
        if let (Some(process), Output::Foreground(output)) = (&mut self.process, &mut self.output)
            && let Some(limit) = output.held_bytes
        {
            if process.can_hold_output(limit) {
                return false;
            }
            output.held_bytes = None;
        }
        if let Some(process) = self.process.as_mut().filter(|_| self.output.has_room()) {
            process.read_outputs(buffer, |index, bytes| self.output.push(index, bytes));
        }
        self.output.send(link, interpreters, buffer)
    }
}
