//! Making a VM and tearing it down, apart from any job.

use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::Duration;

use oncevm_executor::unstable::SnapshotSpec;
use oncevm_executor::{Executor, Job, Progress};
use oncevm_image::Recipe;
use oncevm_test_support::samples::{Samples, timed};

use crate::firecracker::Firecracker;
use crate::requests::{self, ONE_PLUS_ONE};
use crate::{Bench, Outcome, python_recipe, repeat};

/// Before every sample of every contender, for the host's kernel to free the last VM.
const REST: Duration = Duration::from_millis(20);

pub(crate) fn measure(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    // By way of JSON, so that the store does not take it for a built-in one.
    let mut large: Recipe = serde_json::from_value(serde_json::to_value(python_recipe())?)?;
    (large.name, large.machine.memory_mib) = ("bench-2gib".into(), 2048);
    large.language.iter_mut().for_each(|language| language.aliases.clear());

    for (size, recipe) in [("256 MiB", python_recipe()), ("2 GiB", large)] {
        let snapshot = bench.snapshot_spec(&recipe)?;
        let peer = bench.firecracker.as_ref().map(|binary| {
            bench.bars.step(&format!("Booting the guest of {size} in Firecracker"), None);
            Firecracker::new(binary, &bench.host, &snapshot)?.snapshot()
        });
        let peer = peer.transpose()?;
        let (unpooled, pooled) = (Executor::builder().start()?, Executor::builder().start()?);
        let job = Job::new(&recipe.name, ONE_PLUS_ONE);
        let rested = |turn, sample: &mut dyn FnMut() -> Outcome<()>| {
            repeat(turn, || {
                sleep(REST);
                sample()
            })
        };
        bench.in_turns(&format!("Restoring {size}"), bench.samples, |turn| {
            rested(turn, &mut || in_process(&snapshot, size, samples))?;
            if let Some(peer) = &peer {
                rested(turn, &mut || peer.restore(size, samples))?;
            }
            rested(turn, &mut || {
                let ms = unpooled.run(job.clone())?.usage.restore_ms;
                samples.add(&format!("start a confined worker and restore, {size}"), ms);
                Ok(())
            })?;
            rested(turn, &mut || {
                requests::fill_pool(&pooled, &recipe.name)?;
                let ms = pooled.run(job.clone())?.usage.restore_ms;
                samples.add(&format!("take a VM from the pool, {size}"), ms);
                requests::fill_pool(&pooled, &recipe.name)
            })
        })?;
    }
    Ok(())
}

/// From an open snapshot until KVM's counters show that the vCPU has taken the guest up: it has run
/// an instruction, or waits in the guest's `hlt` for an interrupt.
fn in_process(snapshot: &SnapshotSpec, size: &str, samples: &mut Samples) -> Outcome<()> {
    let (template, elapsed) = timed(|| snapshot.open());
    let template = template?;
    samples.add(&format!("open the snapshot, once for all its VMs, {size}"), elapsed);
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
    samples.add(&format!("restore in process, {size}"), elapsed);
    Ok(())
}
