//! Making a VM and tearing it down, apart from any job.

use std::os::unix::net::UnixStream;

use oncevm_executor::unstable::SnapshotSpec;
use oncevm_executor::{Executor, Job};
use oncevm_image::Recipe;
use oncevm_test_support::samples::{Samples, timed};

use crate::firecracker::Firecracker;
use crate::requests::{self, ONE_PLUS_ONE};
use crate::targets::HostKind;
use crate::{Bench, Outcome, python_recipe, repeat, rest};

pub(crate) fn measure(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    // By way of JSON, so that the store does not take it for a built-in one.
    let mut large: Recipe = serde_json::from_value(serde_json::to_value(python_recipe())?)?;
    (large.name, large.machine.memory_mib) = ("bench-2gib".into(), 2048);
    large.language.iter_mut().for_each(|language| language.aliases.clear());

    // Saving 2 GiB takes Bochs too long.
    let count = if bench.kind == HostKind::IntelRig { 1 } else { 2 };
    for (size, recipe) in [("256 MiB", python_recipe()), ("2 GiB", large)].into_iter().take(count) {
        let snapshot = bench.snapshot_spec(&recipe)?;
        let peer = Firecracker::with_snapshot(bench, &snapshot)?;
        let (unpooled, pooled) = (Executor::builder().start()?, Executor::builder().start()?);
        let job = Job::new(&recipe.name, ONE_PLUS_ONE);
        // A launcher makes spare workers once it has started two.
        repeat(2, || requests::succeed(&unpooled, &job).map(drop))?;
        let rested = |turn, sample: &mut dyn FnMut() -> Outcome<()>| {
            repeat(turn, || {
                rest(&unpooled);
                sample()
            })
        };
        bench.in_turns(&format!("Restoring {size}"), bench.samples, |turn| {
            rested(turn, &mut || in_process(&snapshot, false, size, samples))?;
            rested(turn, &mut || in_process(&snapshot, true, size, samples))?;
            if let Some(peer) = &peer {
                rested(turn, &mut || peer.restore(size, samples))?;
            }
            rested(turn, &mut || {
                let ms = unpooled.run(job.clone())?.usage.restore_ms;
                samples.add(&format!("restore in a confined worker made ahead, {size}"), ms);
                Ok(())
            })?;
            repeat(turn, || {
                let fresh = Executor::builder().start()?;
                requests::succeed(&fresh, &job)?;
                rest(&fresh);
                let ms = fresh.run(job.clone())?.usage.restore_ms;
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
fn in_process(
    snapshot: &SnapshotSpec,
    is_made_ahead: bool,
    size: &str,
    samples: &mut Samples,
) -> Outcome<()> {
    let (template, elapsed) = timed(|| snapshot.open());
    let template = template?;
    samples.add(&format!("open the snapshot, once for all its VMs, {size}"), elapsed);
    if is_made_ahead {
        template.create_vm_ahead()?;
    }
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
    let how = if is_made_ahead { "into a VM made ahead" } else { "in process" };
    samples.add(&format!("restore {how}, {size}"), elapsed);
    Ok(())
}
