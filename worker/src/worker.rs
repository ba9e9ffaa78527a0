//! A worker: restores or boots one VM, confines itself, and only then lets the guest run.

use std::fs::File;
use std::io::BufWriter;
use std::os::fd::OwnedFd;
use std::time::Duration;

use oncevm_vmm::Vm;

use crate::confine::Confinement;
use crate::source::Source;
use crate::wire::{Command, MAX_CONSOLE_BYTES, MAX_PAGES, Reply, STREAM_PACKET, Socket, Started};
use crate::{Error, Layer, sys};

/// The files that a worker has beside its snapshot's.
pub(crate) struct Attachments {
    pub(crate) channel: OwnedFd,
    pub(crate) scratch: Option<OwnedFd>,
    pub(crate) page_map: Option<File>,
}

/// `joined` says whether the worker got into its cgroup, if it has one.
pub(crate) fn run(
    confinement: Confinement,
    joined: Option<Result<(), Error>>,
    source: Option<Source>,
    control: Socket,
    mut attachments: Attachments,
) -> ! {
    let _ = rustix::thread::set_name(c"oncevm-worker");
    let (mut vm, page_map) = (None, attachments.page_map.take());
    let started = start(confinement, joined, source, attachments, &mut vm);
    let is_confined = started.is_ok();
    if control.send::<Started>(&started.map_err(|error| error.to_string())).is_ok()
        && is_confined
        && let Some(vm) = &mut vm
    {
        while handle_command(&control, vm, page_map.as_ref()).is_some() {}
    }
    sys::exit(0)
}

/// The VM outlives a failure: freeing it takes calls that may be forbidden by then.
fn start(
    mut confinement: Confinement,
    joined: Option<Result<(), Error>>,
    source: Option<Source>,
    Attachments { channel, scratch, .. }: Attachments,
    vm: &mut Option<Vm>,
) -> Result<Vec<Layer>, Error> {
    confinement.before_threads(joined.transpose()?.is_some())?;
    *vm = source.map(|it| it.into_vm(channel.into(), scratch.map(Into::into))).transpose()?;
    if let Some(vm) = vm {
        vm.wait_for_threads();
    }
    let layers = confinement.finish()?;
    if let Some(vm) = vm {
        vm.resume()?;
    }
    Ok(layers)
}

fn handle_command(control: &Socket, vm: &mut Vm, page_map: Option<&File>) -> Option<()> {
    match control.receive().ok()? {
        Command::Resume => vm.resume().ok(),
        Command::Prefault(pages) => {
            vm.prefault(&pages);
            Some(())
        }
        Command::WrittenPages => {
            let mut pages = vm.written_pages_in(page_map?).ok()?;
            pages.truncate(MAX_PAGES);
            control.send(&pages).ok()
        }
        Command::Pause(timeout) => {
            let reply: Reply<bool> = vm.pause_when_idle(timeout).map_err(|error| error.to_string());
            control.send(&reply).ok()
        }
        Command::WaitForStop(timeout) => control.send(&vm.wait(timeout).is_some()).ok(),
        Command::Console => {
            let text = vm.console();
            control.send(&&text.as_bytes()[text.len().saturating_sub(MAX_CONSOLE_BYTES)..]).ok()
        }
        Command::Save => vm.send(BufWriter::with_capacity(STREAM_PACKET, control)).ok(),
        Command::Explain => control.send(&vm.wait(Duration::ZERO).map(|why| why.to_string())).ok(),
    }
}
