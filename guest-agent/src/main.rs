//! PID 1 of a oncevm guest.
//!
//! It sets the system up, starts the language's runner and reports that it is ready; the snapshot
//! is taken there. In each clone it then serves the host's requests. It is a convenience to the
//! host and no defence: the host trusts nothing that it says.
//!
//! Every run pays for a system call or page fault after the snapshot, so the agent does as much as
//! it can before it.

mod accounts;
mod agent;
mod build_step;
mod clock;
mod dns;
mod error;
mod events;
mod files;
mod freezer;
mod link;
mod pipe;
mod sockets;
mod supervisor;
mod sys;
mod system;
mod warm_up;

use std::fs::{self, File};
use std::io;

use oncevm_protocol::{BOOTED, Decoder, MAX_FRAME_TO_GUEST, NO_REPLY, Reply, Settings, paths};

use crate::agent::Agent;
use crate::error::Context;
use crate::link::Link;

fn main() {
    if std::process::id() != 1 {
        if let Some(code) = build_step::main() {
            std::process::exit(code);
        }
        eprintln!("oncevm-guest-agent runs only as PID 1 of a oncevm guest");
        std::process::exit(2);
    }
    // Returning makes the kernel panic, which the host sees as a crash.
    let mut link = match Link::connect() {
        Ok(link) => link,
        Err(error) => return drop(fs::write("/dev/kmsg", format!("<2>agent: {error}\n"))),
    };
    if let Err(error) = serve(&mut link) {
        link.queue(NO_REPLY, Reply::Failed(0, &error.to_string()));
        link.flush();
        // The message is still in the kernel's queue.
        std::thread::sleep(std::time::Duration::from_secs(5));
    }
}

fn serve(link: &mut Link) -> io::Result<()> {
    link.reply(BOOTED, Reply::Done);
    link.flush();
    let settings = read_settings().context("read the settings")?;
    system::mount_layers(&settings)?;
    let saved = settings.has_saved_files.then(|| files::restore::receive(link));
    let saved = saved.transpose().context("restore the saved files")?;
    system::set_up(&settings)?;
    dns::configure_system();
    Agent::start(link, &settings, saved)
}

fn read_settings() -> io::Result<Settings> {
    let file = File::open(paths::SETTINGS)?;
    let mut decoder = Decoder::new(MAX_FRAME_TO_GUEST);
    while decoder.fill(&file)? > 0 {}
    decoder.message().map_err(io::Error::other)?.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}
