//! Boots an image, waits until its runner is warm and the guest is idle, and saves it.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use oncevm_protocol::{Decoder, MAX_FRAME_TO_HOST, Program, ToGuest, ToHost};
use oncevm_vmm::{Backend, Vm};
use oncevm_worker::{Boot, BootFiles};

use super::SnapshotSpec;
use crate::error::{Context, Error};
use crate::guest::{Peer, frames};
use crate::text::printable;
use crate::vm::confinement::Isolation;
use crate::vm::{Instance, Machine};

const BOOT_LIMIT: Duration = Duration::from_secs(20 * 60);
/// There, `python-data` alone can take most of the usual limit.
const BOOT_LIMIT_ON_SOFTWARE_KVM: Duration = Duration::from_secs(60 * 60);
const IDLE_LIMIT: Duration = Duration::from_secs(60);
/// Well within the time that a worker has to answer.
const IDLE_STEP: Duration = Duration::from_secs(15);
/// For a guest that has hung up to finish its last words on the console.
const STOP_LIMIT: Duration = Duration::from_secs(10);
/// Long enough for the guest's kernel to finish the work that it deferred during boot.
const SETTLING: Duration = Duration::from_millis(250);
const MAX_OUTPUT: usize = 8 << 10;

/// `late_runner` is for a guest whose settings start none. It is started once the guest is ready.
pub(super) fn to_snapshot(
    spec: &SnapshotSpec,
    isolation: &Isolation,
    late_runner: Option<Program>,
    folder: &Path,
) -> Result<(), Error> {
    let instance = Instance::new(spec.guest.vcpus, &[], |channel| boot(spec, isolation, channel))?;
    let mut channel = instance.channel();
    channel.set_nonblocking(false).context("make the channel blocking")?;
    let get_ready = |may_stay_busy| {
        let mut output = Vec::new();
        let cause_of_death = || {
            instance.wait_for_stop(STOP_LIMIT);
            instance.cause_of_death()
        };
        let (limit, is_cancelled) = (boot_limit(spec), &spec.is_cancelled);
        wait_until_ready(instance.channel(), limit, is_cancelled, cause_of_death, &mut output)
            .and_then(|()| pause(&instance, may_stay_busy))
            .map_err(|problem| failure(spec, problem, &output, &instance.console()))
    };
    get_ready(false)?;
    if let Some(runner) = late_runner {
        let mut frames = instance.seed_frame()?;
        frames::push(&mut frames, &ToGuest::WarmUp(runner));
        instance.resume()?;
        channel.set_write_timeout(Some(IDLE_LIMIT)).context("set a socket's timeout")?;
        channel.write_all(&frames).context("start the runner")?;
        // A package may have left a thread that never rests.
        get_ready(true)?;
    }
    instance.save(&spec.guest, folder)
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
    let launcher = workers.launch(Some(&spec.guest), Some((boot, files)), false)?;
    Ok(Machine::Worker(launcher.fork(channel, top)?))
}

fn boot_limit(spec: &SnapshotSpec) -> Duration {
    match spec.host.backend() {
        Backend::Software => BOOT_LIMIT_ON_SOFTWARE_KVM,
        _ => BOOT_LIMIT,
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
    channel: &UnixStream,
    limit: Duration,
    is_cancelled: &AtomicBool,
    cause_of_death: impl FnOnce() -> String,
    output: &mut Vec<u8>,
) -> Result<(), String> {
    channel.set_read_timeout(Some(Duration::from_secs(1))).map_err(|error| error.to_string())?;
    let started = Instant::now();
    let mut decoder = Decoder::new(MAX_FRAME_TO_HOST);
    while started.elapsed() < limit {
        if is_cancelled.load(Ordering::SeqCst) {
            return Err("it was cancelled".into());
        }
        if !frames::is_open(decoder.fill(channel)) {
            return Err(cause_of_death());
        }
        while let Some(message) = decoder.message().map_err(|error| error.to_string())? {
            match message {
                ToHost::Booted => {}
                ToHost::Ready if output.is_empty() => return Ok(()),
                ToHost::Ready => return Err("its runner wrote output before it had a job".into()),
                ToHost::Output(_, bytes) => {
                    output.extend(bytes.iter().take(MAX_OUTPUT - output.len()))
                }
                ToHost::Failure(text) => return Err(printable(text)),
                _ => return Err("the guest sent a message out of turn".into()),
            }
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
    use oncevm_protocol::Stream;

    use super::*;

    #[test]
    fn a_guest_that_is_being_made_ready_is_not_believed() {
        let flood = ToHost::Output(Stream::Stdout, &[b'x'; MAX_OUTPUT - 1]);
        let reply = ToHost::Reply(0, oncevm_protocol::session::Reply::Done);
        for (last, cause) in [
            (ToHost::Ready, "wrote output"),
            (ToHost::Failure("\x1b[2J"), "[2J"),
            (reply, "out of turn"),
            (ToHost::Booted, "it hung up"),
        ] {
            let (ours, mut guest) = UnixStream::pair().unwrap();
            let (mut frames, mut output) = (Vec::new(), Vec::new());
            for message in [&flood, &flood, &flood, &last] {
                oncevm_protocol::encode(message, &mut frames).unwrap();
            }
            guest.write_all(&frames).unwrap();
            drop(guest);
            let problem = wait_until_ready(
                &ours,
                BOOT_LIMIT,
                &false.into(),
                || "it hung up".into(),
                &mut output,
            )
            .unwrap_err();
            assert!(problem.contains(cause) && !problem.contains(char::is_control), "{problem}");
            assert_eq!(output.len(), MAX_OUTPUT);
        }
    }
}
