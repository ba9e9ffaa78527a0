//! A cold boot, until the agent runs as init and has reached the host.

use std::os::unix::net::UnixStream;

use oncevm_protocol::BOOTED;
use oncevm_test_support::samples::{Samples, timed};
use oncevm_vmm::Vm;

use crate::firecracker::Firecracker;
use crate::{Bench, Outcome, python_recipe, repeat, wait_for};

pub(crate) fn measure(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    let snapshot = bench.snapshot_spec(&python_recipe())?;
    let config = snapshot.boot_config()?;
    let peer = bench.firecracker.as_ref();
    let peer = peer.map(|binary| Firecracker::new(binary, &bench.host, &snapshot)).transpose()?;
    bench.in_turns("Booting", bench.samples / 40, |turn| {
        repeat(turn, || {
            let (channel, guests) = UnixStream::pair()?;
            let (vm, elapsed) = timed(|| -> Outcome<_> {
                let mut vm = Vm::boot(&bench.host, &config, guests)?;
                vm.resume()?;
                wait_for(&channel, BOOTED).map(|()| vm)
            });
            drop(vm?);
            samples.add("cold boot to init", elapsed);
            if let Some(peer) = &peer {
                samples.add("Firecracker: cold boot to init", peer.boot_to_init()?);
            }
            Ok(())
        })
    })
}
