//! Chooses the pages that a new VM gets before its job, within its share of memory.

use oncevm_vmm::PageHints;
use oncevm_worker::MAX_PAGES;

use super::profile::{Profile, Written};
use crate::images::golden::SnapshotSpec;

const DEFAULT_KIB: u64 = 2048;
/// Imported packages spread a job's writes over more pages.
const DEFAULT_KIB_WITH_PACKAGES: u64 = 8192;
const PAGE_KIB: u64 = 4;
/// The worker's own, and some for what differs from one VM to the next.
const OTHER_PAGES: u64 = 48;
/// A VM's stray writes tend to fall on the job's first pages. If fewer than these are copied, they
/// need room of their own.
const ABSORBING_PAGES: usize = 160;
const STRAY_PAGES: usize = 40;

/// Getting many pages in one go costs far less than a fault for each.
#[derive(Debug, Default)]
pub struct WorkingSet {
    /// Whether a waiting VM's runner goes through a job's code, which has KVM map what it reads.
    pub warms_up: bool,
    /// The pages.
    pub hints: PageHints,
}

impl WorkingSet {
    /// `kib` limits the private memory of a waiting VM and its worker.
    pub fn of(spec: &SnapshotSpec, kib: Option<u64>) -> Self {
        let default = if spec.volume.is_some() { DEFAULT_KIB_WITH_PACKAGES } else { DEFAULT_KIB };
        Self::within(kib.unwrap_or(default), Profile::read(spec.snapshot()))
    }

    fn within(kib: u64, Profile { options, used }: Profile) -> Self {
        let room = (kib / PAGE_KIB).saturating_sub(OTHER_PAGES).min(MAX_PAGES as u64) as usize;
        let fit = |Written { warms_up, waiting, in_all }| {
            let spare = match room.checked_sub(waiting.len())? {
                few @ ..ABSORBING_PAGES => few.checked_sub(STRAY_PAGES)?,
                many => many,
            };
            let mut pages: Vec<u32> = in_all.difference(&waiting).take(spare).copied().collect();
            pages.extend(waiting);
            pages.sort_unstable();
            Some((warms_up, pages))
        };
        let (warms_up, copied) = options.into_iter().find_map(fit).unwrap_or_default();
        Self { warms_up, hints: PageHints { copied, mapped: used, traced: Vec::new() } }
    }
}
