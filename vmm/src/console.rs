//! An output-only UART that keeps the guest's most recent output.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, Write};
use std::ops::Range;

use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};

pub(crate) const PORTS: Range<u16> = 0x3f8..0x400;
const KEPT_BYTES: usize = 64 << 10;

pub(crate) struct Console(Serial<NoInterrupt, NoEvents, Tail>);

impl Console {
    pub(crate) fn new() -> Self {
        Self(Serial::new(NoInterrupt, Tail(VecDeque::new())))
    }

    pub(crate) fn read(&mut self, port: u16, data: &mut [u8]) {
        if let (Some(register), [byte]) = (register(port), data) {
            *byte = self.0.read(register);
        }
    }

    pub(crate) fn write(&mut self, port: u16, data: &[u8]) {
        if let (Some(register), [byte]) = (register(port), data) {
            // Neither the interrupt nor the output can fail.
            let _ = self.0.write(register, *byte);
        }
    }

    /// The output, without the control characters that could drive a terminal.
    pub(crate) fn text(&self) -> String {
        let bytes: Vec<u8> = self.0.writer().0.iter().copied().collect();
        String::from_utf8_lossy(&bytes).chars().filter(|c| *c == '\n' || !c.is_control()).collect()
    }
}

fn register(port: u16) -> Option<u8> {
    PORTS.contains(&port).then(|| (port - PORTS.start) as u8)
}

struct NoInterrupt;

impl Trigger for NoInterrupt {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        Ok(())
    }
}

struct Tail(VecDeque<u8>);

impl Write for Tail {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.extend(bytes);
        self.0.drain(..self.0.len().saturating_sub(KEPT_BYTES));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
