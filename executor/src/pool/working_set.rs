//! Finds out what a waiting VM can do for its job ahead of time, within its share of memory.

use std::collections::BTreeSet;
use std::time::Duration;

use oncevm_image::Recipe;
use oncevm_protocol::{JobFile, ToGuest};
use oncevm_vmm::Backend;
use oncevm_worker::MAX_PAGES;

use crate::guest::frames::{file_frames, push};
use crate::images::setup::runner_of;
use crate::job::plan::Plan;
use crate::random::entropy;
use crate::vm::{SETTLING_LIMIT, VmFactory};
use crate::{Ceilings, Error, Job};

const PAGE_KIB: u64 = 4;
/// The worker's own, and some for what differs from one VM to the next.
const OTHER_PAGES: u64 = 48;
/// A VM's stray writes tend to fall on the job's first pages. If fewer than these are copied, they
/// need room of their own.
const ABSORBING_PAGES: usize = 160;
const STRAY_PAGES: usize = 40;
/// Every pool waits meanwhile, and a package can keep a program from ending.
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct WorkingSet {
    /// Whether the runner goes through a job's code, which has KVM map the pages that it reads too.
    pub(super) rehearse: bool,
    /// The pages to take private copies of, in order.
    pub(super) pages: Vec<u32>,
}

impl WorkingSet {
    /// It is only a hint, so after a failure nothing is done ahead.
    pub(super) fn within(kib: u64, factory: &VmFactory, recipe: &Recipe) -> Self {
        let room = (kib / PAGE_KIB).saturating_sub(OTHER_PAGES).min(MAX_PAGES as u64) as usize;
        let Some(runner) = runner_of(recipe).filter(|_| room > 0) else {
            return Self::default();
        };
        let factory = &factory.counting_pages();
        let attempt = |rehearse| {
            let (waiting, in_all) = written_pages(factory, recipe, rehearse)?;
            let spare = match room.checked_sub(waiting.len())? {
                few @ ..ABSORBING_PAGES => few.checked_sub(STRAY_PAGES)?,
                many => many,
            };
            let mut pages: Vec<u32> = in_all.difference(&waiting).take(spare).copied().collect();
            pages.extend(waiting);
            pages.sort_unstable();
            Some(Self { rehearse, pages })
        };
        runner
            .rehearses
            .then(|| attempt(true))
            .flatten()
            .or_else(|| attempt(false))
            .unwrap_or_default()
    }
}

/// What a clone is sent before it waits in a pool.
pub fn pool_frames(recipe: &Recipe, may_rehearse: bool) -> Result<Vec<u8>, Error> {
    let rehearse = may_rehearse && runner_of(recipe).is_some_and(|runner| runner.rehearses);
    let mut frames = Vec::new();
    push(&mut frames, &ToGuest::Seed(entropy()?));
    push(&mut frames, &ToGuest::Prepare { rehearse });
    Ok(frames)
}

/// What a clone from a pool is sent to run `job` without standard input.
pub fn job_frames(job: &Job, recipe: &Recipe) -> Result<Vec<u8>, Error> {
    let (mut frames, limits) =
        (Vec::new(), Ceilings::default().admit(job, true, Backend::Hardware)?);
    file_frames(JobFile::Main, job.code.as_deref().unwrap_or_default(), &mut frames);
    job.inputs_text().inspect(|text| file_frames(JobFile::Inputs, text.as_bytes(), &mut frames));
    let expected = job.inputs_text().map(|_| (JobFile::Result, limits.result_bytes));
    Plan::new(job, recipe, None, true)?.step(&limits).start_frame(expected, &mut frames);
    Ok(frames)
}

/// What a VM has written when it waits, and after its runner has had an empty program.
fn written_pages(
    factory: &VmFactory,
    recipe: &Recipe,
    rehearse: bool,
) -> Option<(BTreeSet<u32>, BTreeSet<u32>)> {
    let instance = factory.restore().ok()?;
    let exchange = |frames: Vec<u8>, settling| {
        instance.resume().ok()?;
        instance.exchange(&frames, TIMEOUT).ok()?;
        instance.pause_when_idle(settling).ok()?;
        Some(instance.written_pages().ok()?.into_iter().collect())
    };
    let waiting = exchange(pool_frames(recipe, rehearse).ok()?, SETTLING_LIMIT)?;
    let job = job_frames(&Job::new(&recipe.name, "\n"), recipe).ok()?;
    Some((waiting, exchange(job, Duration::ZERO)?))
}
