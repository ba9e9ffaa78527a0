//! The stages of a run, measured on the VMM itself.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use oncevm_executor::Job;
use oncevm_executor::unstable::{Blueprint, opening_frames};
use oncevm_protocol::{Decoder, MAX_FRAME_TO_HOST, ToHost};

use crate::Outcome;
use crate::samples::{Samples, timed};

/// From an open snapshot until KVM's counters show that the vCPU has taken the guest up: it has run
/// an instruction, or waits in the guest's `hlt` for an interrupt.
pub(crate) fn restore(blueprint: &Blueprint, samples: &mut Samples) -> Outcome<()> {
    let (template, elapsed) = timed(|| blueprint.open());
    let template = template?;
    samples.add("open the snapshot, once for all its VMs", elapsed);
    let (kept, elapsed) = timed(|| -> Outcome<_> {
        let (channel, guests) = UnixStream::pair()?;
        let mut vm = template.restore(guests)?;
        let counters = vm.counters()?;
        vm.resume()?;
        let count = |name| counters.get(name).ok_or("this KVM lacks a counter");
        while count("blocking")? + count("exits")? + count("insn_emulation")? == 0 {
            std::thread::yield_now();
        }
        Ok((counters, vm, channel))
    });
    kept?;
    samples.add("restore", elapsed);
    Ok(())
}

pub(crate) fn run_and_tear_down(
    blueprint: &Blueprint,
    job: &Job,
    samples: &mut Samples,
) -> Outcome<()> {
    let (mut channel, guests) = UnixStream::pair()?;
    let mut vm = blueprint.open()?.restore(guests)?;
    let counters = vm.counters()?;
    vm.resume()?;
    channel.write_all(&opening_frames(job, blueprint.image.recipe())?)?;
    wait_for(&channel, |message| matches!(message, ToHost::Exit(_)))?;
    for (counter, name) in [
        ("insn_emulation", "count: instructions that KVM emulated in a run"),
        ("pf_taken", "count: page faults that KVM took in a run"),
    ] {
        samples.add(name, counters.get(counter).unwrap_or(0) as f64);
    }
    drop(counters);
    samples.add("teardown", timed(|| drop(vm)).1);
    Ok(())
}

pub(crate) fn wait_for(channel: &UnixStream, is_it: impl Fn(&ToHost) -> bool) -> Outcome<()> {
    channel.set_read_timeout(Some(Duration::from_secs(600)))?;
    let mut decoder = Decoder::new(MAX_FRAME_TO_HOST);
    while decoder.fill(channel)? > 0 {
        while let Some(message) = decoder.message()? {
            if is_it(&message) {
                return Ok(());
            }
        }
    }
    Err("the guest hung up".into())
}
