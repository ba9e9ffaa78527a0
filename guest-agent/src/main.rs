//! PID 1 of a oncevm guest.
//!
//! It sets the system up, starts the language's runner and reports that it is ready; the snapshot
//! is taken there. In each clone it then runs one job, or serves a session. It is a convenience to
//! the host and no defence: the host trusts nothing that it says.
//!
//! A system call or page fault after the snapshot is paid for by every run, so what can be done
//! before it, is.

mod baseline;
mod freezer;
mod job_files;
mod link;
mod process;
mod server;
mod session;
mod sys;
mod system;
mod warmth;

use std::fs::{self, File};
use std::io;

use oncevm_protocol::{Decoder, MAX_FRAME_TO_GUEST, Settings, ToHost, paths};

use crate::link::Link;
use crate::sys::Attempt;

fn main() {
    if std::process::id() != 1 {
        eprintln!("oncevm-guest-agent runs only as PID 1 of a oncevm guest");
        std::process::exit(2);
    }
    // Returning makes the kernel panic, which the host sees as a crash.
    let mut link = match Link::connect() {
        Ok(link) => link,
        Err(error) => return drop(fs::write("/dev/kmsg", format!("<2>agent: {error}\n"))),
    };
    if let Err(error) = serve(&mut link) {
        let _ = link.queue(&ToHost::Failure(&error.to_string())).and_then(|()| link.flush());
        // The message is still in the kernel's queue.
        std::thread::sleep(std::time::Duration::from_secs(5));
    }
}

fn serve(link: &mut Link) -> io::Result<()> {
    link.queue(&ToHost::Booted).and_then(|()| link.flush())?;
    let settings = read_settings().to("read the settings")?;
    system::set_up(&settings)?;
    server::Server::prepare(link, &settings)?.run()
}

fn read_settings() -> io::Result<Settings> {
    let file = File::open(paths::SETTINGS)?;
    let mut decoder = Decoder::new(MAX_FRAME_TO_GUEST);
    while decoder.fill(&file)? > 0 {}
    decoder.message().map_err(io::Error::other)?.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}
