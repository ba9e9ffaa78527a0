//! Runs one command of an image's build in an overlay of its own, whose upper layer is the result.

mod export;
mod mounts;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::chroot;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{self, ExitStatus, Stdio};

use oncevm_protocol::build_step::{Command, EXPORT, PREPARE, RUN};
use oncevm_protocol::{Decoder, MAX_FRAME_TO_GUEST};
use rustix::fs::{Gid, Mode, Uid, fchmod};
use rustix::mount::{MountFlags, mount};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, fchdir, getpid, kill_process, kill_process_group, setrlimit,
};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use self::mounts::Mounts;
use crate::error::Context;

/// The scratch disk's mount point, and our working directory.
const WORK: &str = "/run/build";
const SCRATCH_DISK: &str = "/dev/vdd";
/// Each overlay's directory in [`WORK`], and the disk that is its lower layer.
const ROOT: (&str, &str) = ("root", "/dev/vdb");
const INPUTS: (&str, &str) = ("inputs", "/dev/vdc");
/// As in a container.
const OPEN_FILES: Rlimit = Rlimit { current: Some(1024), maximum: Some(1 << 19) };

/// Returns the exit code, or `None` if the arguments ask for none of this.
pub(crate) fn main() -> Option<i32> {
    let mut arguments = std::env::args().skip(1);
    let outcome = match arguments.next()?.as_str() {
        PREPARE => prepare().map(|()| 0),
        RUN => run(),
        EXPORT => {
            let inputs = Vec::from_iter(arguments);
            let (overlay, _) = if inputs.is_empty() { ROOT } else { INPUTS };
            export::layer(format!("{WORK}/{overlay}/upper").as_ref(), &inputs).map(|()| 0)
        }
        _ => return None,
    };
    Some(outcome.unwrap_or_else(|error| {
        eprintln!("oncevm: {error}");
        if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
    }))
}

fn prepare() -> io::Result<()> {
    fs::create_dir_all(WORK)?;
    mount(SCRATCH_DISK, WORK, "ext4", MountFlags::NOATIME, c"noinit_itable,nobarrier")
        .context("mount the scratch disk")?;
    for (overlay, _) in [ROOT, INPUTS] {
        for part in ["lower", "upper", "work", "merged"] {
            fs::create_dir_all(Path::new(WORK).join(overlay).join(part))?;
        }
    }
    Ok(())
}

fn run() -> io::Result<i32> {
    let mut decoder = Decoder::new(MAX_FRAME_TO_GUEST);
    while decoder.fill(io::stdin())? > 0 {}
    let command: Command =
        decoder.message().map_err(io::Error::other)?.ok_or(ErrorKind::UnexpectedEof)?;
    mount_overlay(ROOT)?;
    if !command.mounts.is_empty() {
        mount_overlay(INPUTS)?;
    }

    // From here on absolute paths are the image's, with its links, and relative ones are ours.
    let (outside, null) = (File::open("/")?, File::open("/dev/null")?);
    fchdir(&outside)?;
    chroot(format!("{WORK}/{}/merged", ROOT.0)).context("enter the root")?;
    let mut mounts = Mounts::default();
    mounts.add_system()?;
    let inputs = format!(".{WORK}/{}/merged", INPUTS.0);
    for (target, source) in &command.mounts {
        mounts
            .add(target.as_ref(), source, inputs.as_ref())
            .context(format_args!("mount {target}"))?;
    }
    let status = execute(&command, null)?;

    // Group 1 stands for every process but ours and the agent.
    let _ = kill_process_group(Pid::INIT, Signal::KILL);
    fchdir(&outside)?;
    mounts.remove();
    if status.signal() == Some(Signal::KILL.as_raw()) {
        // The agent can then tell whether that was for lack of memory.
        kill_process(getpid(), Signal::KILL)?;
    }
    Ok(status.code().or(status.signal().map(|number| 128 + number)).unwrap_or(1))
}

fn mount_overlay((name, disk): (&str, &str)) -> io::Result<()> {
    let dir = format!("{WORK}/{name}");
    mount(disk, format!("{dir}/lower"), "erofs", MountFlags::RDONLY, c"")
        .context(format_args!("mount {disk}"))?;
    // With redirects or metacopy, the upper layer alone would not hold the changes.
    let options = std::ffi::CString::new(format!(
        "lowerdir={dir}/lower,upperdir={dir}/upper,workdir={dir}/work,\
         redirect_dir=off,metacopy=off,xino=on,volatile"
    ))?;
    mount("overlay", format!("{dir}/merged"), "overlay", MountFlags::NOATIME, &*options)
        .context(format_args!("mount the overlay of the {name}"))
}

fn execute(command: &Command, stdin: File) -> io::Result<ExitStatus> {
    let Command { arguments, environment, working_dir, user: [user, group], groups, .. } = command;
    let (program, arguments) = arguments.split_first().ok_or(ErrorKind::InvalidInput)?;
    fs::create_dir_all(working_dir)
        .and_then(|()| std::env::set_current_dir(working_dir))
        .context(format_args!("enter {working_dir}"))?;
    setrlimit(Resource::Nofile, OPEN_FILES)?;
    // Any user may open /dev/stdout.
    fchmod(io::stderr(), Mode::from_raw_mode(0o666))?;
    let mut child = process::Command::new(program);
    child.args(arguments).env_clear().envs(environment.iter().cloned());
    child.stdin(stdin).stdout(Stdio::from(io::stderr()));

    // std cannot give a child supplementary groups, so it inherits all IDs. The saved ID, which lets
    // us be root again, does not survive its exec.
    let (user, group) = (Uid::from_raw(*user), Gid::from_raw(*group));
    set_thread_groups(&Vec::from_iter(groups.iter().map(|id| Gid::from_raw(*id))))?;
    set_thread_res_gid(group, group, group)?;
    set_thread_res_uid(user, user, Uid::ROOT)?;
    let spawned = child.spawn();
    set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
    spawned.context(format_args!("run {program}"))?.wait()
}
