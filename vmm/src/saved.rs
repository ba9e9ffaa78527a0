//! The machine state in a snapshot.

use serde::{Deserialize, Serialize};

use crate::bus::DevicesState;
use crate::x86::ioapic::Ioapic;
use crate::x86::vcpu_state::VcpuState;
use crate::x86::{layout, tsc};
use crate::{Error, Host};

/// Raise this when [`SavedVm`] or anything in it changes shape or meaning.
const MACHINE_VERSION: u32 = 3;

/// A paused VM as plain data, apart from its memory.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedVm {
    pub(crate) devices: DevicesState,
    pub(crate) vcpus: Vec<VcpuState>,
    pub(crate) ioapic: Ioapic,
    pub(crate) clock: u64,
    pub(crate) tsc_khz: u32,
    /// On that boot of that host, the frequency needs no check.
    pub(crate) boot_id: String,
}

impl SavedVm {
    pub(crate) fn encode(&self, fingerprint: &str) -> Result<Vec<u8>, Error> {
        postcard::to_stdvec(&(MACHINE_VERSION, fingerprint, self))
            .map_err(|error| Error::Snapshot(format!("cannot encode the machine: {error}")))
    }

    pub(crate) fn decode(bytes: &[u8], host: &Host) -> Result<Self, String> {
        let malformed = |error| format!("its machine state cannot be read: {error}");
        let ((version, made_on), rest): ((u32, &str), _) =
            postcard::take_from_bytes(bytes).map_err(malformed)?;
        if version != MACHINE_VERSION {
            return Err(format!("it has machine version {version}, not {MACHINE_VERSION}"));
        }
        if made_on != host.fingerprint() {
            return Err(format!("it was made on {made_on:?}, not {:?}", host.fingerprint()));
        }
        let saved: Self = postcard::from_bytes(rest).map_err(malformed)?;
        if !(1..=layout::MAX_VCPUS).contains(&saved.vcpus.len()) {
            return Err(format!("it has {} vCPUs", saved.vcpus.len()));
        }
        if saved.boot_id != host.info.boot_id
            && !tsc::is_same_frequency(saved.tsc_khz, tsc::estimate_khz())
        {
            saved.check_frequency(host.fixed_tsc_khz().map_err(|error| error.to_string())?)?;
        }
        Ok(saved)
    }

    fn check_frequency(&self, fixed_khz: Option<u32>) -> Result<(), String> {
        match fixed_khz {
            Some(khz) if !tsc::is_same_frequency(self.tsc_khz, khz) => Err(format!(
                "its TSC runs at {} kHz, and this host can only give it {khz}",
                self.tsc_khz
            )),
            _ => Ok(()),
        }
    }
}
