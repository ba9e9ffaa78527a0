//! One `RUN` in a VM of its own. The guest is not trusted, so its time and its layer are bounded.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use oncevm_image::{StepCommand, StepMount};
use oncevm_protocol::build_step::{Command, EXPORT, Mount, PROGRAM, RUN};
use oncevm_protocol::{Ending, Exit, MAX_FRAME_TO_GUEST, Request, Run};

use super::request::OutputListener;
use crate::guest::{End, Inbox, ProgramRunner, Scope, Session, Step, encode, set_time};
use crate::images::setup;
use crate::job::grants::{self, Access};
use crate::result::output::Capture;
use crate::text::printable;
use crate::vm::Instance;
use crate::{Cancel, Chunk, Error, Stream};

const OUTPUT_TAIL_BYTES: usize = 4 << 10;
const OUTPUT_TAIL_LINES: usize = 20;
const TOO_LARGE: &str = "its changes are larger than its disk";

pub(super) enum Failure {
    /// The command or its guest is at fault.
    Step(String),
    Host(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::SandboxEnded { reason } => Self::Step(reason),
            other => Self::Host(other),
        }
    }
}

pub(super) struct StepVm<'a> {
    pub(super) instance: Arc<Instance>,
    pub(super) access: Option<Access>,
    /// Those of its grants.
    pub(super) variables: BTreeMap<String, String>,
    /// For the command, and again for sending its changes.
    pub(super) time: Duration,
    pub(super) disk_bytes: u64,
    pub(super) cancel: Option<&'a Cancel>,
}

impl StepVm<'_> {
    /// `outputs` get the changes to the root and to the kept inputs.
    pub(super) fn run(
        mut self,
        command: &StepCommand,
        [root, inputs]: [&mut File; 2],
        mut listener: Option<&mut OutputListener>,
    ) -> Result<(), Failure> {
        let mut stdin = Vec::new();
        encode(&self.describe(command), &mut stdin);
        if stdin.len() > MAX_FRAME_TO_GUEST {
            return Err(Failure::Step("its secrets are larger than 16 MiB".into()));
        }
        let (gateway, is_offline) =
            (self.access.as_ref().map(Access::gateway), self.access.is_none());
        let session = Session::new(self.instance.clone(), 0).start_thread(self.access.take())?;
        if let Some(cancel) = self.cancel {
            session.kill_on(cancel);
        }
        self.instance.queue_seed(&session)?;
        session.queue(set_time());
        session.queue(Request::OpenSandbox { keeps_runner: false });
        if let Some(gateway) = gateway {
            grants::serve(&session, gateway)?;
        }

        let limit = session.deadline(self.time, "it reached the time limit of a step");
        let forward = |bytes: &[u8]| listener.iter_mut().for_each(|listener| listener(bytes));
        call(&session, &[RUN.into()], &stdin, forward, |_| {}).map_err(
            |failure| match failure {
                Failure::Step(problem) if is_offline && command.has_network => Failure::Step(
                    format!("{problem}\nThe build has no grant, so it had no network"),
                ),
                other => other,
            },
        )?;
        drop(limit);
        let _limit =
            session.deadline(self.time, "sending its changes reached the time limit of a step");
        // A file's header and padding may take more of a tar file than of the disk.
        let mut room = 2 * self.disk_bytes;
        export(&session, &[], root, &mut room)?;
        if !command.kept_inputs.is_empty() {
            export(&session, &command.kept_inputs, inputs, &mut room)?;
        }
        Ok(())
    }

    fn describe(&self, command: &StepCommand) -> Command {
        let mount = |mount: &StepMount| match *mount {
            StepMount::Input { ref name, is_writable } => {
                Mount::Input { name: name.clone(), is_writable }
            }
            StepMount::Tmpfs(bytes) => Mount::Tmpfs(bytes),
            StepMount::Secret { content, owner, mode } => {
                Mount::Secret { content: content.into(), owner, mode }
            }
        };
        let mut environment = self.variables.clone();
        environment.extend(command.env.clone());
        Command {
            arguments: command.arguments.into(),
            environment: environment.into_iter().collect(),
            working_dir: command.working_dir.into(),
            user: command.user,
            groups: command.groups.clone(),
            mounts: command.mounts.iter().map(|(path, it)| (path.clone(), mount(it))).collect(),
        }
    }
}

fn export(
    session: &Arc<Session>,
    names: &[String],
    file: &mut File,
    room: &mut u64,
) -> Result<(), Failure> {
    let (mut written, mut is_full): (io::Result<()>, _) = (Ok(()), false);
    let keep = |bytes: &[u8]| {
        match room.checked_sub(bytes.len() as u64) {
            Some(left) if written.is_ok() => (*room, written) = (left, file.write_all(bytes)),
            _ => is_full = true,
        }
        if is_full || written.is_err() {
            session.end(TOO_LARGE);
        }
    };
    let sent = call(session, &[&[EXPORT.into()], names].concat(), &[], |_| {}, keep);
    written.map_err(|cause| Error::host_file("write", "a step's layer".as_ref(), cause))?;
    // The guest may have sent its last bytes before the session ended.
    if is_full { Err(Failure::Step(TOO_LARGE.into())) } else { sent }
}

/// Runs the agent's program. A failure has the end of its standard error.
fn call(
    session: &Arc<Session>,
    arguments: &[String],
    stdin: &[u8],
    mut on_stderr: impl FnMut(&[u8]) + Send,
    mut on_stdout: impl FnMut(&[u8]) + Send,
) -> Result<(), Failure> {
    let program = Some(setup::program(&[PROGRAM.into()], arguments, BTreeMap::new()));
    let run = Run { program, output_bytes: u64::MAX, ..Run::default() };
    let mut tail = VecDeque::new();
    let mut inbox = Inbox::new(|stream| Capture::new(stream, u64::MAX, false), None);
    inbox.listener = Some(Box::new(|Chunk { stream, bytes, .. }| match stream {
        Stream::Stdout => on_stdout(bytes),
        _ => {
            on_stderr(bytes);
            tail.extend(bytes);
            tail.drain(..tail.len().saturating_sub(OUTPUT_TAIL_BYTES));
        }
    }));
    // The session's deadline ends the VM.
    let step = Step { run, stdin, wall: Duration::MAX, ..Step::default() };
    let end = ProgramRunner::new(session, Scope::Sandbox).run(step, &mut inbox)?;
    drop(inbox);
    let ending = match end {
        End::Exit(Exit { ending: Ending::Code(0), .. }) => return Ok(()),
        End::Exit(Exit { ending: Ending::Code(137), .. }) => {
            "it exited with code 137, as after a kill for lack of memory".into()
        }
        End::Exit(Exit { ending: Ending::Code(code), .. }) => format!("it exited with code {code}"),
        End::Exit(Exit { ending: Ending::Signal(number), .. }) => format!("it got signal {number}"),
        End::Exit(_) => "it ran out of memory".into(),
        End::Broken(problem) | End::Unprepared(_, problem) => problem,
        _ => "it was stopped".into(),
    };
    let tail = String::from_utf8_lossy(tail.make_contiguous());
    let lines = tail.lines().skip(tail.lines().count().saturating_sub(OUTPUT_TAIL_LINES));
    Err(Failure::Step(lines.fold(ending, |text, line| format!("{text}\n  {}", printable(line)))))
}
