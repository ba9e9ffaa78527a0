//! Processes that run in a sandbox's background, or on a terminal.

use std::fmt;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use oncevm_protocol::session::{MAX_PROGRESS, Request, Spawn};
use oncevm_protocol::{Ending, Exit, MAX_CHUNK};
use rustix::process::Signal;

use super::Sandbox;
use super::activity::Activity;
use crate::lock;
use crate::output::whole_characters;
use crate::session::{Answer, Pending, refused};
use crate::{Attach, Error, Job, Mode, Run, random};

const MAX_PROCESSES: usize = 256;
/// A read ends when it has this much of an output.
const MAX_READ: usize = 1 << 20;
const INPUT_PATIENCE: Duration = Duration::from_secs(30);

/// A process in a [`Sandbox`]. Clones are the same process, which dropping them does not end.
#[derive(Clone)]
pub struct Process(Arc<Tracked>);

struct Tracked {
    id: u32,
    args: Vec<String>,
    activity: Arc<Activity>,
    reading: Mutex<Reading>,
    exit: OnceLock<Exit>,
}

/// What the host knows of a process, for a copy of its sandbox.
#[derive(Clone)]
pub(super) struct Legacy {
    id: u32,
    args: Vec<String>,
    unread: [Vec<u8>; 2],
}

#[derive(Default)]
struct Reading {
    /// It outlasts a read that found nothing, since its reply takes the output from the guest.
    poll: Option<Pending>,
    /// The start of a character whose end has not arrived, or what a copy has inherited.
    unfinished: [Vec<u8>; 2],
}

/// What a [`Process`] has done since the last read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessOutput {
    /// More of its standard output, or of its terminal's. No character is split.
    pub stdout: Vec<u8>,
    /// More of its standard error.
    pub stderr: Vec<u8>,
    /// Whether output before this was dropped. The last 1 MiB of each that is unread is kept.
    pub has_gap: bool,
    /// Its exit code, once it has exited and all its output has been read.
    pub exit_code: Option<i32>,
    /// The signal that killed it, likewise.
    pub signal: Option<i32>,
}

impl ProcessOutput {
    /// Whether this is the last.
    pub fn has_ended(&self) -> bool {
        self.exit_code.is_some() || self.signal.is_some()
    }
}

impl Sandbox {
    /// Starts a command and does not wait for it. Only the sandbox's lifetime limits it.
    pub fn spawn(&self, job: Job) -> Result<Process, Error> {
        self.spawn_attached(job, None, Attach::new())
    }

    /// The same on a terminal of so many columns and rows. It waits for its output to be read.
    pub fn spawn_on_terminal(&self, job: Job, size: [u16; 2]) -> Result<Process, Error> {
        self.spawn_attached(job, Some(size), Attach::new())
    }

    /// For the project's own service. Of `attach`, only the hook counts.
    #[doc(hidden)]
    pub fn spawn_attached(
        &self,
        job: Job,
        terminal: Option<[u16; 2]>,
        mut attach: Attach<'_>,
    ) -> Result<Process, Error> {
        let _active = self.activity.begin()?;
        let unsuited = [
            ("code", job.code.is_some() || job.mode.is_some_and(|mode| mode != Mode::Command)),
            ("stdin", job.stdin.is_some()),
            ("limits", job.limits != Default::default()),
            ("diff", job.diff),
        ];
        if let Some((field, _)) = unsuited.into_iter().find(|(_, is_given)| *is_given) {
            return Err(Error::invalid(
                field,
                "a background process takes only args, env, files and labels",
            ));
        }
        let (job, limits, mut plan) = self.admit(job.mode(Mode::Command), &attach)?;
        let program = plan.step(&limits).program;
        self.execution(&job, limits)
            .announce(&mut attach, &Run::new(random::new_id()?, self.image()))?;
        job.send_files(&self.session)?;

        let mut processes = lock(&self.processes);
        if processes.len() >= MAX_PROCESSES {
            let ended = processes.values().find(|process| process.0.exit.get().is_some());
            let full = || refused(ErrorKind::QuotaExceeded, "there are 256 processes; remove some");
            let id = ended.ok_or_else(full)?.id();
            processes.remove(&id);
        }
        let spawn = Spawn {
            program,
            description: None,
            has_stdin: true,
            terminal,
            output_bytes: terminal.map(|_| u64::MAX),
            is_job: false,
            is_alone: false,
            dialogue: None,
        };
        let process = Process::new(
            Legacy { id: self.session.number(), args: job.args, unread: Default::default() },
            &self.activity,
        );
        self.session.call(Request::Spawn(process.id(), spawn))?;
        processes.insert(process.id(), process.clone());
        Ok(process)
    }

    /// Those that were spawned and not removed, oldest first. A copy has the original's.
    pub fn processes(&self) -> Vec<Process> {
        lock(&self.processes).values().cloned().collect()
    }

    /// The one with this id.
    pub fn process(&self, id: u32) -> Result<Process, Error> {
        let missing = || refused(ErrorKind::NotFound, "there is no such process");
        self.session.check()?;
        lock(&self.processes).get(&id).cloned().ok_or_else(missing)
    }

    /// Kills a process's group, and drops its unread output.
    pub fn remove_process(&self, id: u32) -> Result<(), Error> {
        self.process(id)?.signal(Signal::KILL.as_raw())?;
        lock(&self.processes).remove(&id);
        self.session.tell(Request::Forget(id))
    }
}

impl Process {
    pub(super) fn new(Legacy { id, args, unread }: Legacy, activity: &Arc<Activity>) -> Self {
        let reading = Mutex::new(Reading { poll: None, unfinished: unread });
        Self(Arc::new(Tracked {
            id,
            args,
            activity: activity.clone(),
            reading,
            exit: OnceLock::new(),
        }))
    }

    /// Call it while the session is frozen. What a read that is under way takes is the original's.
    pub(super) fn legacy(&self) -> Legacy {
        let unread = self.0.reading.try_lock().map(|reading| {
            let polled = reading.poll.as_ref().map(Pending::peek_at_output).unwrap_or_default();
            [0, 1].map(|index| [&*reading.unfinished[index], &polled[index]].concat())
        });
        Legacy { id: self.0.id, args: self.0.args.clone(), unread: unread.unwrap_or_default() }
    }

    /// Its number in the sandbox, which is not the guest's process ID.
    pub fn id(&self) -> u32 {
        self.0.id
    }

    /// The program and its arguments.
    pub fn args(&self) -> &[String] {
        &self.0.args
    }

    /// Whether a read has seen its end.
    pub fn has_ended(&self) -> bool {
        self.0.exit.get().is_some()
    }

    /// Takes its new output. If there is none, it waits for some, for its end, or for `patience`.
    pub fn read(&self, patience: Duration) -> Result<ProcessOutput, Error> {
        let Tracked { id, activity, reading, exit, .. } = &*self.0;
        let (_active, session, started) = (activity.begin()?, &activity.session, Instant::now());
        let (mut reading, mut output) = (lock(reading), ProcessOutput::default());
        let mut bytes = std::mem::take(&mut reading.unfinished);
        let has_some = bytes.iter().any(|it| whole_characters(it) > 0);
        let mut patience = if has_some { Duration::ZERO } else { patience };
        for _ in 0..MAX_READ / MAX_PROGRESS {
            if exit.get().is_some() {
                break;
            }
            let poll = reading.poll.take().map_or_else(|| session.ask(Request::Poll(*id)), Ok)?;
            // What the guest has already may only not have arrived yet.
            let left = std::mem::take(&mut patience).saturating_sub(started.elapsed());
            if !poll.wait(left) && !session.call(Request::Sync).map(|_| poll.is_ready())? {
                reading.poll = Some(poll);
                break;
            }
            let Answer::Progress { outputs, has_gap, exit: ending } = poll.answer()? else {
                return Err(session.broken("a reply out of turn"));
            };
            output.has_gap |= has_gap;
            bytes.iter_mut().zip(&outputs).for_each(|(all, more)| all.extend(more));
            if let Some(ending) = ending {
                exit.get_or_init(|| ending);
                session.tell(Request::Forget(*id))?;
            } else if outputs.iter().all(|more| more.len() < MAX_PROGRESS) {
                break;
            }
        }
        match exit.get().map(|exit| exit.ending) {
            Some(Ending::Code(code)) => output.exit_code = Some(code.into()),
            Some(Ending::Signal(signal)) => output.signal = Some(signal.into()),
            Some(Ending::OutOfMemory) => output.signal = Some(Signal::KILL.as_raw()),
            None => {
                reading.unfinished = bytes.each_mut().map(|it| it.split_off(whole_characters(it)))
            }
        }
        [output.stdout, output.stderr] = bytes;
        Ok(output)
    }

    /// Writes to its standard input. It fails if the process takes none for 30 seconds.
    pub fn write(&self, bytes: &[u8]) -> Result<(), Error> {
        bytes.chunks(MAX_CHUNK).try_for_each(|chunk| self.request(Request::Input(self.0.id, chunk)))
    }

    /// Ends its standard input. On a terminal, this is Ctrl-D.
    pub fn close_stdin(&self) -> Result<(), Error> {
        self.request(Request::EndInput(self.0.id))
    }

    /// Sends a signal to its process group.
    pub fn signal(&self, signal: i32) -> Result<(), Error> {
        let number = u8::try_from(signal).ok().filter(|number| (1..=64).contains(number));
        let number = number.ok_or_else(|| Error::invalid("signal", "it must be from 1 to 64"))?;
        self.request(Request::Signal(self.0.id, number))
    }

    /// Gives its terminal so many columns and rows.
    pub fn resize(&self, size: [u16; 2]) -> Result<(), Error> {
        self.request(Request::Resize(self.0.id, size))
    }

    /// For a process that has ended, nothing is left to do.
    fn request(&self, request: Request) -> Result<(), Error> {
        let _active = self.0.activity.begin()?;
        let is_input = matches!(request, Request::Input(..));
        let pending = self.0.activity.session.ask(request)?;
        if is_input && !pending.wait(INPUT_PATIENCE) {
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
        formatter.debug_struct("Process").field("id", &self.0.id).finish_non_exhaustive()
    }
}
