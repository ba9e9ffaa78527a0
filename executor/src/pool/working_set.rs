//! Finds out what a waiting VM can do for its job ahead of time, within its share of memory.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use oncevm_image::Recipe;
use oncevm_vmm::Backend;
use oncevm_worker::MAX_PAGES;

use crate::guest::{End, Inbox, Peer, ProgramRunner, Scope, Step, set_time};
use crate::images::setup::runner_of;
use crate::job::plan::Plan;
use crate::result::output::Capture;
use crate::vm::{SETTLING_LIMIT, VmFactory, borrow_channel, prepare_for_pool};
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
    pub(super) warms_up: bool,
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
        let attempt = |warms_up| {
            let (waiting, in_all) = written_pages(factory, recipe, warms_up)?;
            let spare = match room.checked_sub(waiting.len())? {
                few @ ..ABSORBING_PAGES => few.checked_sub(STRAY_PAGES)?,
                many => many,
            };
            let mut pages: Vec<u32> = in_all.difference(&waiting).take(spare).copied().collect();
            pages.extend(waiting);
            pages.sort_unstable();
            Some(Self { warms_up, pages })
        };
        let warmed_up = if runner.rehearses { attempt(true) } else { None };
        warmed_up.or_else(|| attempt(false)).unwrap_or_default()
    }
}

/// Runs `code` on the warm runner of a clone from a pool, and drops its output. Returns whether it exited.
pub fn run_on_channel(channel: &UnixStream, recipe: &Recipe, code: &str) -> Result<bool, Error> {
    let (job, session) = (Job::new(&recipe.name, code), borrow_channel(channel)?);
    let limits = Ceilings::default().admit(&job, true, Backend::Hardware)?;
    let mut plan = Plan::new(&job, recipe, None, true)?;
    let mut runner = ProgramRunner::new(&session, Scope::Job { wants_diff: false });
    plan.put_source(&job, &mut runner);
    session.queue(set_time());
    let mut inbox = Inbox::new(|stream| Capture::new(stream, 0, false), None);
    let end = runner.run(Step { wall: TIMEOUT, ..plan.step(&limits) }, &mut inbox)?;
    Ok(matches!(end, End::Exit(_)))
}

/// What a VM has written when it waits, and after its runner has had an empty program.
fn written_pages(
    factory: &VmFactory,
    recipe: &Recipe,
    warms_up: bool,
) -> Option<(BTreeSet<u32>, BTreeSet<u32>)> {
    let instance = factory.restore().ok()?;
    let written = |settling| {
        instance.pause_when_idle(settling).ok()?;
        Some(instance.written_pages().ok()?.into_iter().collect())
    };
    prepare_for_pool(instance.channel(), warms_up).ok()?;
    let waiting = written(SETTLING_LIMIT)?;
    instance.resume().ok()?;
    run_on_channel(instance.channel(), recipe, "\n").ok().filter(|has_exited| *has_exited)?;
    Some((waiting, written(Duration::ZERO)?))
}
