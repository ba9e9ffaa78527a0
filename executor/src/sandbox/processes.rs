//! Processes that run in a sandbox's background, or on a terminal.

use std::collections::BTreeMap;
use std::fmt;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oncevm_protocol::{Ending, MAX_CHUNK, Request, Spawn};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::Sandbox;
use super::activity::Activity;
use super::process_output::{OutputOffset, ProcessOutput, ReadState, fetch};
use crate::guest::{Answer, refused};
use crate::job::user::blame_request;
use crate::scheduler::{Scheduler, block_on};
use crate::{Attach, Error, Job, Mode, Run, lock, random};

const MAX_PROCESSES: usize = 256;
const INPUT_TIMEOUT: Duration = Duration::from_secs(30);

/// A handle to a process in a [`Sandbox`]. Dropping it does not end the process.
#[derive(Clone)]
pub struct Process(pub(crate) Arc<ProcessState>);

pub(crate) struct ProcessState {
    launch: Launch,
    pub(super) activity: Arc<Activity>,
    pub(super) reading: Mutex<ReadState>,
    pub(super) holding: Mutex<Holding>,
    #[cfg(feature = "tokio")]
    pub(crate) task_context: Option<crate::scheduler::on_tokio::ContextHook>,
}

/// The host's state of a process, which a copy of the sandbox inherits.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct InheritedProcess {
    launch: Launch,
    reading: ReadState,
    is_attached: bool,
}

/// How a process was started.
#[derive(Clone, Serialize, Deserialize)]
struct Launch {
    id: u32,
    pid: u32,
    args: Vec<String>,
    /// These three are the job's own, without the sandbox's.
    env: BTreeMap<String, String>,
    cwd: Option<String>,
    labels: BTreeMap<String, String>,
    has_terminal: bool,
}

#[derive(Default)]
pub(super) struct Holding {
    /// Whether the guest is known to hold the output for a reader.
    pub(super) is_held: bool,
    pub(super) attachments: usize,
}

impl Sandbox {
    /// Starts a command and does not wait for it. Only the sandbox's lifetime limits it.
    pub fn spawn(&self, job: Job) -> Result<Process, Error> {
        self.spawn_attached(job, Spawn::default(), Attach::new())
    }

    /// Like [`Self::spawn`], on a terminal whose size is given as columns and rows. No output is
    /// dropped: the process blocks until it is read.
    pub fn spawn_on_terminal(&self, job: Job, size: [u16; 2]) -> Result<Process, Error> {
        let options = Spawn { terminal: Some(size), holds_output: true, lacks_stdin: false };
        self.spawn_attached(job, options, Attach::new())
    }

    /// Spawns with an `on_start` hook, for the service. The rest of `attach` is ignored.
    #[doc(hidden)]
    pub fn spawn_attached(
        &self,
        job: Job,
        options: Spawn,
        mut attach: Attach<'_>,
    ) -> Result<Process, Error> {
        let _active = self.activity.begin()?;
        let unsupported = [
            ("code", job.code.is_some() || job.mode.is_some_and(|mode| mode != Mode::Command)),
            ("stdin", job.stdin.is_some()),
            ("limits", job.limits != Default::default()),
            ("diff", job.diff),
        ];
        if let Some((field, _)) = unsupported.into_iter().find(|(_, is_given)| *is_given) {
            return Err(Error::invalid(
                field,
                "a background process takes only args, env, user, cwd, files and labels",
            ));
        }
        let (env, cwd, labels) = (job.env.clone(), job.cwd.clone(), job.labels.clone());
        let (job, limits, mut plan) = self.admit(job.mode(Mode::Command), true)?;
        let program = plan.step(&limits).run.program.expect("a command has a program");
        self.execution(&job, limits).announce(
            &mut attach,
            &Run::new(random::new_id()?, self.image()),
            &[],
        )?;
        if !job.files.is_empty() {
            let mut writer = self.session.staged_writer();
            job.put_files(&mut writer).and_then(|()| writer.commit())?;
        }

        let _spawning = lock(&self.spawning);
        self.make_room_for_process()?;
        let spawned = self.session.request(Request::Spawn(program, options))?;
        let (id, has_terminal) = (spawned.tag(), options.terminal.is_some());
        let Answer::Spawned(pid) = spawned.answer().map_err(blame_request)? else {
            return Err(self.session.out_of_turn());
        };
        let launch = Launch { id, pid, args: job.args, env, cwd, labels, has_terminal };
        let process = Process::new(
            InheritedProcess { launch, reading: ReadState::default(), is_attached: false },
            self,
        );
        lock(&process.0.holding).is_held = options.holds_output;
        lock(&self.processes).insert(id, process.clone());
        Ok(process)
    }

    /// Forgets one that has ended: if possible, one whose output has been read.
    fn make_room_for_process(&self) -> Result<(), Error> {
        let all = self.processes();
        if all.len() < MAX_PROCESSES {
            return Ok(());
        }
        let unread =
            || all.iter().find(|it| !it.is_attached() && it.is_running().is_ok_and(|it| !it));
        let full = || refused(ErrorKind::QuotaExceeded, "there are 256 processes; remove some");
        let id = all.iter().find(|it| it.has_ended()).or_else(unread).ok_or_else(full)?.id();
        lock(&self.processes).remove(&id);
        self.session.send(Request::Close(id))
    }

    /// Lists the processes that were spawned and not removed, oldest first. A copy inherits the
    /// original's.
    pub fn processes(&self) -> Vec<Process> {
        lock(&self.processes).values().cloned().collect()
    }

    /// Looks up a process by its id.
    pub fn process(&self, id: u32) -> Result<Process, Error> {
        let missing = || refused(ErrorKind::NotFound, "there is no such process");
        self.session.check()?;
        lock(&self.processes).get(&id).cloned().ok_or_else(missing)
    }

    /// Kills a process's group, and drops its output.
    pub fn remove_process(&self, id: u32) -> Result<(), Error> {
        let process = self.process(id)?;
        if !process.has_ended() {
            process.signal(Signal::KILL.as_raw())?;
        }
        lock(&self.processes).remove(&id);
        self.session.send(Request::Close(id))
    }
}

impl Process {
    pub(super) fn new(
        InheritedProcess { launch, reading, is_attached }: InheritedProcess,
        sandbox: &Sandbox,
    ) -> Self {
        if is_attached {
            // The attachment stays with the original.
            sandbox.session.queue(Request::HoldOutput(launch.id, false));
        }
        Self(Arc::new(ProcessState {
            launch,
            holding: Mutex::default(),
            activity: sandbox.activity.clone(),
            reading: reading.into(),
            #[cfg(feature = "tokio")]
            task_context: sandbox.shared().task_context.clone(),
        }))
    }

    /// Call it while the session is frozen, so that the offset matches the saved guest.
    pub(super) fn inherited(&self) -> InheritedProcess {
        let (launch, reading) = (self.0.launch.clone(), *lock(&self.0.reading));
        InheritedProcess { launch, reading, is_attached: self.is_attached() }
    }

    /// Its number in the sandbox, which is not the guest's process ID.
    pub fn id(&self) -> u32 {
        self.0.launch.id
    }

    /// Its process ID in the guest, or zero if the program could not be started.
    pub fn pid(&self) -> u32 {
        self.0.launch.pid
    }

    /// The variables that its job set.
    pub fn env(&self) -> &BTreeMap<String, String> {
        &self.0.launch.env
    }

    /// The directory that its job named.
    pub fn cwd(&self) -> Option<&str> {
        self.0.launch.cwd.as_deref()
    }

    /// The labels that its job had.
    pub fn labels(&self) -> &BTreeMap<String, String> {
        &self.0.launch.labels
    }

    /// Whether it is on a terminal.
    pub fn has_terminal(&self) -> bool {
        self.0.launch.has_terminal
    }

    /// Asks the guest whether it is still running.
    pub fn is_running(&self) -> Result<bool, Error> {
        let _active = self.0.activity.begin()?;
        match self.0.activity.session.call(Request::Signal(self.id(), 0)) {
            Err(Error::Guest { kind: ErrorKind::NotFound, .. }) => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// The program and its arguments.
    pub fn args(&self) -> &[String] {
        &self.0.launch.args
    }

    /// Whether a read has seen the process end.
    pub fn has_ended(&self) -> bool {
        lock(&self.0.reading).end.is_some()
    }

    /// Returns the output that no earlier `read` has returned. If there is none, it waits until
    /// there is some, the process ends, or `timeout` passes.
    pub fn read(&self, timeout: Duration) -> Result<ProcessOutput, Error> {
        block_on(self.read_on(&Scheduler::Thread, None, timeout))
    }

    /// Like [`Self::read`], but from `offset`, even if that output was read before. It does not
    /// affect where [`Self::read`] starts.
    pub fn read_at(&self, offset: OutputOffset, timeout: Duration) -> Result<ProcessOutput, Error> {
        block_on(self.read_on(&Scheduler::Thread, Some(offset), timeout))
    }

    /// Where the next [`Self::read`] starts.
    pub fn offset(&self) -> OutputOffset {
        lock(&self.0.reading).offset
    }

    /// The shared offset moves only as this returns, so a dropped future loses no output.
    pub(crate) async fn read_on(
        &self,
        scheduler: &Scheduler,
        offset: Option<OutputOffset>,
        timeout: Duration,
    ) -> Result<ProcessOutput, Error> {
        let (_active, started) = (self.0.activity.begin()?, Instant::now());
        let session = &self.0.activity.session;
        loop {
            let ReadState { offset: shared, end } = *lock(&self.0.reading);
            let from = offset.unwrap_or(shared);
            let left = timeout.saturating_sub(started.elapsed());
            let (mut output, exit) = match end {
                Some((exit, next_offset)) if next_offset == from => {
                    (ProcessOutput { next_offset, ..ProcessOutput::default() }, Some(exit))
                }
                _ => fetch(scheduler, session, self.id(), from, left).await?,
            };
            let mut state = lock(&self.0.reading);
            if offset.is_none() {
                if state.offset != from {
                    // Another read has returned this output meanwhile.
                    continue;
                }
                state.offset = output.next_offset;
            }
            state.end = state.end.or(exit.map(|exit| (exit, output.next_offset)));
            match exit.map(|exit| exit.ending) {
                Some(Ending::Code(code)) => output.exit_code = Some(code.into()),
                Some(Ending::Signal(signal)) => output.signal = Some(signal.into()),
                Some(Ending::OutOfMemory) => output.signal = Some(Signal::KILL.as_raw()),
                None => {}
            }
            return Ok(output);
        }
    }

    /// Writes to its standard input. It fails if the process reads nothing for 30 seconds.
    pub fn write(&self, bytes: &[u8]) -> Result<(), Error> {
        block_on(self.write_on(&Scheduler::Thread, bytes))
    }

    /// Closes its standard input. On a terminal, this is Ctrl-D.
    pub fn close_stdin(&self) -> Result<(), Error> {
        block_on(self.control(&Scheduler::Thread, Request::EndInput(self.id())))
    }

    /// Sends a signal to its process group.
    pub fn signal(&self, signal: i32) -> Result<(), Error> {
        block_on(self.control(&Scheduler::Thread, self.signal_request(signal)?))
    }

    /// Sets its terminal's size, as columns and rows.
    pub fn resize(&self, size: [u16; 2]) -> Result<(), Error> {
        block_on(self.control(&Scheduler::Thread, Request::Resize(self.id(), size)))
    }

    pub(crate) fn signal_request(&self, signal: i32) -> Result<Request<'static>, Error> {
        let number = u8::try_from(signal).ok().filter(|number| (1..=64).contains(number));
        let number = number.ok_or_else(|| Error::invalid("signal", "it must be from 1 to 64"))?;
        Ok(Request::Signal(self.id(), number))
    }

    pub(crate) async fn write_on(&self, scheduler: &Scheduler, bytes: &[u8]) -> Result<(), Error> {
        for chunk in bytes.chunks(MAX_CHUNK) {
            self.control(scheduler, Request::Input(self.id(), chunk)).await?;
        }
        Ok(())
    }

    /// It succeeds, with no effect, if the process has ended.
    pub(crate) async fn control(
        &self,
        scheduler: &Scheduler,
        request: Request<'_>,
    ) -> Result<(), Error> {
        let _active = self.0.activity.begin()?;
        let timeout = if let Request::Input(..) = request { INPUT_TIMEOUT } else { Duration::MAX };
        let pending = self.0.activity.session.request(request)?;
        if !scheduler.wait_for(&pending, timeout).await? {
            return Err(refused(ErrorKind::WouldBlock, "the process does not read its input"));
        }
        match pending.answer() {
            Err(Error::Guest { kind: ErrorKind::NotFound, .. }) => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}

impl fmt::Debug for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Process").field("id", &self.id()).finish_non_exhaustive()
    }
}
