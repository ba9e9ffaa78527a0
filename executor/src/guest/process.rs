//! Runs a job's programs in a session, where a limit ends the VM only if nothing more is wanted of it.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use oncevm_protocol::session::{Request, Source, Spawn};
use oncevm_protocol::{Ending, Exit, JobFile, MAX_ERROR_BYTES, paths};

use super::running::{Running, TOO_SLOW};
use super::{Deadline, GRACE, Reader, Scope, Session};
use crate::Error;
use crate::guest::conversation::{End, Inbox};
use crate::guest::venue::{Role, Step, Venue};
use crate::guest::watchdog::Watchdog;

pub(crate) struct SessionVenue<'a> {
    session: &'a Arc<Session>,
    scope: Scope,
    /// The first failure to store a file.
    failure: Option<Error>,
    /// It bounds the work that no program's limit covers.
    deadline: Option<Deadline>,
}

impl<'a> SessionVenue<'a> {
    pub(crate) fn new(session: &'a Arc<Session>, scope: Scope) -> Self {
        Self { session, scope, failure: None, deadline: None }
    }

    /// Does `work` unless something has failed. The next program's ending reports a failure.
    pub(crate) fn prepare(&mut self, work: impl FnOnce(&Arc<Session>) -> Result<(), Error>) {
        self.failure = self.failure.take().or_else(|| work(self.session).err());
    }

    /// The session ends after `time`, unless a program has started by then.
    pub(crate) fn allow(&mut self, time: Duration, reason: &'static str) {
        self.deadline = Some(self.session.deadline(time, reason));
    }

    fn execute(&mut self, mut step: Step, inbox: &mut Inbox) -> Result<End, Error> {
        if self.scope == (Scope::Job { wants_diff: true }) && step.role != Role::Compiler {
            self.prepare(|session| session.call(Request::Rebase).map(drop));
        }
        self.failure.take().map_or(Ok(()), Err)?;
        self.deadline = None;
        let number = self.session.number();
        let running = Running::new(self.session, number, self.scope, step.dialogue);
        let watchdog = Watchdog::start(&running, step.wall, step.cpu, step.cancel);
        let spawn = Spawn {
            program: step.program.take(),
            description: step.description,
            has_stdin: step.has_stdin(),
            terminal: None,
            output_bytes: Some(step.output_bytes),
            is_job: step.role != Role::Command,
            is_alone: self.scope != Scope::Sandbox,
            dialogue: step.dialogue,
        };
        let reports_errors = spawn.is_job;
        // Even sending may block, if the guest does not read.
        let exit = watchdog.guard(|| {
            // Both at once, so that the guest is woken only once.
            let spawned = self.session.ask(Request::Spawn(number, spawn))?;
            let poll = self.session.ask(Request::Poll(number))?;
            spawned.answer()?;
            // The kill may have overtaken the request, and found nothing. Interrupts repeat anyway.
            if watchdog.stop_reason().is_some() && !running.is_shared_cell() {
                self.session.tell(running.kill_request())?;
            }
            running.relay(poll, &step, &watchdog, inbox)
        })?;
        let stop_reason = watchdog.stop_reason();
        // A sandbox has its lifetime, and its other callers may hold this one up.
        if self.scope != Scope::Sandbox {
            self.allow(GRACE, TOO_SLOW);
        }
        let _ = self.session.tell(Request::Forget(number));
        let has_died = matches!(exit, Ok(Exit { ending: Ending::Signal(_), .. }));
        match stop_reason {
            Some(stop_reason) if has_died && running.is_shared_cell() => {
                Ok(End::InterpreterKilled(stop_reason))
            }
            Some(stop_reason) => Ok(End::Stopped(stop_reason)),
            None => self.collect(exit?, reports_errors, inbox),
        }
    }

    fn collect(&self, exit: Exit, reports_errors: bool, inbox: &mut Inbox) -> Result<End, Error> {
        let ((file, limit), into) = match (exit.ending, inbox.expected) {
            (Ending::Code(0), Some(expected)) => (expected, &mut inbox.collected),
            (Ending::Code(1..) | Ending::Signal(_), _) if reports_errors => {
                ((JobFile::Error, MAX_ERROR_BYTES), &mut inbox.error_report)
            }
            _ => return Ok(End::Exit(exit)),
        };
        let source = Source::File(path_of(file).as_bytes());
        // A file that is missing or unreadable counts as empty.
        if let Ok(reader) = Reader::open(self.session, source) {
            let room = limit.saturating_add((file != JobFile::Error).into());
            let _ = reader.take(room).read_to_end(into).inspect_err(|_| into.clear());
        }
        self.session.check()?;
        Ok(if into.len() as u64 > limit { End::TooLarge } else { End::Exit(exit) })
    }
}

fn path_of(file: JobFile) -> &'static str {
    match file {
        JobFile::Main => unreachable!("the source is saved before a session's first program"),
        JobFile::Inputs => paths::INPUTS,
        JobFile::Result => paths::RESULT,
        JobFile::Error => paths::ERROR,
        JobFile::Program => paths::PROGRAM,
    }
}

impl Venue for SessionVenue<'_> {
    fn store(&mut self, file: JobFile, bytes: &[u8]) {
        let mode = (file == JobFile::Program).then_some(0o755);
        self.prepare(|session| {
            let mut writer = session.writer();
            writer.file(path_of(file).as_ref(), mode, bytes).and_then(|()| writer.commit())
        });
    }

    fn run(&mut self, step: Step, inbox: &mut Inbox) -> Result<End, Error> {
        match self.execute(step, inbox) {
            Err(Error::SandboxEnded { reason }) => Ok(End::Broken(reason)),
            Err(Error::Guest { kind, problem }) => Ok(End::Unprepared(kind, problem)),
            outcome => outcome,
        }
    }
}
