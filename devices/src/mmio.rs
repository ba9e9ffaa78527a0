//! The virtio-mmio transport, version 2: the registers through which a driver sets a device up.

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_ACKNOWLEDGE as ACKNOWLEDGE, VIRTIO_CONFIG_S_DRIVER as DRIVER,
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FAILED as FAILED,
    VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK,
};
use virtio_bindings::virtio_mmio::*;
use vm_memory::GuestMemoryMmap;

use crate::queue::{Queues, Ring};
use crate::surface::{self, TRANSPORT_FEATURES};
use crate::{Device, Fault};

/// The size of one device's register window in guest physical memory.
pub const MMIO_WINDOW: u64 = 0x1000;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const TRANSPORT_VERSION: u32 = 2;
const VENDOR: u32 = u32::from_le_bytes(*b"once");
const REQUIRED_FEATURES: u64 = surface::bits(TRANSPORT_FEATURES);

/// The status after each step of initialisation.
const STATUS_STEPS: [u32; 5] =
    [0, ACKNOWLEDGE, ACKNOWLEDGE | DRIVER, ACKNOWLEDGE | DRIVER | FEATURES_OK, RUNNING];
const RUNNING: u32 = ACKNOWLEDGE | DRIVER | FEATURES_OK | DRIVER_OK;

/// A device behind its register window.
pub struct Mmio<D: Device> {
    device: D,
    registers: Registers,
}

/// What a snapshot keeps of a transport and its device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MmioState<S> {
    registers: Registers,
    device: S,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Registers {
    status: u32,
    device_features_select: u32,
    driver_features_select: u32,
    driver_features: u64,
    queue_select: u32,
    interrupt_pending: bool,
    rings: Vec<Ring>,
}

impl<D: Device> Mmio<D> {
    /// Puts `device` behind registers in their reset state.
    pub fn new(device: D) -> Self {
        Self { device, registers: Self::reset_registers() }
    }

    /// Serves a guest's read at `offset` in the window. What is not defined reads as zero.
    pub fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        let Ok(offset) = u32::try_from(offset) else { return };
        if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            let config = self.device.config().into_iter().skip(to_index(start));
            for (to, from) in data.iter_mut().zip(config) {
                *to = from;
            }
        } else if let Ok(word) = <&mut [u8; 4]>::try_from(data)
            && surface::register(offset).is_some_and(|register| register.readable)
        {
            *word = self.read_register(offset).to_le_bytes();
        }
    }

    /// Serves a guest's write at `offset` in the window, and a queue kick inline. Anything but a
    /// 32-bit write to a writable register is ignored.
    ///
    /// Returns whether to raise the edge-triggered interrupt now.
    pub fn write(
        &mut self,
        memory: &GuestMemoryMmap,
        offset: u64,
        data: &[u8],
    ) -> Result<bool, Fault> {
        let (Ok(offset), Ok(word)) = (u32::try_from(offset), data.try_into()) else {
            return Ok(false);
        };
        if !surface::register(offset).is_some_and(|register| register.writable) {
            return Ok(false);
        }
        let value = u32::from_le_bytes(word);
        match offset {
            // Every queue is served, so the number that the guest names need not be trusted.
            VIRTIO_MMIO_QUEUE_NOTIFY => return self.poll(memory),
            VIRTIO_MMIO_INTERRUPT_ACK if value & VIRTIO_MMIO_INT_VRING != 0 => {
                self.registers.interrupt_pending = false;
            }
            VIRTIO_MMIO_STATUS if value == 0 => {
                self.registers = Self::reset_registers();
                self.device.reset();
            }
            VIRTIO_MMIO_STATUS => self.advance_status(value)?,
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => self.registers.device_features_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => self.registers.driver_features_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES if self.registers.status & FEATURES_OK == 0 => {
                let half = self.registers.driver_features_select;
                set_half(&mut self.registers.driver_features, half, value);
            }
            VIRTIO_MMIO_QUEUE_SEL => self.registers.queue_select = value,
            _ => self.configure_queue(memory, offset, value)?,
        }
        Ok(false)
    }

    /// Does the work that has become possible on the host side, such as a stream turning ready.
    ///
    /// Returns whether to raise the edge-triggered interrupt now.
    pub fn poll(&mut self, memory: &GuestMemoryMmap) -> Result<bool, Fault> {
        if self.registers.status != RUNNING {
            return Ok(false);
        }
        let mut queues = Queues::new(memory, &mut self.registers.rings);
        self.device.serve(&mut queues)?;
        let interrupt = queues.wants_interrupt();
        self.registers.interrupt_pending |= interrupt;
        Ok(interrupt)
    }

    /// Returns the state for a snapshot. No request is ever in progress between calls.
    pub fn save(&self) -> MmioState<D::State> {
        MmioState { registers: self.registers.clone(), device: self.device.save() }
    }

    /// Rebuilds a saved transport around `device`, with the checks that a guest's writes get.
    pub fn restore(
        mut device: D,
        state: MmioState<D::State>,
        memory: &GuestMemoryMmap,
    ) -> Result<Self, Fault> {
        let MmioState { registers, device: device_state } = state;
        if registers.rings.len() != D::QUEUE_SIZES.len()
            || Self::granted_status(&device, registers.status, registers.driver_features)?
                != registers.status
        {
            return Err(Fault::SavedState);
        }
        for (ring, &max_size) in registers.rings.iter().zip(D::QUEUE_SIZES) {
            if ring.ready {
                ring.check(memory, max_size)?;
            }
        }
        device.restore(device_state)?;
        Ok(Self { device, registers })
    }

    fn reset_registers() -> Registers {
        Registers { rings: vec![Ring::default(); D::QUEUE_SIZES.len()], ..Registers::default() }
    }

    fn read_register(&self, offset: u32) -> u32 {
        let registers = &self.registers;
        let queue = to_index(registers.queue_select);
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => TRANSPORT_VERSION,
            VIRTIO_MMIO_DEVICE_ID => D::ID,
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_DEVICE_FEATURES => {
                get_half(offered_features(&self.device), registers.device_features_select)
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => D::QUEUE_SIZES.get(queue).map_or(0, |&size| size.into()),
            VIRTIO_MMIO_QUEUE_READY => registers.rings.get(queue).is_some_and(|r| r.ready).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS if registers.interrupt_pending => VIRTIO_MMIO_INT_VRING,
            VIRTIO_MMIO_STATUS => registers.status,
            // All ones says that there is no such shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            _ => 0,
        }
    }

    fn advance_status(&mut self, status: u32) -> Result<(), Fault> {
        if self.registers.status & !status != 0 {
            return Err(Fault::StatusOrder);
        }
        self.registers.status =
            Self::granted_status(&self.device, status, self.registers.driver_features)?;
        Ok(())
    }

    /// A driver learns that its features are refused by reading `FEATURES_OK` back as clear.
    fn granted_status(device: &D, status: u32, features: u64) -> Result<u32, Fault> {
        if !STATUS_STEPS.contains(&(status & !FAILED)) {
            return Err(Fault::StatusOrder);
        }
        let acceptable = features & REQUIRED_FEATURES == REQUIRED_FEATURES
            && features & !offered_features(device) == 0;
        Ok(if acceptable { status } else { status & !(FEATURES_OK | DRIVER_OK) })
    }

    fn configure_queue(
        &mut self,
        memory: &GuestMemoryMmap,
        offset: u32,
        value: u32,
    ) -> Result<(), Fault> {
        let queue = to_index(self.registers.queue_select);
        let (Some(ring), Some(&max_size)) =
            (self.registers.rings.get_mut(queue), D::QUEUE_SIZES.get(queue))
        else {
            return Ok(());
        };
        let mut changed = *ring;
        match offset {
            // A driver may stop using a queue at any time.
            VIRTIO_MMIO_QUEUE_READY if value == 0 => {
                ring.ready = false;
                return Ok(());
            }
            VIRTIO_MMIO_QUEUE_READY if ring.ready => return Ok(()),
            VIRTIO_MMIO_QUEUE_READY => changed.ready = true,
            VIRTIO_MMIO_QUEUE_NUM => {
                changed.size = value.try_into().map_err(|_| Fault::QueueSize)?;
            }
            VIRTIO_MMIO_QUEUE_DESC_LOW => set_half(&mut changed.descriptors, 0, value),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => set_half(&mut changed.descriptors, 1, value),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_half(&mut changed.available, 0, value),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_half(&mut changed.available, 1, value),
            VIRTIO_MMIO_QUEUE_USED_LOW => set_half(&mut changed.used, 0, value),
            VIRTIO_MMIO_QUEUE_USED_HIGH => set_half(&mut changed.used, 1, value),
            _ => return Ok(()),
        }
        if ring.ready || self.registers.status & DRIVER_OK != 0 {
            return Err(Fault::QueueChanged);
        }
        if changed.ready {
            changed.check(memory, max_size)?;
        }
        *ring = changed;
        Ok(())
    }
}

fn offered_features(device: &impl Device) -> u64 {
    device.features() | REQUIRED_FEATURES
}

fn to_index(value: u32) -> usize {
    usize::try_from(value).unwrap_or(usize::MAX)
}

/// The low (0) or high (1) half of a 64-bit register. Other halves read as zero.
fn get_half(register: u64, half: u32) -> u32 {
    let bytes = register.to_le_bytes();
    bytes.as_chunks().0.get(to_index(half)).map_or(0, |&word| u32::from_le_bytes(word))
}

fn set_half(register: &mut u64, half: u32, value: u32) {
    let mut bytes = register.to_le_bytes();
    if let Some(word) = bytes.as_chunks_mut().0.get_mut(to_index(half)) {
        *word = value.to_le_bytes();
    }
    *register = u64::from_le_bytes(bytes);
}
