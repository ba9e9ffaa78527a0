//! Finds the pages that a snapshot's jobs use, by running the runner's sample program in it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use oncevm_image::Recipe;
use oncevm_protocol::Ending;
use oncevm_vmm::{Backend, PageHints};
use oncevm_worker::{Guest, MAX_PAGES};
use serde::{Deserialize, Serialize};

use crate::guest::{End, Inbox, Peer, ProgramRunner, Scope, Step, set_time};
use crate::images::golden::{BuildContext, SnapshotSpec};
use crate::images::setup::runner_of;
use crate::job::plan::Plan;
use crate::result::output::Capture;
use crate::vm::{SETTLING_LIMIT, VmFactory, borrow_channel, open_template, prepare_for_pool};
use crate::{Ceilings, Error, Job};

/// In the snapshot's directory.
const FILE: &str = "profile.json";
/// A package can keep a program from ending.
const TIMEOUT: Duration = Duration::from_secs(15);

/// It is only a hint: a wrong one makes runs slower, and changes nothing that a guest can read.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Profile {
    /// The ways to prepare a VM for a pool, with the best first.
    pub(super) options: Vec<Written>,
    /// The pages that the job read or wrote.
    pub(super) used: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Written {
    /// Whether the runner did its warm-up pass.
    pub(super) warms_up: bool,
    /// The pages that the VM had written when it was ready for its job.
    pub(super) waiting: BTreeSet<u32>,
    /// The same after the job.
    pub(super) in_all: BTreeSet<u32>,
}

impl Profile {
    /// It is empty if the snapshot has none.
    pub(super) fn read(snapshot: &Path) -> Self {
        let json = fs::read(snapshot.join(FILE)).unwrap_or_default();
        serde_json::from_slice(&json).unwrap_or_default()
    }
}

/// Stores a profile with the snapshot, unless its image has no runner or the program fails to end.
pub(super) fn record(spec: &SnapshotSpec, snapshot: &Path, context: &BuildContext) {
    if let Some(profile) = measure(spec, snapshot, context) {
        let json = serde_json::to_vec(&profile).expect("a profile is plain data");
        let path = snapshot.join(FILE);
        let file = File::options().write(true).create_new(true).mode(0o400).open(path);
        let _ = file.and_then(|mut file| file.write_all(&json));
    }
}

fn measure(spec: &SnapshotSpec, snapshot: &Path, context: &BuildContext) -> Option<Profile> {
    let (guest, recipe) =
        (Guest { snapshot: snapshot.into(), ..spec.guest.clone() }, spec.image.recipe());
    let (runner, BuildContext { host, store, isolation, .. }) = (runner_of(recipe)?, context);
    let run = |warms_up, traced| {
        if spec.is_cancelled() {
            return None;
        }
        let hints = PageHints { traced, ..PageHints::default() };
        let template = open_template(host, &guest).ok()?.with_hints(hints);
        let factory = VmFactory::new(guest.clone(), template, store, isolation);
        run_sample(&factory, recipe, runner.sample.as_deref().unwrap_or("\n"), warms_up)
    };
    let (plain, mut candidates) = run(false, Vec::new())?;
    candidates.truncate(MAX_PAGES);
    let used = run(false, candidates)?.1.into_iter().flatten().take(MAX_PAGES);
    let used = BTreeSet::from_iter(used.chain(plain.in_all.iter().copied()));
    // Where KVM cannot map pages ahead, only running the code has it map them.
    let warms_up = runner.rehearses && !host.can_prefault();
    let warmed_up = if warms_up { run(true, Vec::new()) } else { None };
    let options = warmed_up.map(|(written, _)| written).into_iter().chain([plain]).collect();
    Some(Profile { options, used: used.into_iter().take(MAX_PAGES).collect() })
}

/// Also returns the pages that the VM has mapped.
fn run_sample(
    factory: &VmFactory,
    recipe: &Recipe,
    code: &str,
    warms_up: bool,
) -> Option<(Written, Vec<Range<u32>>)> {
    let instance = factory.restore().ok()?;
    let written = |settling| {
        instance.pause_when_idle(settling).ok()?;
        Some(instance.written_pages().ok()?.into_iter().collect())
    };
    prepare_for_pool(instance.channel(), warms_up).ok()?;
    let waiting = written(SETTLING_LIMIT)?;
    instance.resume().ok()?;
    run_on_channel(instance.channel(), recipe, code).ok()??;
    let in_all = written(Duration::ZERO)?;
    Some((Written { warms_up, waiting, in_all }, instance.mapped_pages().ok()?))
}

/// Runs `code` on the warm runner of a clone that has had its seed, and drops its output. Returns how
/// it ended, if it did.
pub fn run_on_channel(
    channel: &UnixStream,
    recipe: &Recipe,
    code: &str,
) -> Result<Option<Ending>, Error> {
    let (job, session) = (Job::new(&recipe.name, code), borrow_channel(channel)?);
    let limits = Ceilings::default().admit(&job, true, Backend::Hardware)?;
    let mut plan = Plan::new(&job, recipe, None, true)?;
    let mut runner = ProgramRunner::new(&session, Scope::Job { wants_diff: false });
    plan.put_source(&job, &mut runner);
    session.queue(set_time());
    let mut inbox = Inbox::new(|stream| Capture::new(stream, 0, false), None);
    let end = runner.run(Step { wall: TIMEOUT, ..plan.step(&limits) }, &mut inbox)?;
    Ok(if let End::Exit(exit) = end { Some(exit.ending) } else { None })
}
