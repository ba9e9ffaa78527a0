//! Connections to the servers in a sandbox.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, Read, Write};
use std::sync::Mutex;

use oncevm_grants::Connection;

use super::Sandbox;
use super::activity::Active;
use crate::guest::{Tunnel, refused};
use crate::{Error, lock};

/// A TCP connection to a server in a [`Sandbox`], which is not idle while this exists.
///
/// As with a `TcpStream`, one thread can read through a reference while another writes.
pub struct Port {
    pub(crate) tunnel: Tunnel,
    unread: Mutex<VecDeque<u8>>,
    _active: Active,
}

impl Sandbox {
    /// Connects to a port on the guest's loopback. This needs no grant, and gives the guest no
    /// outside access.
    pub fn connect(&self, port: u16) -> Result<Port, Error> {
        let _active = self.activity.begin()?;
        let tunnel = Tunnel::connect(&self.session, port).map_err(|error| match error {
            Error::Guest { kind, .. } => refused(kind, format!("nothing listens on port {port}")),
            other => other,
        })?;
        Ok(Port { tunnel, unread: Mutex::default(), _active })
    }
}

impl Port {
    /// Shuts down writing, so that the server reads an end-of-file after all that was written.
    pub fn end_writing(&self) {
        self.tunnel.end_sending();
    }

    /// Makes every read and write fail, including those that are blocked.
    pub fn abort(&self) {
        self.tunnel.abort();
    }
}

impl Read for &Port {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let mut unread = lock(&self.unread);
        if unread.is_empty() && !into.is_empty() {
            *unread = self.tunnel.receive()?.into();
        }
        unread.read(into)
    }
}

impl Write for &Port {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.tunnel.send(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Port {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self).read(into)
    }
}

impl Write for Port {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Port").finish_non_exhaustive()
    }
}
