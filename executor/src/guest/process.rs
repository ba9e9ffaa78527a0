//! Runs one program in a guest: its files and input in, and its output, displays and result out.

use std::io::ErrorKind;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oncevm_protocol::{
    Batch, Channel, Ending, Exit, MAX_CHUNK, MAX_ERROR_BYTES, Request, ResultFile, Run, RunnerMode,
    Source, Tag,
};
use rustix::io::Errno;

use super::reading::Entries;
use super::session::{Deadline, Pending, Session};
use super::streams::Answer;
use super::watchdog::{self, GRACE, MemoryWatch, StopReason, TOO_SLOW, Watchdog};
use super::writing::Writer;
use crate::result::displays::DisplayBuffer;
use crate::result::output::{Capture, Listener, Stream};
use crate::{Cancel, Error};

/// Whose VM it is, which decides what a limit ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// The VM is this job's alone. Without a diff, a limit ends the VM.
    Job {
        wants_diff: bool,
    },
    /// The VM is one case's. It has had its baseline, and its output limit ends it.
    Case,
    Sandbox,
}

/// One program to run.
#[derive(Default)]
pub(crate) struct Step<'a> {
    /// What follows from the scope, the input and the inbox is filled in when it is sent.
    pub(crate) run: Run<'a>,
    pub(crate) stdin: &'a [u8],
    /// The session must have a thread for this, and for a listener that may block.
    pub(crate) live_stdin: Option<BorrowedFd<'a>>,
    pub(crate) wall: Duration,
    pub(crate) cpu: Option<Duration>,
    /// The limit in bytes, and what the VM had written before.
    pub(crate) memory: Option<(u64, u64)>,
    pub(crate) cancel: Option<&'a Cancel>,
    /// Asks for [`ProgramRunner::diff`], with this many bytes of content at most.
    pub(crate) diff_bytes: Option<u64>,
}

/// How a step ended.
#[derive(Debug)]
pub(crate) enum End {
    Exit(Exit),
    Stopped(StopReason),
    /// The same for a sandbox's cell that ignored SIGINT.
    InterpreterKilled(StopReason),
    /// The result or the error report was longer than its limit.
    TooLarge,
    /// The guest died, or broke the protocol.
    Broken(String),
    /// The guest could not store the job's files, so nothing was started.
    Unprepared(ErrorKind, String),
}

impl End {
    /// An error of the guest's is an ending, and one of the host's stays an error.
    fn from_error(error: Error) -> Result<Self, Error> {
        match error {
            Error::SandboxEnded { reason } => Ok(Self::Broken(reason)),
            Error::Guest { kind, problem } => Ok(Self::Unprepared(kind, problem)),
            error => Err(error),
        }
    }
}

/// What a program has sent.
pub(crate) struct Inbox<'a> {
    pub(crate) outputs: [Capture; 2],
    pub(crate) listener: Option<Listener<'a>>,
    pub(crate) displays: DisplayBuffer<'a>,
    /// The file to ask for, and its limit.
    pub(crate) expected: Option<(ResultFile, u64)>,
    pub(crate) result: Vec<u8>,
    pub(crate) error_report: Vec<u8>,
    /// The part of a display that has arrived.
    display: Vec<u8>,
}

impl Inbox<'_> {
    pub(crate) fn new(
        capture: impl Fn(Stream) -> Capture,
        expected: Option<(ResultFile, u64)>,
    ) -> Self {
        let (listener, displays, result, error_report, display) = Default::default();
        let outputs = [Stream::Stdout, Stream::Stderr].map(capture);
        Self { outputs, listener, displays, expected, result, error_report, display }
    }
}

/// Runs a job's programs, one after another. Their files travel in the same write as the request.
pub(crate) struct ProgramRunner<'a> {
    session: &'a Arc<Session>,
    pub(crate) scope: Scope,
    /// The files that the next program needs, and the first failure to store one.
    writer: Option<Writer<'a>>,
    failure: Option<Error>,
    /// Whether a baseline may take so long that it must not count against a program's limits.
    pub(crate) needs_separate_rebase: bool,
    /// It bounds the work that no program's limit covers.
    deadline: Option<Deadline>,
    /// What the last program has changed. The guest kills all processes, and sends it right after the exit.
    pub(crate) diff: Option<Entries>,
    /// The last program's, even if it was stopped.
    pub(crate) exit: Option<Exit>,
    /// When a case exited or was stopped, and the VM's CPU time then.
    pub(crate) case_end: Option<(Instant, Duration)>,
}

impl<'a> ProgramRunner<'a> {
    pub(crate) fn new(session: &'a Arc<Session>, scope: Scope) -> Self {
        let (writer, failure, needs_separate_rebase, deadline, diff) = Default::default();
        Self {
            session,
            scope,
            writer,
            failure,
            needs_separate_rebase,
            deadline,
            diff,
            exit: None,
            case_end: None,
        }
    }

    /// The session ends after `time`, unless a program has started by then.
    pub(crate) fn allow(&mut self, time: Duration, reason: &'static str) {
        self.deadline = Some(self.session.deadline(time, reason));
    }

    /// Makes the files that are put next take effect together or not at all.
    pub(crate) fn stage(&mut self) {
        self.writer = Some(self.session.staged_writer());
    }

    /// Does nothing after a failure, which the next program's end reports.
    pub(crate) fn put(&mut self, work: impl FnOnce(&mut Writer) -> Result<(), Error>) {
        if self.failure.is_none() {
            self.failure = work(self.writer.get_or_insert_with(|| self.session.writer())).err();
        }
    }

    /// Waits until the files are stored, if that is long enough to matter to a program's time limit.
    pub(crate) fn commit_if_large(&mut self) {
        if self.writer.as_ref().is_some_and(|it| !it.is_small()) {
            self.commit();
        }
    }

    /// Waits until the files are stored. The next program's end reports a failure.
    pub(crate) fn commit(&mut self) {
        if let Some(writer) = self.writer.take_if(|_| self.failure.is_none()) {
            (self.failure, self.needs_separate_rebase) = (writer.commit().err(), true);
        }
    }

    /// Readies the VM to be saved for a batch's cases. An ending says why it could not be.
    pub(crate) fn prepare_batch(
        &mut self,
        batch: Batch,
        rebases: bool,
    ) -> Result<Option<End>, Error> {
        self.commit();
        let mut requests =
            rebases.then_some(Request::Rebase).into_iter().chain([Request::PrepareBatch(batch)]);
        let outcome = match self.failure.take() {
            Some(failure) => Err(failure),
            None => requests.try_for_each(|request| self.session.call(request).map(drop)),
        };
        outcome.err().map(End::from_error).transpose()
    }

    pub(crate) fn run(&mut self, step: Step, inbox: &mut Inbox) -> Result<End, Error> {
        let outcome = match self.as_later_cell(&step).map(|short| self.try_run(short, inbox)) {
            None | Some(Err(Error::Guest { kind: ErrorKind::NotFound, .. })) => {
                self.try_run(step, inbox)
            }
            Some(outcome) => outcome,
        };
        outcome.or_else(End::from_error)
    }

    /// A sandbox's interpreter is usually running, so a short cell is first sent without what starts one.
    fn as_later_cell<'b>(&self, step: &Step<'b>) -> Option<Step<'b>> {
        let is_bare = self.writer.is_none() && self.failure.is_none() && step.stdin.is_empty();
        (self.scope == Scope::Sandbox
            && step.run.cell.is_some()
            && is_bare
            && step.live_stdin.is_none())
        .then_some(Step { run: Run { program: None, description: None, ..step.run }, ..*step })
    }

    fn try_run(&mut self, step: Step, inbox: &mut Inbox) -> Result<End, Error> {
        let (Step { mut run, stdin, live_stdin, wall, cpu, memory, cancel, diff_bytes }, session) =
            (step, self.session);
        let mut writer = self.writer.take();
        self.exit = None;
        self.failure.take().map_or(Ok(()), Err)?;
        let is_case = self.scope == Scope::Case;
        run.rebases = diff_bytes.is_some() && !is_case;
        if run.rebases && self.needs_separate_rebase {
            writer.take().map(Writer::commit).transpose()?;
            session.call(Request::Rebase)?;
            run.rebases = false;
        }
        // The byte past a limit shows that there was more.
        run.result = inbox.expected.map(|(file, limit)| (file, limit.saturating_add(1)));
        run.display_bytes = inbox.displays.room.saturating_add(1);
        run.has_stdin = !stdin.is_empty() || live_stdin.is_some();
        (run.commits, run.owns_vm) = (writer.is_some(), self.scope != Scope::Sandbox);

        let escalation = match (self.scope, run.runner_mode) {
            (Scope::Job { wants_diff: false }, _) => watchdog::KILL_VM,
            (Scope::Case, _) => watchdog::FLUSH,
            (Scope::Sandbox, Some(RunnerMode::Cell)) => watchdog::INTERRUPT,
            _ => watchdog::KILL,
        };
        let (cpu, cancel) = (cpu.map(|limit| (limit, session.peer.cpu_time())), cancel.cloned());
        let memory = memory.map(|(limit, before)| MemoryWatch::new(limit, before));
        let watchdog = Watchdog {
            started: Instant::now(),
            wall,
            cpu,
            memory,
            cancel,
            escalation,
            stopped: None,
        };
        let input =
            Input { given: stdin, live: live_stdin, is_open: run.has_stdin, pending_write: None };
        let mut relay = Relay {
            has_displays: run.runner_mode.is_some(),
            stream: session.queue_with_limits(Request::Run(run), watchdog)?,
            inbox,
            exit: None,
            stop_reason: None,
            is_case,
            case_end: None,
        };
        if let Some(writer) = writer {
            writer.mark_committed();
        }
        (self.deadline, self.needs_separate_rebase) = (None, true);
        if let Some(bytes) = diff_bytes {
            let source = Source::FinalDiff(bytes, Some(relay.stream.tag()));
            self.diff = Some(Entries::of_diff(session.queue_request(Request::Read(source))?));
        }

        // A sandbox's other callers may delay this one.
        let grace = if self.scope == Scope::Sandbox { GRACE.saturating_add(wall) } else { GRACE };
        let outcome = relay.run(input, grace);
        relay.inbox.displays.is_truncated |= !relay.inbox.display.is_empty();
        (self.exit, self.case_end) = (relay.exit, relay.case_end);
        if let Some(StopReason::Output(_)) = relay.stop_reason {
            // The program is still running.
            self.diff = None;
        }
        // What comes next in a sandbox is bounded by its lifetime.
        if self.scope != Scope::Sandbox {
            self.allow(GRACE, TOO_SLOW);
        }
        match (outcome, relay.stop_reason) {
            (Ok(End::Exit(Exit { ending: Ending::Signal(_), .. })), Some(reason))
                if escalation == watchdog::INTERRUPT =>
            {
                Ok(End::InterpreterKilled(reason))
            }
            // All of it had been sent before the VM was killed.
            (Ok(end), _) if escalation == watchdog::KILL_VM => Ok(end),
            (_, Some(reason)) => Ok(End::Stopped(reason)),
            (outcome, None) => outcome,
        }
    }
}

/// A program that is running.
struct Relay<'a, 'b> {
    stream: Pending,
    inbox: &'a mut Inbox<'b>,
    has_displays: bool,
    exit: Option<Exit>,
    stop_reason: Option<StopReason>,
    is_case: bool,
    case_end: Option<(Instant, Duration)>,
}

impl Relay<'_, '_> {
    fn run(&mut self, mut input: Input, mut grace: Duration) -> Result<End, Error> {
        let (session, id) = (self.stream.session.clone(), self.stream.tag());
        input.send_given(&session, id)?;
        session.flush();
        loop {
            // After the exit, only the guest's time counts, and not the listener's.
            let is_bounded = self.exit.is_some();
            let started = Instant::now();
            if !self.stream.is_ready() || input.waits_for().is_some() {
                let timeout = match self.stream.is_ready() {
                    true => Duration::ZERO,
                    false if is_bounded => grace,
                    false => Duration::MAX,
                };
                let fds =
                    Vec::from_iter([self.stream.event()].into_iter().chain(input.waits_for()));
                let is_input_ready = session.wait(&fds, timeout);
                // If the session has ended, the stream says why.
                let _ = input.advance(&session, id, is_input_ready);
            }
            let answer = self.stream.is_ready().then(|| self.stream.next()).transpose()?;
            if is_bounded {
                grace = grace.saturating_sub(started.elapsed());
            }
            if grace.is_zero() {
                session.end(TOO_SLOW);
            }
            if let Some(end) = answer.map(|answer| self.accept(answer)).transpose()?.flatten() {
                return Ok(end);
            }
            if self.is_case
                && let Some(end) = self.follow_case()
            {
                return Ok(end);
            }
        }
    }

    /// Notes when a case has ended, and ends one that has passed its output limit.
    fn follow_case(&mut self) -> Option<End> {
        let full = self.inbox.outputs.iter().find(|output| output.truncated);
        let reason = full.map(|output| StopReason::Output(output.length));
        self.stop_reason = reason.or(self.stop_reason);
        if self.case_end.is_none() && (self.exit.is_some() || self.stop_reason.is_some()) {
            self.case_end = Some((Instant::now(), self.stream.session.peer.cpu_time()));
        }
        reason.map(End::Stopped)
    }

    fn accept(&mut self, answer: Answer) -> Result<Option<End>, Error> {
        let Inbox { outputs, listener, displays, expected, result, error_report, display } =
            &mut *self.inbox;
        let append = |file: &mut Vec<u8>, bytes: Vec<u8>, limit: u64| {
            let fits = (file.len() + bytes.len()) as u64 <= limit;
            if fits {
                file.extend(bytes);
            }
            fits
        };
        match (answer, self.exit, *expected) {
            (Answer::Stopped(reason), ..) => self.stop_reason = Some(reason),
            (Answer::Data(Channel::Stdout, bytes), ..) => outputs[0].accept(&bytes, listener),
            (Answer::Data(Channel::Stderr, bytes), ..) => outputs[1].accept(&bytes, listener),
            (Answer::Data(Channel::Display, bytes), ..) if self.has_displays => {
                displays.is_truncated =
                    displays.is_truncated || !append(display, bytes, displays.room);
            }
            (Answer::EndOfDisplay, ..) if self.has_displays => {
                let file = std::mem::take(display);
                if !displays.is_truncated {
                    displays.accept(&file, outputs[0].length);
                }
            }
            (Answer::Exit(exit), None, _) => self.exit = Some(exit),
            (Answer::Data(Channel::Result, bytes), Some(_), Some((_, limit))) => {
                return Ok((!append(result, bytes, limit)).then_some(End::TooLarge));
            }
            (Answer::Data(Channel::Error, bytes), Some(_), _) => {
                return Ok((!append(error_report, bytes, MAX_ERROR_BYTES)).then_some(End::TooLarge));
            }
            (Answer::Done, Some(exit), _) => return Ok(Some(End::Exit(exit))),
            _ => return Err(self.stream.session.out_of_turn()),
        }
        Ok(None)
    }
}

/// A program's standard input, of which one chunk is under way at a time.
struct Input<'a> {
    given: &'a [u8],
    live: Option<BorrowedFd<'a>>,
    is_open: bool,
    pending_write: Option<Pending>,
}

impl Input<'_> {
    fn waits_for(&self) -> Option<BorrowedFd<'_>> {
        self.pending_write.as_ref().map(Pending::event).or(self.live)
    }

    /// Queues the next chunk of the job's own input, or its end.
    fn send_given(&mut self, session: &Arc<Session>, id: Tag) -> Result<(), Error> {
        let chunk = self.given.split_off(..self.given.len().min(MAX_CHUNK)).unwrap_or_default();
        if self.given.is_empty() && self.live.is_none() && std::mem::take(&mut self.is_open) {
            session.queue(Request::Input(id, chunk));
            session.queue(Request::EndInput(id));
        } else if !chunk.is_empty() {
            self.pending_write = Some(session.queue_request(Request::Input(id, chunk))?);
        }
        Ok(())
    }

    /// `is_ready` is about [`Self::waits_for`].
    fn advance(&mut self, session: &Arc<Session>, id: Tag, is_ready: bool) -> Result<(), Error> {
        match (&self.pending_write, self.live) {
            (Some(pending_write), _) if pending_write.is_ready() => self.pending_write = None,
            (None, Some(file)) if is_ready => {
                let mut chunk = vec![0; MAX_CHUNK];
                match rustix::io::read(file, &mut chunk[..]) {
                    Ok(count @ 1..) => {
                        self.pending_write =
                            Some(session.request(Request::Input(id, &chunk[..count]))?);
                        return Ok(());
                    }
                    Err(Errno::INTR | Errno::AGAIN) => return Ok(()),
                    _ => self.live = None,
                }
            }
            _ => return Ok(()),
        }
        self.send_given(session, id).map(|()| session.flush())
    }
}
