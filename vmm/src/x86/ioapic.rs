//! The IOAPIC, which says to which vCPU and vector each interrupt line leads.
//!
//! KVM has one too, but setting it up makes Linux 6.18 and later wait milliseconds for each VM.
//! Our lines are all edge-triggered, so this one has nothing pending and needs no end of interrupt.

use kvm_bindings::kvm_msi;
use serde::{Deserialize, Serialize};

use super::layout;

pub(crate) const VERSION: u8 = 0x11;
const PINS: usize = 24;

/// The guest names a register at the first address, and accesses it at the second.
const SELECT: u64 = layout::IOAPIC as u64;
const WINDOW: u64 = SELECT + 0x10;

const ID_REGISTER: u8 = 0;
const VERSION_REGISTER: u8 = 1;
/// Each pin has two registers from here on: the low and the high half of its route.
const FIRST_ROUTE_REGISTER: u8 = 0x10;

const VECTOR_AND_DELIVERY_MODE: u32 = 0x7ff;
const LOGICAL_DESTINATION: u32 = 1 << 11;
/// The delivery status and the remote IRR.
const READ_ONLY: u32 = 1 << 12 | 1 << 14;
const MASKED: u32 = 1 << 16;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ioapic {
    selected: u8,
    id: u32,
    routes: [[u32; 2]; PINS],
}

impl Default for Ioapic {
    fn default() -> Self {
        Self { selected: 0, id: 0, routes: [[MASKED, 0]; PINS] }
    }
}

impl Ioapic {
    pub(crate) fn has(address: u64) -> bool {
        matches!(address, SELECT | WINDOW)
    }

    pub(crate) fn read(&mut self, address: u64, data: &mut [u8]) {
        let value = match (address, self.selected) {
            (SELECT, selected) => selected.into(),
            (_, ID_REGISTER) => self.id,
            (_, VERSION_REGISTER) => (PINS as u32 - 1) << 16 | u32::from(VERSION),
            _ => self.selected_half().map_or(0, |half| *half),
        };
        data.fill(0);
        if let Ok(word) = <&mut [u8; 4]>::try_from(data) {
            *word = value.to_le_bytes();
        }
    }

    pub(crate) fn write(&mut self, address: u64, data: &[u8]) {
        match (address, data) {
            (SELECT, [register, ..]) => self.selected = *register,
            (WINDOW, &[a, b, c, d]) => {
                let value = u32::from_le_bytes([a, b, c, d]);
                if self.selected == ID_REGISTER {
                    self.id = value & 0xff00_0000;
                } else if let Some(half) = self.selected_half() {
                    *half = value & !READ_ONLY;
                }
            }
            _ => {}
        }
    }

    /// The message for an edge on `pin`. A masked pin drops it, as hardware does.
    pub(crate) fn message(&self, pin: u32) -> Option<kvm_msi> {
        let [low, high] = *self.routes.get(pin as usize).filter(|[low, _]| low & MASKED == 0)?;
        let mode = u32::from(low & LOGICAL_DESTINATION != 0);
        Some(kvm_msi {
            address_lo: layout::LOCAL_APIC | (high >> 24) << 12 | mode << 2,
            data: low & VECTOR_AND_DELIVERY_MODE,
            ..Default::default()
        })
    }

    fn selected_half(&mut self) -> Option<&mut u32> {
        let index = self.selected.checked_sub(FIRST_ROUTE_REGISTER)?;
        self.routes.as_flattened_mut().get_mut(usize::from(index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(ioapic: &mut Ioapic, register: u8, value: u32) {
        ioapic.write(SELECT, &[register, 0, 0, 0]);
        ioapic.write(WINDOW, &value.to_le_bytes());
    }

    fn get(ioapic: &mut Ioapic, register: u8) -> u32 {
        let mut word = [0xff; 4];
        ioapic.write(SELECT, &[register]);
        ioapic.read(WINDOW, &mut word);
        u32::from_le_bytes(word)
    }

    #[test]
    fn only_an_unmasked_pin_sends_a_message_and_it_is_always_an_edge() {
        let mut ioapic = Ioapic::default();
        assert!((0..=u8::MAX.into()).all(|pin| ioapic.message(pin).is_none()));
        set(&mut ioapic, 0x1b, 3 << 24);
        set(&mut ioapic, 0x1a, 0xf931);
        let message = ioapic.message(5).unwrap();
        assert_eq!((message.address_lo, message.data), (0xfee0_3004, 0x131));
        assert_eq!(get(&mut ioapic, 0x1a), 0xa931);
        set(&mut ioapic, 0x1a, MASKED | 0x31);
        assert!(ioapic.message(5).is_none());
    }

    #[test]
    fn other_registers_and_widths_read_zero_and_ignore_a_write() {
        let mut ioapic = Ioapic::default();
        for register in (1..0x10).chain(0x40..=0xff) {
            set(&mut ioapic, register, !0);
            assert_eq!(get(&mut ioapic, register), if register == 1 { 0x17_0011 } else { 0 });
        }
        ioapic.write(SELECT, &[FIRST_ROUTE_REGISTER]);
        for width in [0, 1, 2, 8] {
            let mut data = vec![0x55; width];
            ioapic.write(WINDOW, &data);
            ioapic.read(WINDOW, &mut data);
            assert_eq!(data, vec![0; width]);
        }
        assert_eq!((ioapic.id, ioapic.routes), (0, Ioapic::default().routes));
    }
}
