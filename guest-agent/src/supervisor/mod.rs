//! The process supervisor: it starts every program, follows its runner's notes, and reaps it.

mod background;
mod backlog;
mod batch;
mod fifos;
mod foreground;
mod interpreters;
mod memory;
mod open_files;
mod process;
mod ring;
mod task;
mod terminal;
mod users;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::mem;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use oncevm_protocol::{
    Channel, Ending, Exit, Program, Reply, ResultFile, Run, RunnerMode, Spawn, Tag, paths,
};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, kill_process, kill_process_group, setrlimit,
    waitpid,
};

use self::background::Background;
use self::backlog::Backlog;
use self::fifos::Note;
use self::foreground::Foreground;
use self::interpreters::Interpreters;
use self::process::{Process, Streams};
use self::task::{Output, Task};
pub(crate) use self::users::Users;
use crate::accounts::Account;
use crate::error::Context;
use crate::events::{self, EventSet, Watched};
use crate::files::access;
use crate::freezer::Members;
use crate::link::{Link, Stream};
use crate::{sys, warm_up};

/// The agent holds six descriptors for each process, and one for each connection.
const OPEN_FILES: u64 = 1 << 16;
/// Of all that ended processes wrote and the host has read, so much can be read again.
const MAX_REREADABLE: usize = 8 << 20;
/// Of each output of a runner that should have printed nothing.
const MAX_STRAY_OUTPUT: u64 = 8 << 10;
/// With less free memory than this, a diff needs what the dead runner had.
const MIN_FREE_BYTES: u64 = 16 << 20;

pub(crate) struct Supervisor {
    pub(crate) users: Users,
    tasks: BTreeMap<Tag, Task>,
    interpreters: Interpreters,
    /// Set if the VM is for a case of a batch.
    cases: Option<batch::Cases>,
    /// It has announced its exit, and may not be gone yet.
    exiting_runner: Option<Pid>,
    child_signals: Watched,
    kernel_log: Watched,
    members: Members,
    oom_kills: u64,
    /// Processes whose pipes are yet to be closed, and a child that is yet to be reaped. That is
    /// slow enough to come after the reply.
    ended: Vec<Process>,
    zombie: Option<Pid>,
    /// A job that owns the VM has just ended, so the VM will probably be destroyed as it is.
    defers_clean_up: bool,
    /// Outputs of processes that have ended. What they left running must not die of writing there.
    orphaned_outputs: Vec<Watched>,
}

impl Supervisor {
    pub(crate) fn new(users: Users) -> io::Result<Self> {
        setrlimit(
            Resource::Nofile,
            Rlimit { current: Some(OPEN_FILES), maximum: Some(OPEN_FILES) },
        )?;
        let child_signals = Watched::input(sys::child_signals()?)?;
        // The first signal that is ever queued makes the kernel set up memory for more.
        kill_process(Pid::INIT, Signal::CHILD)?;
        Ok(Self {
            users,
            tasks: BTreeMap::new(),
            interpreters: Interpreters::new()?,
            cases: None,
            exiting_runner: None,
            child_signals,
            kernel_log: Watched::input(File::open("/dev/kmsg").context("open the kernel's log")?)?,
            members: Members::open("procs")?,
            oom_kills: 0,
            ended: Vec::new(),
            zombie: None,
            defers_clean_up: false,
            orphaned_outputs: Vec::new(),
        })
    }

    pub(crate) fn run_to_end(&self, program: &Program) -> io::Result<()> {
        process::run_to_end(program, &self.users.of_image)
    }

    /// Returns when it is warm.
    pub(crate) fn start_runner(
        &mut self,
        program: &Program,
        tag: Tag,
        link: &mut Link,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        let mut runner = Process::start(program, true, Streams::Pipes, &self.users.of_image)
            .context(format_args!("start {:?}", program.arguments))?;
        access::as_root()?;
        let ready = runner.await_ready();
        // Output from before the job would show up in every run, so the host refuses it.
        let mut output = Backlog::default();
        runner.drain_outputs(false, buffer, |index, bytes| output.push(index, bytes));
        for bytes in output.into_outputs(4 * MAX_STRAY_OUTPUT).iter().filter(|it| !it.is_empty()) {
            link.reply(tag, Reply::Data(Channel::Stderr, bytes));
        }
        let mut ready = ready.ok_or_else(|| io::Error::other("it exited"))?;
        let has_imports = program.environment.iter().any(|(name, _)| name == "ONCEVM_IMPORT");
        warm_up::wait_until_asleep(runner.pid, Duration::from_millis(20))?;
        warm_up::prepare(runner.pid, has_imports)?;
        fcntl_setfl(&ready, OFlags::NONBLOCK | OFlags::NOATIME)?;
        if ready.read_to_end(&mut Vec::new()).is_err_and(|it| it.kind() == ErrorKind::WouldBlock) {
            runner.announcements = Some(Watched::input(ready)?);
        }
        self.interpreters.main.idle_runner = Some(runner);
        Ok(())
    }

    pub(crate) fn warm_up_runner(&mut self) {
        if let Some(runner) = &mut self.interpreters.main.idle_runner {
            runner.tell_runner("\n");
        }
    }

    pub(crate) fn kill_idle_runner(&mut self) {
        self.interpreters.main.kill_idle_runner();
    }

    /// `account` is that of the run's program, if it has one.
    pub(crate) fn run(
        &mut self,
        stream: Stream,
        run: &Run,
        account: Option<Rc<Account>>,
        link: &mut Link,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        if run.is_job && run.context == 0 {
            self.users.prepare_job(account.as_deref())?;
        }
        // A further context may be another user's.
        let as_owner = if run.context == 0 { access::as_user } else { access::as_root };
        let interpreter = self.interpreters.get_mut(run.context)?;
        if mem::replace(&mut interpreter.has_leftovers, true) && run.is_job {
            as_owner()?;
            for path in [paths::RESULT, paths::ERROR] {
                let _ = fs::remove_file(&*paths::in_context(run.context, path));
            }
            if run.runner_mode.is_some() {
                interpreter.fifos.clear(buffer);
            }
        }
        let (id, is_cell) = (stream.tag, run.runner_mode == Some(RunnerMode::Cell));
        let inline_cell = run.cell.filter(|_| self.takes_inline_cell(run));
        let mut task = Task::new(Output::Foreground(Foreground::new(stream, run)), self.oom_kills);
        task.ends_input = !run.has_stdin;
        // A compiler makes the program for that runner.
        let is_compiler = matches!(run.result, Some((ResultFile::Program, _)));
        if run.owns_vm && run.program.is_some() && !is_compiler {
            self.kill_idle_runner();
        }
        let interpreter = self.interpreters.get_mut(run.context)?;
        if is_cell || run.program.is_none() {
            let backlog = mem::take(&mut interpreter.backlog).into_outputs(run.output_bytes);
            for (index, bytes) in backlog.iter().enumerate() {
                task.output.push(index, bytes);
            }
            task.process = interpreter.idle_runner.take();
        }
        let preloaded = self.cases.as_mut().and_then(batch::Cases::take_preloaded);
        task.process = task.process.or(preloaded);
        if task.process.is_none() {
            let (program, account) = (run.program.as_ref().zip(account))
                .ok_or_else(|| io::Error::other("no runner is warm"))?;
            let streams = if self.cases.is_some() { Streams::Case } else { Streams::Pipes };
            task.start(program, run.description.is_some(), streams, &account, link);
        }
        if let Some(cases) = &self.cases {
            cases.begin(&mut task)?;
        }

        let is_later_cell = is_cell && task.process.as_ref().is_some_and(|it| it.job.is_none());
        if let Some(process) = task.process.as_mut().filter(|_| is_cell) {
            let had_input = mem::replace(&mut process.had_cell_input, run.has_stdin);
            if is_later_cell && (had_input || run.has_stdin) {
                // Without /proc the cell has no input, but its variables are still there.
                let _ = as_owner().and_then(|()| process.renew_input(buffer));
            }
        }
        task.write_input(link);
        match (&mut task.process, run.description) {
            _ if is_later_cell => interpreter.fifos.start_cell(inline_cell),
            (Some(process), Some(line)) => process.tell_runner(line),
            _ => {}
        }
        self.tasks.insert(id, task);
        Ok(())
    }

    /// Returns the process's ID, or zero if it could not be started.
    pub(crate) fn spawn(
        &mut self,
        id: Tag,
        program: &Program,
        Spawn { terminal, lacks_stdin, holds_output }: Spawn,
        link: &mut Link,
    ) -> io::Result<u32> {
        let account = self.users.of_program(program)?;
        let output =
            Background { is_terminal: terminal.is_some(), holds_output, ..Background::default() };
        let mut task = Task::new(Output::Background(output), self.oom_kills);
        let pipes = if lacks_stdin { Streams::NoInput } else { Streams::Pipes };
        task.start(program, false, terminal.map_or(pipes, Streams::Terminal), &account, link);
        let pid = task.process.as_ref().map_or(0, |it| it.pid.as_raw_pid().cast_unsigned());
        self.tasks.insert(id, task);
        self.interpreters.main.has_leftovers = true;

        let ended = self.tasks.values_mut().rev().filter_map(Task::background);
        let mut total = 0;
        for output in ended.filter(|it| it.exit.is_some()).flat_map(|it| &mut it.outputs) {
            total += output.acknowledged_len();
            if total > MAX_REREADABLE {
                output.free_acknowledged();
            }
        }
        Ok(pid)
    }

    pub(crate) fn running_task(&mut self, id: Tag) -> io::Result<&mut Task> {
        self.tasks.get_mut(&id).filter(|it| it.process.is_some()).ok_or_else(no_such_process)
    }

    pub(crate) fn task(&mut self, id: Tag) -> io::Result<&mut Task> {
        self.tasks.get_mut(&id).ok_or_else(no_such_process)
    }

    pub(crate) fn background(&mut self, id: Tag) -> io::Result<&mut Background> {
        self.task(id)?.background().ok_or_else(no_such_process)
    }

    pub(crate) fn stream(&mut self, id: Tag) -> Option<&mut Stream> {
        Some(&mut self.tasks.get_mut(&id)?.foreground()?.stream)
    }

    pub(crate) fn close(&mut self, id: Tag, link: &mut Link) {
        for output in self.tasks.values_mut().filter_map(Task::background) {
            output.stop_waiting(id, link);
        }
        let Some(Task { process, output, mut inputs, .. }) = self.tasks.remove(&id) else { return };
        self.ended.extend(process);
        match output {
            Output::Foreground(_) => inputs.push(id),
            Output::Background(output) => inputs.extend(output.reads.iter().map(|(tag, _)| tag)),
        }
        for tag in inputs {
            link.fail(tag, &no_such_process());
        }
    }

    /// In a copy, a command that the original's caller waits for goes on in the background.
    pub(crate) fn drop_requests(&mut self) {
        for task in self.tasks.values_mut() {
            task.inputs.clear();
            match task.background() {
                Some(output) => {
                    output.reads.clear();
                    // Its reader was the original's.
                    output.holds_output &= output.is_terminal;
                }
                None => task.output = Output::Background(Background::default()),
            }
        }
    }

    /// Returns when all are gone, with the paths that they were writing.
    pub(crate) fn kill_all(
        &mut self,
        link: &mut Link,
        buffer: &mut [u8],
    ) -> io::Result<Vec<PathBuf>> {
        let mut unfinished = Vec::new();
        if !self.members.list()?.is_empty() {
            access::as_root()?;
            // Group 1 stands for every process but ours.
            let _ = kill_process_group(Pid::INIT, Signal::STOP);
            // These have run their code to its end, and may only have left a file open.
            let idle = self.interpreters.iter_mut().map(|it| Some(it.idle_runner.as_ref()?.pid));
            let finished = Vec::from_iter(idle.chain([self.exiting_runner]));
            let all = self.members.list()?.into_iter();
            unfinished =
                open_files::being_written(all.filter(|pid| !finished.contains(&Some(*pid))));
            let _ = kill_process_group(Pid::INIT, Signal::KILL);
            while let Ok(Some((pid, exit))) = sys::ended_child(true) {
                self.handle_exit(pid, exit, link, buffer)?;
                let _ = waitpid(Some(pid), WaitOptions::empty());
            }
            self.zombie = None;
        }
        if rustix::system::sysinfo().freeram < MIN_FREE_BYTES {
            warm_up::release_address_space();
        }
        Ok(unfinished)
    }

    /// Acts on every event of the processes.
    pub(crate) fn advance(&mut self, link: &mut Link, buffer: &mut [u8]) -> io::Result<()> {
        // Any kill is logged, so the counters need reading only after the log has grown.
        if self.kernel_log.is_readable() {
            self.kernel_log.wait_for(EventSet::IN)?;
            self.count_oom_kills(link, buffer)?;
        }
        self.read_notes(link, buffer);
        self.reap(link, buffer)?;
        self.tasks.retain(|_, task| !task.advance(link, &self.interpreters, buffer));
        for interpreter in self.interpreters.iter_mut() {
            if let Some(runner) = &mut interpreter.idle_runner {
                runner.read_outputs(buffer, |index, bytes| interpreter.backlog.push(index, bytes));
            }
        }
        self.orphaned_outputs.retain_mut(|output| output.discard_input(buffer));
        Ok(())
    }

    /// Call it when the replies have been written.
    pub(crate) fn clean_up(&mut self) {
        if mem::take(&mut self.defers_clean_up) || self.zombie.is_none() && self.ended.is_empty() {
            return;
        }
        // A case's pipes may still hold output that is being sent.
        let outputs = self.ended.drain(..).flat_map(|process| process.outputs);
        self.orphaned_outputs.extend(outputs.filter(|_| self.cases.is_none()));
        if let Some(pid) = self.zombie.take() {
            let _ = waitpid(Some(pid), WaitOptions::empty());
        }
        events::run_again();
    }

    fn read_notes(&mut self, link: &mut Link, buffer: &mut [u8]) {
        for task in self.tasks.values_mut() {
            let (Some(process), Output::Foreground(output)) = (&mut task.process, &mut task.output)
            else {
                continue;
            };
            if output.may_announce
                && let Some(exit) = process.announced_exit()
            {
                (self.exiting_runner, self.defers_clean_up) = (Some(process.pid), true);
                self.ended.extend(task.finish(exit, true, link, buffer));
                continue;
            }
            let Some(mode) = output.runner_mode else { continue };
            let Ok(interpreter) = self.interpreters.get_mut(output.context) else { continue };
            let Some((note, is_only_note)) = interpreter.fifos.read_note(buffer) else { continue };
            process.drain_outputs(is_only_note, buffer, |index, bytes| output.push(index, bytes));
            match note {
                Note::Display => output.push_display(),
                Note::CellEnded { code, peak_kib, result } if mode == RunnerMode::Cell => {
                    interpreter.is_runner_inline = result.is_some();
                    interpreter.has_leftovers =
                        result.is_none() || output.has_displayed || !is_only_note;
                    let peak_memory_bytes =
                        peak_kib.unwrap_or_else(|| process.peak_kib()).saturating_mul(1024);
                    let exit = Exit {
                        ending: Ending::Code(code),
                        peak_memory_bytes,
                        base_memory_bytes: process.base_memory_bytes,
                    };
                    output.finish(exit, result, link);
                    // A runner that has run a cell takes no other kind of job.
                    (process.stdin, process.job) = (None, None);
                    interpreter.idle_runner = task.process.take();
                }
                Note::CellEnded { .. } => {}
            }
        }
    }

    /// Orphans are our children too, and count against the process limit until they are reaped.
    fn reap(&mut self, link: &mut Link, buffer: &mut [u8]) -> io::Result<()> {
        let mut is_signal_taken = false;
        while self.child_signals.is_readable() || is_signal_taken {
            match sys::ended_child(false).unwrap_or(None) {
                Some((pid, exit)) if self.handle_exit(pid, exit, link, buffer)? => {
                    self.zombie = Some(pid);
                    self.child_signals.assume_readable();
                    break;
                }
                Some((pid, _)) => _ = waitpid(Some(pid), WaitOptions::empty()),
                None if is_signal_taken => break,
                // Taken last, which spares the reply a call. It may stand for a child that has ended
                // since, so look once more.
                None => (_, is_signal_taken) = (self.child_signals.read(buffer), true),
            }
        }
        Ok(())
    }

    /// Returns whether it was a task's process.
    fn handle_exit(
        &mut self,
        pid: Pid,
        mut exit: Exit,
        link: &mut Link,
        buffer: &mut [u8],
    ) -> io::Result<bool> {
        for interpreter in self.interpreters.iter_mut() {
            if let Some(mut runner) = interpreter.idle_runner.take_if(|runner| runner.pid == pid) {
                runner.drain_outputs(false, buffer, |index, bytes| {
                    interpreter.backlog.push(index, bytes)
                });
                self.ended.push(runner);
            }
        }
        let is_killed = exit.ending == Ending::Signal(Signal::KILL.as_raw() as u8);
        let has_pid = |task: &Task| task.process.as_ref().is_some_and(|it| it.pid == pid);
        let Some((&id, _)) = self.tasks.iter().find(|(_, task)| has_pid(task)) else {
            return Ok(false);
        };
        if is_killed {
            self.oom_kills = memory::oom_kills()?;
            if self.tasks[&id].oom_kills < self.oom_kills {
                exit.ending = Ending::OutOfMemory;
            }
        }
        self.finish(id, exit, link, buffer);
        Ok(true)
    }

    fn finish(&mut self, id: Tag, exit: Exit, link: &mut Link, buffer: &mut [u8]) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        self.defers_clean_up = task.foreground().is_some_and(|it| it.may_announce);
        self.ended.extend(task.finish(exit, false, link, buffer));
    }
}

fn no_such_process() -> io::Error {
    io::Error::new(ErrorKind::NotFound, "there is no such process")
}
