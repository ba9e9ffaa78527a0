//! The addresses that stand for names. The table is in the guest's memory, so that a program's
//! addresses keep their meaning in a copy. The host checks each connection by its name.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

/// In a network that is reserved for benchmarks, so no real server has one of them.
const FIRST: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
const MAX_NAMES: usize = 65_534;

#[derive(Default)]
pub(super) struct Names {
    in_order: Vec<String>,
    addresses: BTreeMap<String, Ipv4Addr>,
    /// Those that the host has allowed since the grants last changed.
    allowed: BTreeSet<Ipv4Addr>,
}

impl Names {
    /// `None` if the table is full.
    pub(super) fn allow(&mut self, name: &str) -> Option<Ipv4Addr> {
        if !self.addresses.contains_key(name) && self.in_order.len() < MAX_NAMES {
            let address = Ipv4Addr::from_bits(FIRST.to_bits() + self.in_order.len() as u32);
            self.addresses.insert(name.into(), address);
            self.in_order.push(name.into());
        }
        let address = *self.addresses.get(name)?;
        self.allowed.insert(address);
        Some(address)
    }

    pub(super) fn forget_what_is_allowed(&mut self) {
        self.allowed.clear();
    }

    pub(super) fn address_if_allowed(&self, name: &str) -> Option<Ipv4Addr> {
        self.addresses.get(name).copied().filter(|address| self.allowed.contains(address))
    }

    pub(super) fn name_of(&self, address: Ipv4Addr) -> Option<&str> {
        let index = address.to_bits().checked_sub(FIRST.to_bits())?;
        self.in_order.get(index as usize).map(String::as_str)
    }
}
