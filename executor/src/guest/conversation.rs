//! Carries one program's frames to and from a guest, trusting none that come back.

use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use oncevm_protocol::{
    Decoder, Exit, JobFile, MAX_CHUNK, MAX_ERROR_BYTES, MAX_FRAME_TO_HOST, ToGuest, ToHost,
};
use rustix::event::PollFlags;
use rustix::io::Errno;

use crate::guest::frames::{is_open, push};
use crate::guest::watchdog::{StopReason, Watchdog};
use crate::result::displays::DisplayBuffer;
use crate::result::output::{Capture, Listener, Stream};
use crate::text::printable;

/// Where the conversation stopped.
pub(crate) enum End {
    Exit(Exit),
    Stopped(StopReason),
    /// The same for a cell of a sandbox that did not heed its interrupt.
    InterpreterKilled(StopReason),
    /// A file was longer than its limit.
    TooLarge,
    /// The channel ended with no exit.
    HungUp,
    /// The agent gave up, or said something that it must not.
    Broken(String),
    /// The guest could not store the job's files, so nothing was started.
    Unprepared(ErrorKind, String),
}

/// What has yet to be sent.
#[derive(Default)]
pub(crate) struct Outbox<'a> {
    pub(crate) frames: Vec<u8>,
    sent: usize,
    /// Standard input is framed a chunk at a time, as the guest makes room.
    stdin_bytes: &'a [u8],
    stdin_file: Option<BorrowedFd<'a>>,
    stdin_is_open: bool,
}

impl<'a> Outbox<'a> {
    pub(crate) fn new(
        frames: Vec<u8>,
        stdin_bytes: &'a [u8],
        stdin_file: Option<BorrowedFd<'a>>,
    ) -> Self {
        let stdin_is_open = !stdin_bytes.is_empty() || stdin_file.is_some();
        Self { frames, stdin_bytes, stdin_file, stdin_is_open, ..Self::default() }
    }

    /// Sends until the channel is full or nothing is left.
    fn send(&mut self, mut channel: &UnixStream) {
        loop {
            self.frame_given_input();
            if self.frames.is_empty() {
                return;
            }
            match channel.write(&self.frames[self.sent..]) {
                Ok(count) => self.sent += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // The guest is gone, which reading will show.
                Err(_) => *self = Self::default(),
            }
            if self.sent == self.frames.len() {
                self.frames.clear();
                self.sent = 0;
            }
        }
    }

    fn frame_given_input(&mut self) {
        if !self.stdin_is_open || self.frames.len() >= MAX_CHUNK {
            return;
        }
        let (chunk, rest) = self.stdin_bytes.split_at(self.stdin_bytes.len().min(MAX_CHUNK));
        self.stdin_bytes = rest;
        if !chunk.is_empty() {
            push(&mut self.frames, &ToGuest::Stdin(chunk));
        }
        if rest.is_empty() && self.stdin_file.is_none() {
            push(&mut self.frames, &ToGuest::StdinEnd);
            self.stdin_is_open = false;
        }
    }

    fn frame_live_input(&mut self, file: BorrowedFd) {
        let mut chunk = vec![0; MAX_CHUNK];
        match rustix::io::read(file, &mut chunk[..]) {
            Ok(count @ 1..) => push(&mut self.frames, &ToGuest::Stdin(&chunk[..count])),
            Err(Errno::INTR | Errno::AGAIN) => {}
            _ => self.stdin_file = None,
        }
    }
}

/// What has been received.
pub(crate) struct Inbox<'a> {
    pub(crate) outputs: [Capture; 2],
    pub(crate) listener: Option<Listener<'a>>,
    /// The file that was asked for, and its limit.
    pub(crate) expected: Option<(JobFile, u64)>,
    /// Whether it is no error if that file is missing.
    pub(crate) is_optional: bool,
    pub(crate) displays: DisplayBuffer<'a>,
    pub(crate) keeps_result_as_text: bool,
    pub(crate) collected: Vec<u8>,
    pub(crate) error_report: Vec<u8>,
}

impl Inbox<'_> {
    pub(crate) fn new(
        capture: impl Fn(Stream) -> Capture,
        expected: Option<(JobFile, u64)>,
    ) -> Self {
        let outputs = [Stream::Stdout, Stream::Stderr].map(capture);
        Self {
            outputs,
            listener: None,
            expected,
            is_optional: false,
            displays: DisplayBuffer::default(),
            keeps_result_as_text: false,
            collected: Vec::new(),
            error_report: Vec::new(),
        }
    }

    fn accept(&mut self, message: ToHost) -> Option<End> {
        let (file, bytes, limit) = match (message, self.expected) {
            (ToHost::Output(stream, bytes), _) => {
                self.outputs[stream as usize].accept(bytes, &mut self.listener);
                return None;
            }
            (ToHost::Exit(exit), _) => return Some(End::Exit(exit)),
            (ToHost::Failure(text), _) => {
                return Some(End::Broken(format!("the guest's agent failed: {}", printable(text))));
            }
            (ToHost::File(JobFile::Error, bytes), _) => {
                (&mut self.error_report, bytes, MAX_ERROR_BYTES)
            }
            (ToHost::File(file, bytes), Some((expected, limit))) if file == expected => {
                (&mut self.collected, bytes, limit)
            }
            _ => return Some(End::Broken("the guest sent a message out of turn".into())),
        };
        if (file.len() + bytes.len()) as u64 > limit {
            return Some(End::TooLarge);
        }
        file.extend_from_slice(bytes);
        None
    }
}

pub(crate) fn converse(
    channel: &UnixStream,
    watchdog: &Watchdog,
    mut outbox: Outbox,
    inbox: &mut Inbox,
) -> End {
    let mut decoder = Decoder::new(MAX_FRAME_TO_HOST);
    loop {
        outbox.send(channel);
        let is_full = !outbox.frames.is_empty();
        let wanted = if is_full { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        let live_input = outbox.stdin_file.filter(|_| !is_full);
        let mut interests = vec![(channel.as_fd(), wanted)];
        interests.extend(live_input.map(|file| (file, PollFlags::IN)));
        // Past a limit the VM is dead, and the loop goes on only through what it had sent.
        if let (Some(ready), Some(file)) = (watchdog.wait(&interests), live_input)
            && !ready[1].is_empty()
        {
            outbox.frame_live_input(file);
        }
        if !is_open(decoder.fill(channel)) {
            return watchdog.stop_reason().map_or(End::HungUp, End::Stopped);
        }
        loop {
            match decoder.message() {
                Ok(None) => break,
                Ok(Some(message)) => match inbox.accept(message) {
                    Some(end) => return end,
                    None => continue,
                },
                Err(error) => return End::Broken(format!("the guest broke the protocol: {error}")),
            }
        }
    }
}

#[cfg(test)]
mod tests;
