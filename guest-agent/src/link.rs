//! The connection to the host. Frames are queued, so that several leave in one write.

use std::fs::File;
use std::io::{self, Write};

use oncevm_protocol::{MAX_CHUNK, PORT, ToHost};

use crate::sys::{self, Attempt};

pub(crate) struct Link {
    pub(crate) socket: File,
    queued: Vec<u8>,
}

impl Link {
    pub(crate) fn connect() -> io::Result<Self> {
        let socket = sys::connect_to_host(PORT).to("connect to the host")?;
        Ok(Self { socket, queued: Vec::with_capacity(2 * MAX_CHUNK + 1024) })
    }

    pub(crate) fn queue(&mut self, message: &ToHost) -> io::Result<()> {
        oncevm_protocol::encode(message, &mut self.queued).map_err(io::Error::other)?;
        if self.queued.len() >= MAX_CHUNK { self.flush() } else { Ok(()) }
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.socket.write_all(&self.queued).to("write to the host")?;
        self.queued.clear();
        Ok(())
    }
}
