//! Where a job's programs run. The plain way takes one write, and ends the VM at a limit.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use oncevm_protocol::session::Dialogue;
use oncevm_protocol::{JobFile, Program, Start, ToGuest};

use crate::guest::conversation::{End, Inbox, Outbox, converse};
use crate::guest::watchdog::Watchdog;
use crate::guest::{Peer, frames};
use crate::{Cancel, Error};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Role {
    /// Any program. It leaves no result or error report.
    #[default]
    Command,
    Compiler,
    /// The job's source, or what was compiled from it.
    Code,
}

/// One program's run.
#[derive(Default)]
pub(crate) struct Step<'a> {
    /// `None` is the runner that is warm.
    pub(crate) program: Option<Program>,
    pub(crate) description: Option<&'a str>,
    pub(crate) role: Role,
    /// Only a session has one.
    pub(crate) dialogue: Option<Dialogue>,
    pub(crate) stdin: &'a [u8],
    pub(crate) live_stdin: Option<BorrowedFd<'a>>,
    pub(crate) output_bytes: u64,
    pub(crate) wall: Duration,
    pub(crate) cpu: Option<Duration>,
    pub(crate) cancel: Option<&'a Cancel>,
}

impl Step<'_> {
    pub(crate) fn has_stdin(&self) -> bool {
        !self.stdin.is_empty() || self.live_stdin.is_some()
    }

    /// `expected` is the file to send back, and its limit.
    pub(crate) fn start_frame(&mut self, expected: Option<(JobFile, u64)>, out: &mut Vec<u8>) {
        let start = Start {
            now: frames::now(),
            program: self.program.take(),
            description: self.description,
            has_stdin: self.has_stdin(),
            output_bytes: self.output_bytes,
            // The byte past the limit shows that there was more.
            collect: expected.map(|(file, limit)| (file, limit.saturating_add(1))),
        };
        frames::push(out, &ToGuest::Start(start));
    }
}

pub(crate) trait Venue {
    /// A failure shows in the next `run`.
    fn store(&mut self, file: JobFile, bytes: &[u8]);

    fn run(&mut self, step: Step, inbox: &mut Inbox) -> Result<End, Error>;
}

pub(crate) struct PlainVenue<'a> {
    pub(crate) instance: &'a dyn Peer,
    /// What goes out with the next step.
    pub(crate) frames: Vec<u8>,
}

impl Venue for PlainVenue<'_> {
    fn store(&mut self, file: JobFile, bytes: &[u8]) {
        frames::file_frames(file, bytes, &mut self.frames);
    }

    fn run(&mut self, mut step: Step, inbox: &mut Inbox) -> Result<End, Error> {
        step.start_frame(inbox.expected, &mut self.frames);
        let outbox = Outbox::new(std::mem::take(&mut self.frames), step.stdin, step.live_stdin);
        let watchdog = Watchdog::start(self.instance, step.wall, step.cpu, step.cancel);
        let may_block = inbox.listener.is_some() || step.live_stdin.is_some();
        let talk = || converse(self.instance.channel(), &watchdog, outbox, inbox);
        if may_block { watchdog.guard(talk) } else { Ok(talk()) }
    }
}
