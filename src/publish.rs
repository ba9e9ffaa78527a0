//! `oncevm shell --publish`: forwards a port on the host's loopback to the sandbox.

use std::io;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;

use anyhow::{Context, Result};
use oncevm_executor::{Port, Sandbox};

use crate::output::notify;

pub(crate) fn publish(sandbox: &Arc<Sandbox>, (host, guest): (u16, u16)) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, host))
        .with_context(|| format!("cannot listen on port {host}"))?;
    notify(format_args!("{} leads to port {guest}", listener.local_addr()?));
    let sandbox = Arc::downgrade(sandbox);
    thread::Builder::new().spawn(move || accept(&listener, &sandbox, guest))?;
    Ok(())
}

fn accept(listener: &TcpListener, sandbox: &Weak<Sandbox>, guest: u16) {
    for client in listener.incoming().flatten() {
        // If nothing listens there yet, the client sees its connection closed.
        if let Some(Ok(port)) = sandbox.upgrade().map(|sandbox| sandbox.connect(guest)) {
            let _ = thread::Builder::new().spawn(move || relay(&client, &port));
        }
    }
}

fn relay(client: &TcpStream, port: &Port) -> io::Result<()> {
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
