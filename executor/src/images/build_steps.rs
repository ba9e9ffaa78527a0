//! Runs the image crate's build steps in VMs, since they must not run on the host.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use oncevm_image::{Changed, Guests, Task};
use oncevm_protocol::{Change, Ending, Exit, Kind, Request, Run, Source};

use crate::Error;
use crate::admission::Admission;
use crate::admission::queue::Allowance;
use crate::guest::{
    End, Entries, Inbox, ProgramRunner, Scope, Session, Step, Upload, Writer, set_time,
};
use crate::images::golden::BuildContext;
use crate::images::setup;
use crate::result::output::Capture;
use crate::scheduler::{Scheduler, block_on};
use crate::text::printable;
use crate::vm::VmFactory;

/// The time limit for a whole task.
const TIME_LIMIT: Duration = Duration::from_secs(3600);
const MAX_CHANGES: usize = 2_000_000;
const SCRATCH_MIB: u32 = 8192;
const OUTPUT_TAIL_BYTES: usize = 4 << 10;

type Apply<'a> = &'a mut dyn FnMut(&Path, Changed<'_>) -> io::Result<()>;
type Failure = Box<dyn std::error::Error>;

/// Runs each build task in a new VM.
pub(crate) struct BuildVms<'a> {
    pub(crate) context: &'a BuildContext,
    pub(crate) admission: &'a Admission,
}

impl Guests for BuildVms<'_> {
    fn run(&self, task: &Task<'_>, apply: Apply<'_>) -> Result<(), oncevm_image::Error> {
        self.execute(task, apply).map_err(|failure| {
            let detail = failure.to_string();
            match failure.downcast::<Error>().map(|it| *it) {
                Ok(Error::Image(error)) => error,
                _ => oncevm_image::Error::Build { action: "run a step in a VM".into(), detail },
            }
        })
    }

    fn working_space_mib(&self) -> u64 {
        self.admission.disk_shares.installation_mib()
    }
}

impl BuildVms<'_> {
    fn execute(&self, task: &Task, apply: Apply) -> Result<(), Failure> {
        let BuildContext { host, store, isolation, .. } = self.context;
        let work_dir = store.temp_dir().map_err(Error::Image)?;
        let spec = self.context.snapshot_spec(task.image.clone())?;
        let scratch_mib = self.working_space_mib().min(SCRATCH_MIB.into()) as u32;
        let guest = spec.boot_for_building(isolation, task.tools, scratch_mib, work_dir.path())?;
        let room = u64::from(guest.scratch_mib.unwrap_or_default()) << 20;
        let (queue, anyone) = (&self.admission.queue, ("", Allowance::UNLIMITED));
        let _permit =
            block_on(queue.enter(&Scheduler::Thread, anyone, guest.memory_mib.into(), None))?;
        let instance = Arc::new(VmFactory::open(guest, host, store, isolation)?.restore()?);
        let session = Session::new(instance.clone(), 0).start_thread(())?;
        let _limit = session.deadline(TIME_LIMIT, "the steps took more than an hour");
        instance.queue_seed(&session)?;
        session.queue(set_time());
        session.queue(Request::OpenSandbox { keeps_runner: false });

        if let Some((directory, path)) = task.input {
            let mut writer = session.writer();
            copy_in(&mut writer, directory, path.as_ref()).and_then(|()| writer.commit())?;
        }
        session.call(Request::Rebase)?;
        task.commands.iter().try_for_each(|command| run_command(&session, task, command))?;
        copy_out(&session, room, task.makes_layer, apply)
    }
}

fn copy_in(writer: &mut Writer, source: &Path, path: &Path) -> Result<(), Error> {
    writer.upload(path, &Upload::Host(source.into()))?;
    if source.is_dir() && !source.is_symlink() {
        let unreadable = |cause| Error::host_file("list", source, cause);
        for entry in source.read_dir().map_err(unreadable)? {
            let name = entry.map_err(unreadable)?.file_name();
            copy_in(writer, &source.join(&name), &path.join(name))?;
        }
    }
    Ok(())
}

fn run_command(session: &Arc<Session>, task: &Task, command: &[String]) -> Result<(), Failure> {
    let recipe = task.image.recipe();
    let mut env = setup::environment(recipe, None);
    let path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    let root_env = [("HOME", "/root"), ("USER", "root"), ("LOGNAME", "root"), ("PATH", path)];
    let root_env = root_env
        .into_iter()
        .filter(|(name, _)| *name != "PATH" || !recipe.env.contains_key("PATH"));
    env.extend(root_env.map(|(name, value)| (name.into(), value.into())));
    let program = Some(setup::program(&[], command, env));
    let run = Run { program, output_bytes: u64::MAX, ..Run::default() };
    let step = Step { run, wall: TIME_LIMIT, ..Step::default() };

    let mut tail = VecDeque::new();
    let mut inbox = Inbox::new(|stream| Capture::new(stream, u64::MAX, false), None);
    inbox.listener = Some(Box::new(|chunk| {
        tail.extend(chunk.bytes);
        tail.drain(..tail.len().saturating_sub(OUTPUT_TAIL_BYTES));
    }));
    let end = ProgramRunner::new(session, Scope::Sandbox).run(step, &mut inbox)?;
    drop(inbox);
    let ending = match end {
        End::Exit(Exit { ending: Ending::Code(0), .. }) => return Ok(()),
        End::Exit(Exit { ending: Ending::Code(code), .. }) => format!("exited with code {code}"),
        End::Exit(Exit { ending: Ending::Signal(number), .. }) => format!("got signal {number}"),
        End::Exit(_) => "ran out of memory".into(),
        End::Broken(problem) | End::Unprepared(_, problem) => format!("was stopped: {problem}"),
        _ => "was stopped".into(),
    };
    let tail = String::from_utf8_lossy(tail.make_contiguous());
    let lines: String = tail.lines().map(|line| format!("\n  {}", printable(line))).collect();
    Err(format!("{:.200} {ending}{lines}", format!("{command:?}")).into())
}

/// Copies out at most `room` bytes, which is the size of the guest's disk. Only a layer has owners
/// and hard links.
fn copy_out(
    session: &Arc<Session>,
    mut room: u64,
    is_layer: bool,
    apply: Apply,
) -> Result<(), Failure> {
    let source = if is_layer { Source::Layer(room) } else { Source::FinalDiff(room, None) };
    let mut entries = Entries::open(session, source)?;
    for _ in 0..MAX_CHANGES {
        let Some(listed) = entries.next()? else { break };
        let same_as = listed.same_as.as_ref().filter(|_| is_layer);
        let change = match (listed.change, listed.kind, listed.target.as_ref().or(same_as)) {
            (Some(Change::Deleted), ..) => Changed::Deleted,
            (_, Kind::Directory, _) => Changed::Directory(listed.mode),
            (_, Kind::File, Some(first)) => Changed::HardLink(first),
            (_, _, Some(target)) => Changed::Symlink(target),
            _ if listed.has_content && listed.size <= room => {
                room -= listed.size;
                Changed::File(listed.mode, &mut entries)
            }
            _ => break,
        };
        let has_owner =
            is_layer && listed.change != Some(Change::Deleted) && listed.owner != [0, 0];
        for change in [change].into_iter().chain(has_owner.then_some(Changed::Owner(listed.owner)))
        {
            apply(&listed.path, change)
                .map_err(|cause| Error::host_file("keep", &listed.path, cause))?;
        }
    }
    match entries.is_whole() {
        true => Ok(()),
        false => Err("its changes are too large, or include a file that cannot be read".into()),
    }
}
