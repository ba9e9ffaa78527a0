//! Boots an image, waits until its runner is warm and the guest is idle, and saves it.

use std::fs::File;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oncevm_protocol::{BOOTED, MAX_CHUNK, Program, READY, Request};
use oncevm_vmm::{Backend, Vm};
use oncevm_worker::{Boot, BootFiles, Setup};

use super::SnapshotSpec;
use crate::error::Context;
use crate::guest::{Answer, HUNG_UP, Peer, Pending, Session};
use crate::text::printable;
use crate::vm::confinement::Isolation;
use crate::vm::{Instance, Machine, borrow_channel};
use crate::{Error, random};

const BOOT_LIMIT: Duration = Duration::from_secs(20 * 60);
/// There, `python-data` alone can take most of the default limit.
const BOOT_LIMIT_ON_SOFTWARE_KVM: Duration = Duration::from_secs(60 * 60);
/// The guest's kernel sets up a structure for each page as it boots.
const BOOT_LIMIT_PER_GIB: Duration = Duration::from_secs(5);
const BOOT_LIMIT_PER_GIB_ON_SOFTWARE_KVM: Duration = Duration::from_secs(60);
const IDLE_LIMIT: Duration = Duration::from_secs(60);
/// Well within the time that a worker has to answer.
const IDLE_STEP: Duration = Duration::from_secs(15);
/// For a guest that has hung up to finish writing to the console.
const STOP_LIMIT: Duration = Duration::from_secs(10);
/// Long enough for the guest's kernel to finish the work that it deferred during boot.
const SETTLING: Duration = Duration::from_millis(250);
const MAX_OUTPUT: usize = 8 << 10;

/// `late_runner` is for a guest whose settings start none. It is started once the guest is ready.
pub(super) fn to_snapshot(
    spec: &SnapshotSpec,
    isolation: &Isolation,
    late_runner: Option<Program>,
    directory: &Path,
) -> Result<(), Error> {
    let instance = Instance::new(spec.guest.vcpus, &[], |channel| {
        Ok((boot(spec, isolation, channel)?, None))
    })?;
    let session = borrow_channel(instance.channel())?;
    let get_ready = |request: Pending, may_stay_busy| {
        let mut output = Vec::new();
        let ready = wait_until_ready(&request, boot_limit(spec), &spec.is_cancelled, &mut output);
        if session.ending() == Some(HUNG_UP) {
            instance.wait_for_stop(STOP_LIMIT);
        }
        ready
            .map_err(|problem| instance.explain(problem))
            .and_then(|()| pause(&instance, may_stay_busy))
            .map_err(|problem| failure(spec, problem, &output, &instance.console()))
    };
    let (_booted, ready) = (session.expect(BOOTED)?, session.expect(READY)?);
    if let Some(saved) = &spec.saved {
        let _limit = session.deadline(boot_limit(spec), "it did not take its files in time");
        match send_files(&session, &saved.files) {
            // The wait says why.
            Ok(()) | Err(Error::SandboxEnded { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    // What its own files have the image's start command do may never sleep.
    get_ready(ready, spec.saved.is_some())?;
    if let Some(runner) = late_runner {
        instance.resume()?;
        session.queue(random::seed()?);
        // A package may have left a thread that never sleeps.
        get_ready(session.request(Request::StartRunner(runner))?, true)?;
    }
    instance.save(&spec.guest, directory)
}

fn boot(spec: &SnapshotSpec, isolation: &Isolation, channel: UnixStream) -> Result<Machine, Error> {
    let Isolation::Workers(workers) = isolation else {
        let mut vm = Vm::boot(&spec.host, &spec.boot_config()?, channel)?;
        vm.resume()?;
        return Ok(Machine::InProcess(Mutex::new(vm)));
    };
    let boot = Boot {
        kernel: spec.kernel.clone(),
        arguments: spec.kernel_arguments(),
        scratch_mib_per_second: spec.scratch_rate(),
    };
    let (scratch_base, top) = spec.scratch_files()?.unzip();
    let files = BootFiles { initramfs: spec.initramfs(), scratch_base };
    let setup = Setup { guest: Some(spec.guest.clone()), boot: Some(boot), ..Setup::default() };
    let launcher = workers.launch(setup, Some(files))?;
    Ok(Machine::Worker(launcher.fork(channel, top)?))
}

fn send_files(session: &Arc<Session>, path: &Path) -> Result<(), Error> {
    const READ: &str = "read a saved sandbox's files";
    let (mut file, mut bytes) = (File::open(path).context(READ)?, Vec::new());
    // The reply to each part bounds what is queued.
    while file.by_ref().take(4 * MAX_CHUNK as u64).read_to_end(&mut bytes).context(READ)? > 0 {
        for chunk in bytes.chunks(MAX_CHUNK) {
            session.queue(Request::PutData(chunk));
        }
        session.call(Request::Sync)?;
        bytes.clear();
    }
    session.call(Request::Commit).map(drop)
}

fn boot_limit(spec: &SnapshotSpec) -> Duration {
    let gib = spec.guest.memory_mib >> 10;
    match spec.host.backend() {
        Backend::Software => BOOT_LIMIT_ON_SOFTWARE_KVM + BOOT_LIMIT_PER_GIB_ON_SOFTWARE_KVM * gib,
        _ => BOOT_LIMIT + BOOT_LIMIT_PER_GIB * gib,
    }
}

fn failure(spec: &SnapshotSpec, mut problem: String, output: &[u8], console: &str) -> Error {
    for (source, text) in [("runner", &*String::from_utf8_lossy(output)), ("kernel", console)] {
        let lines: Vec<String> = text.lines().map(printable).collect();
        for line in &lines[lines.len().saturating_sub(30)..] {
            problem += &format!("\n  {source}: {line}");
        }
    }
    Error::Boot { image: spec.image.name().into(), problem }
}

fn wait_until_ready(
    request: &Pending,
    limit: Duration,
    is_cancelled: &AtomicBool,
    output: &mut Vec<u8>,
) -> Result<(), String> {
    let started = Instant::now();
    while started.elapsed() < limit {
        if is_cancelled.load(Ordering::SeqCst) {
            return Err("it was cancelled".into());
        } else if !request.wait(Duration::from_secs(1)) {
            continue;
        }
        match request.next() {
            Ok(Answer::Done) if output.is_empty() => return Ok(()),
            Ok(Answer::Done) => return Err("its runner wrote output before it had a job".into()),
            Ok(Answer::Data(_, bytes)) => {
                output.extend(bytes.iter().take(MAX_OUTPUT - output.len()))
            }
            Ok(_) => return Err("the guest sent a reply out of turn".into()),
            Err(Error::SandboxEnded { reason }) => return Err(reason),
            Err(error) => return Err(error.to_string()),
        }
    }
    Err(format!("it was not ready after {} minutes", limit.as_secs() / 60))
}

/// Leaves the guest paused, and unless it may stay busy, with every vCPU halted.
fn pause(instance: &Instance, may_stay_busy: bool) -> Result<(), String> {
    instance.wait_for_stop(SETTLING);
    let started = Instant::now();
    while !instance.pause_when_idle(IDLE_STEP).map_err(|error| error.to_string())? && !may_stay_busy
    {
        if started.elapsed() >= IDLE_LIMIT {
            return Err("it said that it was ready, but never became idle".into());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use oncevm_protocol::{Channel, NO_REPLY, Reply};

    use super::*;

    #[test]
    fn a_booting_guest_is_not_trusted() {
        let flood = (READY, Reply::Data(Channel::Stderr, &[b'x'; MAX_OUTPUT - 1]));
        for (last, cause) in [
            ((READY, Reply::Done), "wrote output"),
            ((NO_REPLY, Reply::Failed(0, "\x1b[2J")), "[2J"),
            ((READY + 1, Reply::Done), "out of turn"),
            ((READY, Reply::Data(Channel::Stderr, b"")), HUNG_UP),
        ] {
            let (ours, mut guest) = UnixStream::pair().unwrap();
            let (mut frames, mut output) = (Vec::new(), Vec::new());
            for message in [&flood, &flood, &flood, &last] {
                oncevm_protocol::encode(message, &mut frames).unwrap();
            }
            guest.write_all(&frames).unwrap();
            drop(guest);
            let ready = borrow_channel(&ours).unwrap().expect(READY).unwrap();
            let problem =
                wait_until_ready(&ready, BOOT_LIMIT, &false.into(), &mut output).unwrap_err();
            assert!(problem.contains(cause) && !problem.contains(char::is_control), "{problem}");
            assert_eq!(output.len(), MAX_OUTPUT);
        }
    }
}
