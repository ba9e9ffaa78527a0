//! Runs a job's programs in a session, where a limit ends the VM only if nothing more is wanted of it.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use oncevm_protocol::session::{Request, Source, Spawn};
use oncevm_protocol::{Ending, Exit, JobFile, MAX_CHUNK, MAX_ERROR_BYTES, paths};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::Signal;

use super::{Answer, Deadline, Pending, Reader, Session};
use crate::Error;
use crate::conversation::{End, Inbox};
use crate::venue::{Role, Step, Venue};
use crate::watch::{Guest, Watch};

/// What a guest has for stopping a program, and for handing over what it left.
pub(crate) const GRACE: Duration = Duration::from_secs(60);
const TOO_SLOW: &str = "the guest did not finish within a minute of its program";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// The VM is this job's alone.
    Job {
        wants_diff: bool,
    },
    Sandbox,
}

pub(crate) struct SessionVenue<'a> {
    session: &'a Arc<Session>,
    scope: Scope,
    main_file: PathBuf,
    /// The first failure to store a file.
    failure: Option<Error>,
    /// It bounds the work that no program's limit covers.
    deadline: Option<Deadline>,
}

impl<'a> SessionVenue<'a> {
    pub(crate) fn new(session: &'a Arc<Session>, scope: Scope, main_file: PathBuf) -> Self {
        Self { session, scope, main_file, failure: None, deadline: None }
    }

    /// Does `work` unless something has failed. The next program's ending reports a failure.
    pub(crate) fn prepare(&mut self, work: impl FnOnce(&Arc<Session>) -> Result<(), Error>) {
        self.failure = self.failure.take().or_else(|| work(self.session).err());
    }

    /// The session ends after `time`, unless a program has started by then.
    pub(crate) fn allow(&mut self, time: Duration, reason: &'static str) {
        self.deadline = Some(self.session.deadline(time, reason));
    }

    fn path(&self, file: JobFile) -> &Path {
        match file {
            JobFile::Main => &self.main_file,
            JobFile::Inputs => paths::INPUTS.as_ref(),
            JobFile::Result => paths::RESULT.as_ref(),
            JobFile::Error => paths::ERROR.as_ref(),
            JobFile::Program => paths::PROGRAM.as_ref(),
        }
    }

    fn carry_out(&mut self, mut step: Step, inbox: &mut Inbox) -> Result<End, Error> {
        if self.scope == (Scope::Job { wants_diff: true }) && step.role != Role::Compiler {
            self.prepare(|session| session.call(Request::Rebase).map(drop));
        }
        self.failure.take().map_or(Ok(()), Err)?;
        self.deadline = None;
        let number = self.session.number();
        let running =
            Running { session: self.session, number, scope: self.scope, stopping: Once::new() };
        let watch = Watch::start(&running, step.wall, step.cpu, step.cancel);
        let spawn = Spawn {
            program: step.program.take(),
            description: step.description,
            has_stdin: step.has_stdin(),
            terminal: None,
            output_bytes: Some(step.output_bytes),
            is_job: step.role != Role::Command,
            is_alone: self.scope != Scope::Sandbox,
        };
        let reports_errors = spawn.is_job;
        // Even sending may block, if the guest does not read.
        let exit = watch.guard(|| {
            self.session.call(Request::Spawn(number, spawn))?;
            running.relay(&step, &watch, inbox)
        })?;
        let verdict = watch.verdict();
        // A sandbox has its lifetime, and its other callers may hold this one up.
        if self.scope != Scope::Sandbox {
            self.allow(GRACE, TOO_SLOW);
        }
        let _ = self.session.tell(Request::Forget(number));
        match verdict {
            Some(verdict) => Ok(End::Stopped(verdict)),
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
        let source = Source::File(self.path(file).as_os_str().as_bytes());
        // A file that is missing or unreadable counts as empty.
        if let Ok(reader) = Reader::open(self.session, source) {
            let room = limit.saturating_add((file != JobFile::Error).into());
            let _ = reader.take(room).read_to_end(into).inspect_err(|_| into.clear());
        }
        self.session.check()?;
        Ok(if into.len() as u64 > limit { End::TooLarge } else { End::Exit(exit) })
    }
}

impl Venue for SessionVenue<'_> {
    fn store(&mut self, file: JobFile, bytes: &[u8]) {
        let (path, mode) =
            (self.path(file).to_owned(), (file == JobFile::Program).then_some(0o755));
        self.prepare(|session| {
            let mut writer = session.writer();
            writer.file(&path, mode, bytes).and_then(|()| writer.commit())
        });
    }

    fn run(&mut self, step: Step, inbox: &mut Inbox) -> Result<End, Error> {
        match self.carry_out(step, inbox) {
            Err(Error::SandboxEnded { reason }) => Ok(End::Broken(reason)),
            Err(Error::Guest { kind, problem }) => Ok(End::Unprepared(kind, problem)),
            outcome => outcome,
        }
    }
}

struct Running<'a> {
    session: &'a Arc<Session>,
    number: u32,
    scope: Scope,
    stopping: Once,
}

impl Running<'_> {
    fn relay(&self, step: &Step, watch: &Watch, inbox: &mut Inbox) -> Result<Exit, Error> {
        let Self { session, number, .. } = *self;
        let (mut given, mut live, mut is_open) =
            (step.stdin.chunks(MAX_CHUNK), step.live_stdin, step.has_stdin());
        let (mut poll, mut input) = (session.ask(Request::Poll(number))?, None::<Pending>);
        let mut grace = GRACE;
        loop {
            if is_open && input.as_ref().is_none_or(Pending::is_ready) {
                let request = given.next().map(|chunk| Request::Input(number, chunk));
                input = request.map(|request| session.ask(request)).transpose()?;
                if input.is_none() && live.is_none() {
                    is_open = false;
                    session.tell(Request::EndInput(number))?;
                }
            }
            let source = input.as_ref().map(Pending::event).or(live);
            let interests = [poll.event()].into_iter().chain(source).map(|fd| (fd, PollFlags::IN));
            let ready = watch.wait(&interests.collect::<Vec<_>>());
            if let (Some(ready), None, Some(file)) = (&ready, &input, live)
                && !ready[1].is_empty()
            {
                let mut chunk = vec![0; MAX_CHUNK];
                match rustix::io::read(file, &mut chunk[..]) {
                    Ok(count @ 1..) => {
                        input = Some(session.ask(Request::Input(number, &chunk[..count]))?);
                    }
                    Err(Errno::INTR | Errno::AGAIN) => {}
                    _ => live = None,
                }
            }
            // Past a limit, only what the program had written is left to wait for.
            if ready.is_none() || poll.is_ready() {
                // Only the guest's time counts, and not the listener's.
                let (limit, asked) =
                    (ready.is_none().then(|| session.deadline(grace, TOO_SLOW)), Instant::now());
                let Answer::Progress { outputs, exit, .. } = poll.answer()? else {
                    return Err(session.broken("a reply out of turn"));
                };
                grace = limit.map_or(grace, |_| grace.saturating_sub(asked.elapsed()));
                for (capture, bytes) in inbox.outputs.iter_mut().zip(outputs) {
                    capture.accept(&bytes, &mut inbox.listener);
                }
                if let Some(exit) = exit {
                    return Ok(exit);
                }
                poll = session.ask(Request::Poll(number))?;
            }
        }
    }
}

impl Guest for Running<'_> {
    fn vcpus(&self) -> u8 {
        self.session.peer.vcpus()
    }

    fn cpu_time(&self) -> Duration {
        self.session.peer.cpu_time()
    }

    fn kill(&self) {
        let signal = Request::Signal(self.number, Signal::KILL.as_raw() as u8);
        self.stopping.call_once(|| match self.scope {
            Scope::Job { wants_diff: false } => self.session.end("it passed a limit"),
            Scope::Job { wants_diff: true } => {
                let _limit = self.session.deadline(GRACE, TOO_SLOW);
                let _ = self.session.call(signal);
            }
            Scope::Sandbox => _ = self.session.tell(signal),
        });
    }
}
