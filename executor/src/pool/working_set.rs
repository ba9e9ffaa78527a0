//! Chooses the pages that a new VM gets before its job, within its share of memory.

use std::cmp::Reverse;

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
/// Each huge page takes 2 MiB of the host's memory, so it must replace this many small ones.
const MIN_PAGES_IN_HUGE: usize = 24;
const MAX_HUGE_PAGES: usize = 8;

/// Getting many pages in one go costs far less than a fault for each.
#[derive(Debug, Default)]
pub struct WorkingSet {
    /// Whether a waiting VM's runner goes through a job's code, which has KVM map what it reads.
    pub warms_up: bool,
    /// What to copy and to map.
    pub hints: PageHints,
}

impl WorkingSet {
    /// `kib` limits the private memory of a waiting VM and its worker.
    pub fn of(spec: &SnapshotSpec, kib: Option<u64>) -> Self {
        let default = if spec.volume.is_some() { DEFAULT_KIB_WITH_PACKAGES } else { DEFAULT_KIB };
        Self::within(kib.unwrap_or(default), Profile::read(spec.snapshot()))
    }

    fn within(kib: u64, Profile { options, used }: Profile) -> Self {
        let huge = huge_pages(&used, &options);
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
        Self { warms_up, hints: PageHints { copied, mapped: used, huge, traced: Vec::new() } }
    }
}

/// The blocks that jobs read most of. A write would split a huge page, so no job may write to one.
fn huge_pages(used: &[u32], options: &[Written]) -> Vec<u32> {
    let first_of = |page: u32| page - page % PageHints::HUGE;
    let is_written = |first| {
        options
            .iter()
            .any(|it| it.in_all.range(first..=first + (PageHints::HUGE - 1)).next().is_some())
    };
    let mut blocks = Vec::from_iter(used.chunk_by(|page, next| first_of(*page) == first_of(*next)));
    blocks.retain(|block| block.len() >= MIN_PAGES_IN_HUGE && !is_written(first_of(block[0])));
    blocks.sort_by_key(|block| Reverse(block.len()));
    blocks.iter().take(MAX_HUGE_PAGES).map(|block| first_of(block[0])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn huge_pages_are_few_and_hold_nothing_that_a_job_writes() {
        // Block n has 4 n pages in use. The job writes to the fullest, and only the first is copied.
        let used = (0..20).flat_map(|block| (0..4 * block).map(move |page| block * 512 + page));
        let used = used.chain(u32::MAX - 1..=u32::MAX).collect();
        let written =
            Written { warms_up: false, waiting: [512].into(), in_all: [512, 19 * 512].into() };
        let kib = (OTHER_PAGES + STRAY_PAGES as u64 + 1) * PAGE_KIB;
        let hints = WorkingSet::within(kib, Profile { options: vec![written], used }).hints;
        assert_eq!(hints.copied, [512]);
        assert_eq!(hints.huge, Vec::from_iter((11..19).rev().map(|block| block * 512)));
    }
}
