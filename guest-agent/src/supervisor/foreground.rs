//! The output, displays, exit and result of a program that the host waits for, as one stream.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Take};

use oncevm_protocol::{
    Channel, Ending, Exit, MAX_CHUNK, MAX_ERROR_BYTES, Reply, ResultFile, Run, RunnerMode, paths,
};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::{Errno, ioctl_fionread};

use super::interpreters::Interpreters;
use crate::events::Watched;
use crate::files::access;
use crate::link::{Link, Stream};
use crate::sys::PAGE;

const OUTPUTS: [Channel; 2] = [Channel::Stdout, Channel::Stderr];

pub(super) struct Foreground {
    pub(super) stream: Stream,
    pub(super) runner_mode: Option<RunnerMode>,
    pub(super) context: u32,
    pub(super) owns_vm: bool,
    /// Only a warm runner announces its exit.
    pub(super) may_announce: bool,
    pub(super) has_displayed: bool,
    /// Each output stays in its pipe until the exit, while it has fewer bytes than this.
    pub(super) held_bytes: Option<u64>,
    /// What waits for credit.
    queue: VecDeque<Item>,
    /// How much more is sent of each output, and of displays.
    output_room: [u64; 2],
    display_room: u64,
    result: Option<(ResultFile, u64)>,
    reports_errors: bool,
}

enum Item {
    Bytes(Channel, Vec<u8>),
    File(Channel, Take<File>),
    EndOfDisplay,
    Done,
}

impl Foreground {
    pub(super) fn new(stream: Stream, run: &Run) -> Self {
        Self {
            stream,
            runner_mode: run.runner_mode,
            context: run.context,
            owns_vm: run.owns_vm,
            may_announce: run.program.is_none() && run.owns_vm,
            has_displayed: false,
            held_bytes: None,
            queue: VecDeque::new(),
            output_room: [run.output_bytes; 2],
            display_room: run.display_bytes,
            result: run.result,
            reports_errors: run.is_job || run.owns_vm,
        }
    }

    pub(super) fn is_cell(&self) -> bool {
        self.runner_mode == Some(RunnerMode::Cell)
    }

    /// Whether to read more output. If not, the program waits for the host.
    pub(super) fn has_room(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn push(&mut self, index: usize, bytes: &[u8]) {
        let kept = self.output_room[index].min(bytes.len() as u64);
        self.output_room[index] -= kept;
        let chunks = bytes[..kept as usize].chunks(MAX_CHUNK);
        self.queue.extend(chunks.map(|chunk| Item::Bytes(OUTPUTS[index], chunk.into())));
    }

    /// For output that was held. It is read only after the exit has been sent.
    pub(super) fn push_pipes(&mut self, pipes: &[Watched]) {
        for ((pipe, channel), room) in pipes.iter().zip(OUTPUTS).zip(self.output_room) {
            if let Ok(count @ 1..) = ioctl_fionread(&pipe.file)
                && let Ok(file) = pipe.file.try_clone()
            {
                self.queue.push_back(Item::File(channel, file.take(count.min(room))));
            }
        }
    }

    pub(super) fn push_display(&mut self) {
        self.has_displayed = true;
        if !self.queue.iter().any(|item| matches!(item, Item::EndOfDisplay)) {
            self.push_file(Channel::Display, paths::DISPLAY, self.display_room);
            self.queue.push_back(Item::EndOfDisplay);
        }
    }

    /// `inline_result` takes the place of the result's file.
    pub(super) fn finish(&mut self, exit: Exit, inline_result: Option<Vec<u8>>, link: &mut Link) {
        self.stream.send(link, Reply::Exit(exit));
        match (exit.ending, self.result, inline_result) {
            (Ending::Code(0), Some(_), Some(bytes)) if bytes.is_empty() => {}
            (Ending::Code(0), Some(_), Some(bytes)) => {
                self.queue.push_back(Item::Bytes(Channel::Result, bytes));
            }
            (Ending::Code(0), Some((ResultFile::Value, limit)), None) => {
                self.push_file(Channel::Result, paths::RESULT, limit);
            }
            (Ending::Code(0), Some((ResultFile::Program, limit)), None) => {
                self.push_file(Channel::Result, paths::PROGRAM, limit);
            }
            (Ending::Code(1..) | Ending::Signal(_), ..) if self.reports_errors => {
                self.push_file(Channel::Error, paths::ERROR, MAX_ERROR_BYTES);
            }
            _ => {}
        }
        self.queue.push_back(Item::Done);
    }

    /// A file that is missing or unreadable counts as empty.
    fn push_file(&mut self, channel: Channel, path: &str, limit: u64) {
        let path = &*paths::in_context(self.context, path);
        // The user owns the directory, so this may be a link to root's files, or a FIFO.
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let opened = match open(path, flags, Mode::empty()) {
            // Another user's program has written it.
            Err(Errno::ACCESS) if access::as_root().is_ok() => open(path, flags, Mode::empty()),
            opened => opened,
        };
        if let Ok(file) = opened {
            self.queue.push_back(Item::File(channel, File::from(file).take(limit)));
        }
    }

    /// Sends as far as there is credit. Returns whether the stream has ended.
    pub(super) fn send(
        &mut self,
        link: &mut Link,
        interpreters: &Interpreters,
        buffer: &mut [u8],
    ) -> bool {
        while let Some(item) = self.queue.pop_front_if(|_| self.stream.has_credit()) {
            match item {
                Item::Bytes(channel, bytes) => self.stream.send(link, Reply::Data(channel, &bytes)),
                Item::File(channel, mut file) => {
                    // The exit goes first, since the case's time runs until the host has that.
                    if self.held_bytes.is_some()
                        && file.limit() > PAGE as u64
                        && OUTPUTS.contains(&channel)
                    {
                        link.flush();
                    }
                    let Ok(count @ 1..) = file.read(buffer) else { continue };
                    self.stream.send(link, Reply::Data(channel, &buffer[..count]));
                    if channel == Channel::Display {
                        self.display_room = file.limit();
                    }
                    if count == buffer.len() {
                        self.queue.push_front(Item::File(channel, file));
                    }
                }
                Item::EndOfDisplay => {
                    self.stream.send(link, Reply::EndOfDisplay);
                    if let Some(interpreter) = interpreters.get(self.context) {
                        interpreter.fifos.acknowledge_display();
                    }
                }
                Item::Done => {
                    self.stream.send(link, Reply::Done);
                    return true;
                }
            }
        }
        false
    }
}
