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

/// What a worker has when it is forked. Its other files come when its VM is asked for.
pub(crate) struct Forked {
    pub(crate) confinement: Confinement,
    /// Whether it got into its cgroup, if it has one.
    pub(crate) joined: Option<Result<(), Error>>,
    pub(crate) source: Option<Source>,
    pub(crate) page_map: Result<File, Error>,
    /// Brings its control socket, its channel and any scratch file.
    pub(crate) launcher: Socket,
    /// Whether it was forked before anyone asked for a VM.
    pub(crate) is_spare: bool,
}

pub(crate) fn run(forked: Forked) -> ! {
    let Forked { mut confinement, joined, source, page_map, launcher, is_spare } = forked;
    let prepared = joined.transpose().and_then(|it| confinement.before_threads(it.is_some()));
    let (page_map, prepared) = match page_map {
        Ok(file) => (Some(file), prepared),
        Err(error) => (None, Err(error)),
    };
    if is_spare {
        let _ = rustix::thread::set_name(c"oncevm-spare");
        if let (Ok(()), Some(Source::Snapshot(template))) = (&prepared, &source) {
            // After a failure the restore tries again, and reports it.
            let _ = template.create_vm_ahead();
        }
    }
    let mut files = launcher.receive_with::<u8>().map(|it| it.1).unwrap_or_default().into_iter();
    drop(launcher);
    let (Some(control), Some(channel)) = (files.next().map(Socket), files.next()) else {
        sys::exit(0)
    };
    let _ = rustix::thread::set_name(c"oncevm-worker");
    let mut vm = None;
    let started =
        prepared.and_then(|()| start(confinement, source, channel, files.next(), &mut vm));
    let is_confined = started.is_ok();
    if control.send::<Started>(&started.map_err(|error| error.to_string())).is_ok()
        && is_confined
        && let (Some(vm), Some(page_map)) = (&mut vm, &page_map)
        // After the message, so that the executor prepares the job while the guest gets its pages.
        && vm.resume().is_ok()
    {
        while handle_command(&control, vm, page_map).is_some() {}
    }
    sys::exit(0)
}

/// The VM outlives a failure: freeing it takes calls that may be forbidden by then.
fn start(
    confinement: Confinement,
    source: Option<Source>,
    channel: OwnedFd,
    scratch: Option<OwnedFd>,
    vm: &mut Option<Vm>,
) -> Result<Vec<Layer>, Error> {
    *vm = source.map(|it| it.into_vm(channel.into(), scratch.map(Into::into))).transpose()?;
    if let Some(vm) = vm {
        vm.wait_for_threads();
    }
    confinement.finish()
}

fn handle_command(control: &Socket, vm: &mut Vm, page_map: &File) -> Option<()> {
    match control.receive().ok()? {
        Command::Resume => vm.resume().ok(),
        Command::MappedPages => {
            let mut ranges = vm.mapped_pages(page_map).ok()?;
            ranges.truncate(MAX_PAGES);
            control.send(&ranges).ok()
        }
        Command::WrittenPages => {
            let mut pages = vm.written_pages_in(page_map).ok()?;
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
        Command::Save => vm.send(BufWriter::with_capacity(STREAM_PACKET, control), page_map).ok(),
        Command::Explain => control.send(&vm.wait(Duration::ZERO).map(|why| why.to_string())).ok(),
    }
}
