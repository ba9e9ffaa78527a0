//! Boots an image, waits until its runner is warm and the guest is idle, and saves it.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use oncevm_protocol::{Decoder, MAX_FRAME_TO_HOST, Program, ToGuest, ToHost};
use oncevm_vmm::{Backend, Vm};

use super::Blueprint;
use crate::conversation::printable;
use crate::error::{Attempt, Error};
use crate::frames;
use crate::pool::Instance;
use crate::session::Peer;

const BOOT_LIMIT: Duration = Duration::from_secs(20 * 60);
/// There, `python-data` alone can take most of the usual limit.
const BOOT_LIMIT_ON_SOFTWARE_KVM: Duration = Duration::from_secs(60 * 60);
const IDLE_LIMIT: Duration = Duration::from_secs(60);
/// Long enough for the guest's kernel to finish the work that it deferred during boot.
const SETTLING: Duration = Duration::from_millis(250);
const MAX_OUTPUT: usize = 8 << 10;

pub(super) fn to_snapshot(blueprint: &Blueprint, folder: &Path) -> Result<(), Error> {
    let (channel, guests) = UnixStream::pair().to("make a socket pair")?;
    let mut vm = Vm::boot(&blueprint.host, &blueprint.boot_config()?, guests)?;
    vm.resume()?;

    let mut output = Vec::new();
    let cause_of_death = || {
        let reason = vm.wait(Duration::from_secs(10)).map(|reason| reason.to_string());
        format!("the guest stopped: {}", reason.unwrap_or("it hung up".into()))
    };
    let ready = wait_until_ready(&channel, boot_limit(blueprint), cause_of_death, &mut output);
    if let Err(problem) = ready.and_then(|()| wait_until_idle(&mut vm)) {
        return Err(failure(blueprint, problem, &output, &vm.console()));
    }
    Ok(vm.save(folder)?)
}

/// Starts the runner in a clone of a snapshot that has none, and saves that clone.
pub(super) fn warm_up(
    blueprint: &Blueprint,
    instance: &Instance,
    runner: Program,
    folder: &Path,
) -> Result<(), Error> {
    let (mut channel, mut frames, mut output) =
        (instance.channel(), instance.seed_frame()?, Vec::new());
    frames::push(&mut frames, &ToGuest::WarmUp(runner));
    let sent = channel.set_nonblocking(false).and_then(|()| channel.write_all(&frames));
    sent.to("start the runner")?;
    wait_until_ready(channel, boot_limit(blueprint), || instance.cause_of_death(), &mut output)
        .map_err(|problem| failure(blueprint, problem, &output, ""))?;
    std::thread::sleep(SETTLING);
    // A package may have left a thread that never rests.
    instance.pause_when_idle(IDLE_LIMIT / 4)?;
    instance.save(&blueprint.guest, folder)
}

fn boot_limit(blueprint: &Blueprint) -> Duration {
    match blueprint.host.backend() {
        Backend::Software => BOOT_LIMIT_ON_SOFTWARE_KVM,
        _ => BOOT_LIMIT,
    }
}

fn failure(blueprint: &Blueprint, mut problem: String, output: &[u8], console: &str) -> Error {
    for (source, text) in [("runner", &*String::from_utf8_lossy(output)), ("kernel", console)] {
        let lines: Vec<String> = text.lines().map(printable).collect();
        for line in &lines[lines.len().saturating_sub(30)..] {
            problem += &format!("\n  {source}: {line}");
        }
    }
    Error::Boot { image: blueprint.image.name().into(), problem }
}

fn wait_until_ready(
    channel: &UnixStream,
    limit: Duration,
    cause_of_death: impl FnOnce() -> String,
    output: &mut Vec<u8>,
) -> Result<(), String> {
    channel.set_read_timeout(Some(Duration::from_secs(1))).map_err(|error| error.to_string())?;
    let started = Instant::now();
    let mut decoder = Decoder::new(MAX_FRAME_TO_HOST);
    while started.elapsed() < limit {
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

/// Leaves the guest paused, with every vCPU halted.
fn wait_until_idle(vm: &mut Vm) -> Result<(), String> {
    vm.wait(SETTLING);
    match vm.pause_when_idle(IDLE_LIMIT).map_err(|error| error.to_string())? {
        true => Ok(()),
        false => Err("it said that it was ready, but never became idle".into()),
    }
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
            let problem = wait_until_ready(&ours, BOOT_LIMIT, || "it hung up".into(), &mut output)
                .unwrap_err();
            assert!(problem.contains(cause) && !problem.contains(char::is_control), "{problem}");
            assert_eq!(output.len(), MAX_OUTPUT);
        }
    }
}
