//! Measures oncevm beside what it is compared with. `docs/performance.md` explains each row, and
//! the environment variables in [`Bench::from_env`].

mod batches;
mod boot;
mod capacity;
mod cells;
mod firecracker;
mod fork;
mod go;
mod grants;
mod packages;
mod pause;
mod plot;
mod progress;
mod report;
mod requests;
mod restore;
mod targets;
mod transfers;

use std::env;
use std::fmt::Display;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use oncevm_executor::unstable::{SnapshotSpec, is_refilling};
use oncevm_executor::{Executor, Progress};
use oncevm_image::{Recipe, Store};
use oncevm_protocol::{Decoder, MAX_FRAME_TO_HOST, Reply, Tag};
use oncevm_test_support::samples::Samples;
use oncevm_vmm::{Backend, Host};

use crate::progress::Bars;
use crate::targets::HostKind;

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Part = fn(&Bench, &mut Samples) -> Outcome<()>;

const PARTS: [(&str, Part); 17] = [
    ("restore", restore::measure),
    ("python", requests::python),
    ("languages", requests::other_languages),
    ("work", requests::real_work),
    ("packages", packages::measure),
    ("cells", cells::later_cells),
    ("pandas", cells::pandas),
    ("grants", grants::measure),
    ("transfers", transfers::measure),
    ("go", go::measure),
    ("batches", batches::measure),
    ("throughput", capacity::throughput),
    ("memory", capacity::memory),
    ("sandboxes", capacity::sandboxes),
    ("fork", fork::measure),
    ("pause", pause::measure),
    ("boot", boot::measure),
];

/// How many samples of one kind are taken in a row.
const TURN: usize = 10;

struct Bench {
    host: Host,
    kind: HostKind,
    /// Of the quickest measures. Slower ones take a share of this.
    samples: usize,
    /// How long throughput is sustained.
    period: Duration,
    waiting_vms: usize,
    firecracker: Option<PathBuf>,
    bars: Bars,
}

fn main() -> Outcome<()> {
    let bench = Bench::from_env()?;
    let wanted = env::var("ONCEVM_BENCH_PARTS").unwrap_or_default();
    let wanted: Vec<&str> = wanted.split(',').filter(|name| !name.is_empty()).collect();
    let known = PARTS.map(|(name, _)| name);
    if let Some(unknown) = wanted.iter().find(|name| !known.contains(name)) {
        return Err(format!("there is no part {unknown:?}, only {}", known.join(", ")).into());
    }
    let mut samples = Samples::default();
    for (name, measure) in PARTS {
        if wanted.is_empty() || wanted.contains(&name) {
            measure(&bench, &mut samples)?;
        }
    }
    let directory =
        env::var_os("ONCEVM_BENCH_OUTPUT").unwrap_or(env!("CARGO_TARGET_TMPDIR").into());
    report::publish(&bench, &samples, directory.as_ref())
}

impl Bench {
    fn from_env() -> Outcome<Self> {
        let host = Host::open()?;
        let is_rig = env::var_os("ONCEVM_RIG").is_some();
        let kind = match host.backend() {
            _ if is_rig && env::var("ONCEVM_RIG_KIND").is_ok_and(|it| it == "intel") => {
                HostKind::IntelRig
            }
            _ if is_rig => HostKind::AmdRig,
            Backend::Software => HostKind::Software,
            _ => HostKind::Hardware,
        };
        let number = |name: &str, default: usize, in_the_rig: usize| match env::var(name) {
            Err(_) => Ok(if is_rig { in_the_rig } else { default }),
            Ok(text) => (text.parse().ok().filter(|number| *number > 0))
                .ok_or_else(|| format!("{name} must be a number above 0, not {text:?}")),
        };
        Ok(Self {
            samples: number("ONCEVM_BENCH_SAMPLES", 200, 20)?,
            period: Duration::from_secs(number("ONCEVM_BENCH_SECONDS", 10, 2)? as u64),
            waiting_vms: number("ONCEVM_BENCH_VMS", 1000, 20)?,
            firecracker: env::var_os("ONCEVM_BENCH_FIRECRACKER").map(PathBuf::from),
            bars: Bars::default(),
            host,
            kind,
        })
    }

    /// Builds whatever the image lacks.
    fn snapshot_spec(&self, recipe: &Recipe) -> Outcome<SnapshotSpec> {
        let store = Store::open(Store::default_path()?)?;
        if Recipe::builtin(&recipe.name).is_none() {
            store.build(recipe, &self.bars)?;
        }
        Executor::builder().progress(Bars::default()).start()?.prepare(&recipe.name)?;
        let image = store.find(&recipe.name)?.ok_or("the image has left the store")?;
        Ok(SnapshotSpec::new(&self.host, &store, image, &self.bars)?)
    }

    /// Runs `round` until there are `count` samples, giving it how many to take of each contender.
    /// Taking turns lets a change in the machine's load fall on all of them.
    fn in_turns(
        &self,
        label: &str,
        count: usize,
        mut round: impl FnMut(usize) -> Outcome<()>,
    ) -> Outcome<()> {
        let count = count.max(1);
        let turn = TURN.min(count.div_ceil(TURN));
        self.bars.step(label, Some(count as u64));
        for done in (0..count).step_by(turn) {
            round(turn.min(count - done))?;
            self.bars.advance(count.min(done + turn) as u64);
        }
        self.bars.finish();
        Ok(())
    }
}

fn python_recipe() -> Recipe {
    Recipe::builtin("python").expect("it is built in")
}

/// Waits until every pool is full, and every used VM is gone.
fn settle(executor: &Executor) {
    while executor.stats().memory_mib > 0 || is_refilling(executor) {
        sleep(Duration::from_millis(1));
    }
}

/// Before a sample that starts a VM: the host's kernel frees the last one, and a launcher makes its
/// spare worker.
fn rest(executor: &Executor) {
    settle(executor);
    sleep(Duration::from_millis(20));
}

fn repeat(times: usize, mut sample: impl FnMut() -> Outcome<()>) -> Outcome<()> {
    (0..times).try_for_each(|_| sample())
}

fn wait_for(channel: &UnixStream, tag: Tag) -> Outcome<()> {
    channel.set_read_timeout(Some(Duration::from_secs(600)))?;
    let mut decoder = Decoder::new(MAX_FRAME_TO_HOST);
    while decoder.fill(channel)? > 0 {
        while let Some(message) = decoder.message()? {
            if (tag, Reply::Done) == message {
                return Ok(());
            }
        }
    }
    Err("the guest hung up".into())
}

fn tell(text: impl Display) {
    eprintln!("{text}");
}
