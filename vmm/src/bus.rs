//! Connects the devices to guest addresses, interrupt lines and host files.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use oncevm_devices::{Block, Device, Disk, Fault, MMIO_WINDOW, Mmio, MmioState, Stream, Vsock};
use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryMmap;

use crate::console::Console;
use crate::control::lock;
use crate::disk::HostDisk;
use crate::error::{Context, Error};
use crate::scratch::{Scratch, ScratchState};
use crate::x86::layout::{FIRST_IRQ, MMIO_START};

/// The vsock device has the first window and interrupt line. The disks follow.
const VSOCK_SLOT: usize = 0;

pub(crate) struct Devices {
    vsock: Mutex<Mmio<Vsock<Channel>>>,
    disks: Vec<Mutex<Mmio<Block<HostDisk>>>>,
    disk_sizes: Vec<u64>,
    /// The last of the disks, if that one is writable.
    scratch: Option<Arc<Mutex<Scratch>>>,
    console: Option<Mutex<Console>>,
    channel: Arc<UnixStream>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct DevicesState {
    vsock: MmioState<<Vsock<Channel> as Device>::State>,
    disks: Vec<MmioState<<Block<HostDisk> as Device>::State>>,
    disk_sizes: Vec<u64>,
    pub(crate) scratch: Option<ScratchState>,
}

/// An interrupt line that a device wants raised.
pub(crate) type Interrupt = Option<u32>;

impl Devices {
    pub(crate) fn new(channel: UnixStream, disks: Vec<HostDisk>) -> Result<Self, Error> {
        let channel = share(channel)?;
        Ok(Self {
            scratch: find_scratch(&disks),
            vsock: Mutex::new(Mmio::new(Vsock::new(Channel(channel.clone())))),
            disk_sizes: disks.iter().map(Disk::size).collect(),
            disks: disks.into_iter().map(|disk| Mutex::new(Mmio::new(Block::new(disk)))).collect(),
            console: None,
            channel,
        })
    }

    pub(crate) fn restore(
        state: &DevicesState,
        channel: UnixStream,
        disks: Vec<HostDisk>,
        memory: &GuestMemoryMmap,
    ) -> Result<Self, Error> {
        let unusable = |fault| Error::Snapshot(format!("a saved device is unusable: {fault}"));
        let channel = share(channel)?;
        let vsock =
            Mmio::restore(Vsock::new(Channel(channel.clone())), state.vsock.clone(), memory);
        let scratch = find_scratch(&disks);
        let disks = disks.into_iter().zip(&state.disks).map(|(disk, state)| {
            Mmio::restore(Block::new(disk), state.clone(), memory).map(Mutex::new)
        });
        Ok(Self {
            vsock: Mutex::new(vsock.map_err(unusable)?),
            disks: disks.collect::<Result<_, _>>().map_err(unusable)?,
            disk_sizes: state.disk_sizes.clone(),
            scratch,
            console: None,
            channel,
        })
    }

    pub(crate) fn save(&self) -> DevicesState {
        DevicesState {
            vsock: lock(&self.vsock).save(),
            disks: self.disks.iter().map(|disk| lock(disk).save()).collect(),
            disk_sizes: self.disk_sizes.clone(),
            scratch: self.scratch().map(|scratch| scratch.save()),
        }
    }

    pub(crate) fn scratch(&self) -> Option<MutexGuard<'_, Scratch>> {
        self.scratch.as_deref().map(lock)
    }

    /// How long to throttle a vCPU after its write to `address`, to enforce the scratch disk's
    /// rate.
    pub(crate) fn throttle_after(&self, address: u64) -> Option<Duration> {
        self.locate(address).filter(|(slot, _)| *slot == self.disks.len())?;
        Some(self.scratch()?.delay()).filter(|delay| !delay.is_zero())
    }

    pub(crate) fn with_console(self) -> Self {
        Self { console: Some(Mutex::new(Console::new())), ..self }
    }

    pub(crate) fn console_text(&self) -> String {
        self.console.as_ref().map(|console| lock(console).text()).unwrap_or_default()
    }

    pub(crate) fn channel(&self) -> &UnixStream {
        &self.channel
    }

    /// Where no device answers, a read gives all ones and a write is dropped, as on a real bus.
    pub(crate) fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(0xff);
        if let Some(console) = &self.console {
            lock(console).read(port, data);
        }
    }

    pub(crate) fn write_port(&self, port: u16, data: &[u8]) {
        if let Some(console) = &self.console {
            lock(console).write(port, data);
        }
    }

    pub(crate) fn read_mmio(&self, address: u64, data: &mut [u8]) {
        match self.locate(address) {
            Some((VSOCK_SLOT, offset)) => lock(&self.vsock).read(offset, data),
            Some((slot, offset)) => lock(&self.disks[slot - 1]).read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub(crate) fn write_mmio(
        &self,
        memory: &GuestMemoryMmap,
        address: u64,
        data: &[u8],
    ) -> Result<Interrupt, Fault> {
        let Some((slot, offset)) = self.locate(address) else { return Ok(None) };
        let raise = match slot {
            VSOCK_SLOT => lock(&self.vsock).write(memory, offset, data)?,
            _ => lock(&self.disks[slot - 1]).write(memory, offset, data)?,
        };
        Ok(raise.then(|| irq(slot)))
    }

    /// Transfers pending data between the channel and the vsock device.
    pub(crate) fn poll(&self, memory: &GuestMemoryMmap) -> Result<Interrupt, Fault> {
        Ok(lock(&self.vsock).poll(memory)?.then(|| irq(VSOCK_SLOT)))
    }

    fn locate(&self, address: u64) -> Option<(usize, u64)> {
        let offset = address.checked_sub(MMIO_START)?;
        let slot = usize::try_from(offset / MMIO_WINDOW).ok()?;
        (slot <= self.disks.len()).then_some((slot, offset % MMIO_WINDOW))
    }
}

impl DevicesState {
    /// Checks that the number and sizes of the disks match the snapshot.
    pub(crate) fn check_disks(&self, disks: &[HostDisk]) -> Result<(), Error> {
        let scratch = self.scratch.as_ref().map(|scratch| scratch.size);
        let sizes: Vec<u64> = disks.iter().map(Disk::size).chain(scratch).collect();
        if sizes == self.disk_sizes && sizes.len() == self.disks.len() {
            return Ok(());
        }
        Err(Error::Snapshot(format!(
            "the snapshot needs disks of {:?} bytes, and was given {sizes:?}",
            self.disk_sizes
        )))
    }
}

/// Tells Linux where the devices are, since there is no bus to enumerate.
pub(crate) fn kernel_arguments(disks: usize) -> String {
    let describe = |slot: usize| {
        let address = MMIO_START + slot as u64 * MMIO_WINDOW;
        format!("virtio_mmio.device={MMIO_WINDOW}@{address:#x}:{}", irq(slot))
    };
    (0..=disks).map(describe).collect::<Vec<_>>().join(" ")
}

fn find_scratch(disks: &[HostDisk]) -> Option<Arc<Mutex<Scratch>>> {
    if let Some(HostDisk::Scratch(scratch)) = disks.last() { Some(scratch.clone()) } else { None }
}

fn irq(slot: usize) -> u32 {
    FIRST_IRQ + slot as u32
}

fn share(channel: UnixStream) -> Result<Arc<UnixStream>, Error> {
    channel.set_nonblocking(true).context("make the channel non-blocking")?;
    Ok(Arc::new(channel))
}

pub(crate) struct Channel(Arc<UnixStream>);

impl Stream for Channel {
    fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self.0).write(bytes)
    }

    fn receive(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self.0).read(into)
    }

    fn close(&mut self) {
        // It fails only if the other end is gone already.
        let _ = self.0.shutdown(Shutdown::Both);
    }
}
