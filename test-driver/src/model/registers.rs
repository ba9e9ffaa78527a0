//! Checks arbitrary register accesses against the specification's state machine.

use oncevm_devices::{Block, Device, Vsock};

use super::Choices;
use crate::driver::*;
use crate::hosts::{PatternDisk, Pipe};

/// The alignment, fixed bytes and bytes for each entry of a queue's three areas.
const AREAS: [(u64, u64, u64); 3] = [(16, 0, 16), (2, 6, 2), (4, 6, 8)];

#[derive(Clone, Copy, Default)]
struct Queue {
    is_ready: bool,
    size: u32,
    areas: [u64; 3],
}

#[derive(Default)]
struct Model {
    id: u32,
    offered: u64,
    max_sizes: &'static [u32],
    status: u32,
    device_half: u32,
    driver_half: u32,
    features: u64,
    selected: usize,
    queues: [Queue; 3],
}

pub fn check(choices: &mut Choices<'_>) {
    if choices.one_in(2) {
        let model =
            Model { id: 19, offered: VERSION_1, max_sizes: &[64, 64, 8], ..Model::default() };
        drive(|| Vsock::new(Pipe::default()), model, choices);
    } else {
        let model =
            Model { id: 2, offered: VERSION_1 | 0x26, max_sizes: &[256], ..Model::default() };
        drive(|| Block::new(PatternDisk::default()), model, choices);
    }
}

fn drive<D: Device>(device: impl Fn() -> D, mut model: Model, choices: &mut Choices<'_>) {
    let mut driver = Driver::new(device());
    while choices.remain() {
        let writes = match choices.below(8) {
            0 => {
                driver.migrate(device());
                continue;
            }
            1 => {
                access_oddly(&mut driver, choices);
                continue;
            }
            _ => some_writes(choices),
        };
        for (offset, value) in writes {
            let is_allowed = model.write(offset, value);
            assert_eq!(driver.set(offset, value).ok(), is_allowed.then_some(false), "{offset:#x}");
            if !is_allowed {
                model.write(STATUS, 0);
                driver.set(STATUS, 0).unwrap();
            }
        }
        let any = 4 * choices.below(0x40) as u64;
        for offset in [STATUS, QUEUE_READY, QUEUE_SIZE_MAX, DEVICE_FEATURES, any] {
            assert_eq!(driver.get(offset), model.read(offset), "{offset:#x}");
        }
    }
}

/// One step of a driver's set-up with any values, or one write to anywhere.
fn some_writes(choices: &mut Choices<'_>) -> Vec<(u64, u32)> {
    match choices.below(6) {
        0 => vec![(STATUS, choices.near(&[0, 1, 3, 0xb, 0xb, 0xf, 0xf, 0x83, 0x8f]) as u32)],
        1 => vec![
            (DRIVER_FEATURES_SELECT, choices.mostly(1, &[0, 2])),
            (DRIVER_FEATURES, choices.near(&[1, 1, 1, 0x26]) as u32),
        ],
        2 => vec![(choices.pick(&[QUEUE_SELECT, DEVICE_FEATURES_SELECT]), choices.below(4) as u32)],
        3 => {
            let size = choices.near(&[1, 8, 8, 64, 256]);
            let mut writes = vec![(QUEUE_SIZE, size as u32)];
            for (register, (_, fixed, each)) in [0x80, 0x90, 0xa0].into_iter().zip(AREAS) {
                let last = MEMORY_END - fixed - each * (size % 512);
                let edge = choices.near(&[0, last, last & !3, last + 2, last + 16, u64::MAX - 15]);
                let address = if choices.one_in(4) { edge } else { register << 8 };
                writes.extend([(register, address as u32), (register + 4, (address >> 32) as u32)]);
            }
            writes.push((QUEUE_READY, 1));
            writes
        }
        4 => vec![(choices.pick(&[QUEUE_READY, QUEUE_NOTIFY]), choices.below(2) as u32)],
        _ => vec![(4 * choices.below(0x44) as u64, choices.near(&[0, 1, 16, 1 << 16]) as u32)],
    }
}

/// An access of the wrong width or alignment does nothing.
fn access_oddly<D: Device>(driver: &mut Driver<D>, choices: &mut Choices<'_>) {
    let offset = choices.near(&[0, STATUS, QUEUE_READY, CONFIG, CONFIG + 15, 1 << 32]);
    let mut data = vec![0xaa; choices.below(9)];
    if data.len() == 4 && offset.is_multiple_of(4) && offset < CONFIG {
        return;
    }
    let before = postcard::to_stdvec(&driver.mmio.save());
    driver.mmio.read(offset, &mut data);
    assert!((CONFIG..CONFIG + 16).contains(&offset) || data.iter().all(|&byte| byte == 0));
    assert_eq!(driver.mmio.write(&driver.memory, offset, &data), Ok(false));
    assert_eq!(postcard::to_stdvec(&driver.mmio.save()), before);
}

impl Model {
    fn read(&self, offset: u64) -> u32 {
        match offset {
            0 => 0x7472_6976,
            4 => 2,
            8 => self.id,
            0xc => u32::from_le_bytes(*b"once"),
            DEVICE_FEATURES if self.device_half < 2 => {
                (self.offered >> (32 * self.device_half)) as u32
            }
            QUEUE_SIZE_MAX => self.max_sizes.get(self.selected).copied().unwrap_or(0),
            QUEUE_READY => self.queues.get(self.selected).is_some_and(|it| it.is_ready).into(),
            STATUS => self.status,
            0xb0..0xc0 => u32::MAX,
            _ => 0,
        }
    }

    /// False if the write must be a fault.
    fn write(&mut self, offset: u64, value: u32) -> bool {
        match offset {
            STATUS if value == 0 => {
                let Self { id, offered, max_sizes, .. } = *self;
                *self = Self { id, offered, max_sizes, ..Self::default() };
            }
            STATUS => {
                let keeps_bits = value & self.status == self.status;
                let is_agreed =
                    self.features & VERSION_1 != 0 && self.features & !self.offered == 0;
                self.status = if is_agreed { value } else { value & !0xc };
                return keeps_bits && [0, 1, 3, NEGOTIATED, RUNNING].contains(&(value & !0x80));
            }
            DEVICE_FEATURES_SELECT => self.device_half = value,
            DRIVER_FEATURES_SELECT => self.driver_half = value,
            DRIVER_FEATURES if self.status & 8 == 0 && self.driver_half < 2 => {
                set_half(&mut self.features, self.driver_half.into(), value);
            }
            QUEUE_SELECT => self.selected = value as usize,
            _ if self.selected < self.max_sizes.len() => return self.write_queue(offset, value),
            _ => {}
        }
        true
    }

    fn write_queue(&mut self, offset: u64, value: u32) -> bool {
        let queue = &mut self.queues[self.selected];
        let may_change = !queue.is_ready && self.status & 4 == 0;
        match offset {
            QUEUE_READY => {
                let activates = value != 0 && !queue.is_ready;
                queue.is_ready = value != 0;
                !activates || (may_change && queue.is_valid(self.max_sizes[self.selected]))
            }
            QUEUE_SIZE => {
                queue.size = value;
                may_change && value <= 0xffff
            }
            0x80 | 0x84 | 0x90 | 0x94 | 0xa0 | 0xa4 => {
                set_half(&mut queue.areas[(offset as usize - 0x80) / 16], offset % 16 / 4, value);
                may_change
            }
            _ => true,
        }
    }
}

impl Queue {
    fn is_valid(&self, max_size: u32) -> bool {
        let fits = |(&address, (alignment, fixed, each)): (&u64, (u64, u64, u64))| {
            let end = address.saturating_add(fixed + each * u64::from(self.size));
            address.is_multiple_of(alignment) && end <= MEMORY_END
        };
        self.size.is_power_of_two()
            && self.size <= max_size
            && self.areas[1] != 0
            && self.areas.iter().zip(AREAS).all(fits)
    }
}

fn set_half(register: &mut u64, half: u64, value: u32) {
    *register = *register & !(0xffff_ffff << (32 * half)) | u64::from(value) << (32 * half);
}
