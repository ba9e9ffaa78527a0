//! `oncevm shell --publish`: a port of the host's loopback that leads to one of the sandbox.

use std::io;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;

use oncevm_executor::{Port, Sandbox};

use crate::{Failure, tell};

/// The host's port, and the guest's.
pub(crate) fn ports(text: &str) -> Result<(u16, u16), &'static str> {
    let (host, guest) = text.split_once(':').unwrap_or((text, text));
    let both = host.parse().ok().zip(guest.parse().ok().filter(|port| *port > 0));
    both.ok_or("write a port such as 8000, or the host's and the guest's such as 8080:80")
}

pub(crate) fn publish(sandbox: &Arc<Sandbox>, (host, guest): (u16, u16)) -> Result<(), Failure> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, host))
        .map_err(|error| format!("cannot listen on port {host}: {error}"))?;
    tell(format_args!("{} leads to port {guest}", listener.local_addr()?));
    let sandbox = Arc::downgrade(sandbox);
    thread::Builder::new().spawn(move || accept(&listener, &sandbox, guest))?;
    Ok(())
}

fn accept(listener: &TcpListener, sandbox: &Weak<Sandbox>, guest: u16) {
    for client in listener.incoming().flatten() {
        // If nothing listens there yet, the client sees its connection closed.
        if let Some(Ok(port)) = sandbox.upgrade().map(|sandbox| sandbox.connect(guest)) {
            let _ = thread::Builder::new().spawn(move || join(&client, &port));
        }
    }
}

fn join(client: &TcpStream, port: &Port) -> io::Result<()> {
    client.set_nodelay(true)?;
    thread::scope(|scope| {
        let upload = || match io::copy(&mut { client }, &mut { port }) {
            Ok(_) => port.end_writing(),
            Err(_) => port.abort(),
        };
        thread::Builder::new().spawn_scoped(scope, upload)?;
        let downloaded = io::copy(&mut { port }, &mut { client });
        client.shutdown(if downloaded.is_ok() { Shutdown::Write } else { Shutdown::Both })
    })
}
