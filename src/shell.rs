//! `oncevm shell`: a terminal in a sandbox.

use std::io::{self, IsTerminal, Read, Write};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use oncevm_executor::unstable::snapshot_name;
use oncevm_executor::{Attach, Ceilings, Job, Process, Sandbox, SandboxSpec};
use oncevm_server::set;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

use crate::exit_code::{SIGNALED, TIMED_OUT};
use crate::output::notify;
use crate::parse::{duration, pair, ports};
use crate::run::displays::DisplaySaver;
use crate::{grants, machine, publish, run, workspace};

const SHELL: [&str; 3] = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"];
/// The sandbox outlives the shell by this much, so that its changes are not lost with it.
const DIFF_GRACE: Duration = Duration::from_secs(600);
/// How often the window's size is checked.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

const EXAMPLES: &str = "\
Examples:
  oncevm shell
  oncevm shell python --dir . -p pytest --patch work.patch
  oncevm shell python --egress pypi.org,files.pythonhosted.org --publish 8000
  oncevm shell --snapshot work --save work

Without a terminal, it runs the commands on its standard input.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Arguments {
    /// A language, an image's name or digest, or docker://REFERENCE
    #[arg(default_value = "dev")]
    image: String,
    /// Start from this named snapshot, in place of an image
    #[arg(long, value_name = "NAME", conflicts_with_all = ["image", "dir"])]
    snapshot: Option<String>,
    /// When the shell exits, save the machine under this name, in place of any snapshot that has it
    #[arg(long, value_name = "NAME", value_parser = snapshot_name)]
    save: Option<String>,
    /// End the shell after this time, such as 90s or 120m
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "10m")]
    lifetime: Duration,
    /// Set an environment variable
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    /// Be this user, such as root or 33:33 [default: the image's]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Start in this directory of the guest [default: /workspace]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Make a port of the guest reachable on this host's loopback. 0:PORT picks a free port
    #[arg(long, value_name = "[HOST_PORT:]PORT", value_parser = ports)]
    publish: Vec<(u16, u16)>,
    #[command(flatten)]
    workspace: workspace::Flags,
    #[command(flatten)]
    machine: machine::Flags,
    #[command(flatten)]
    grants: grants::Flags,
}

pub(crate) fn execute(arguments: &Arguments) -> Result<u8> {
    let Arguments { image, lifetime, env, user, cwd, publish, workspace, machine, grants, .. } =
        arguments;
    let project = workspace.project()?;
    let mut ceilings = Ceilings::default();
    (ceilings.time_ms, ceilings.lifetime_ms) = (u64::MAX, u64::MAX);
    let sandbox_lifetime = lifetime.saturating_add(DIFF_GRACE);
    let mut spec =
        arguments.snapshot.as_ref().map_or_else(|| SandboxSpec::new(image), SandboxSpec::snapshot);
    spec = spec.lifetime(sandbox_lifetime).idle_timeout(sandbox_lifetime);
    spec = spec.machine(machine.machine());
    spec = spec.packages(&workspace.packages.names).grants(grants.names());
    spec = workspace
        .packages
        .requirements()
        .into_iter()
        .try_fold(spec, SandboxSpec::requirements_file)?;
    spec = if workspace.install { spec.install() } else { spec };
    spec = set(spec, project.as_ref(), SandboxSpec::project);
    spec = set(spec, user.as_ref(), SandboxSpec::user);
    spec = set(spec, cwd.as_ref(), SandboxSpec::cwd);
    spec = env.iter().fold(spec, |spec, (name, value)| spec.env(name, value));
    let sandbox = Arc::new(grants.define(workspace.executor(ceilings))?.start()?.sandbox(spec)?);
    for warning in sandbox.warnings() {
        notify(warning);
    }
    for ports in publish {
        publish::publish(&sandbox, *ports)?;
    }

    let stdin = io::stdin();
    let (mut code, was_killed) = if stdin.is_terminal() && !workspace.patches_to_stdout() {
        interact(&sandbox, *lifetime)?
    } else {
        let job = Job::exec(SHELL).wall_time(*lifetime);
        let attach = Attach::new().stdin(&stdin);
        let (code, run) =
            run::stream(attach, workspace, &mut DisplaySaver::default(), "--lifetime", |attach| {
                sandbox.run_attached(job, attach)
            })?;
        (code, run.was_killed())
    };
    // If it fails, the changes are still written back.
    let saved = arguments.save.as_ref().map(|name| sandbox.replace_snapshot(name)).transpose();
    if workspace.wants_changes() {
        let mut changes = sandbox.final_diff()?;
        changes.is_interrupted |= was_killed;
        workspace.print_changes(&changes);
        code = workspace.write_back(project.as_ref(), &changes, code)?;
    }
    if let Some(saved) = saved? {
        notify(format!("saved; carry on with: oncevm shell --snapshot {0} --save {0}", saved.name));
    }
    Ok(code)
}

/// Returns the exit code, and whether the shell was killed.
fn interact(sandbox: &Sandbox, lifetime: Duration) -> Result<(u8, bool)> {
    let term = std::env::var("TERM").unwrap_or_default();
    // Images have few terminfo entries, and most other terminals are compatible with xterm.
    let is_known = ["dumb", "linux", "screen", "tmux", "vt100", "xterm"]
        .contains(&term.trim_end_matches("-256color"));
    let job = Job::exec(SHELL).env("TERM", if is_known { &term } else { "xterm-256color" });
    let (mut size, started) = (window_size(), Instant::now());
    let shell = sandbox.spawn_on_terminal(job, size)?;
    let raw_mode = RawMode::enter()?;
    let input = shell.clone();
    thread::Builder::new().spawn(move || forward_keys(&input))?;
    while started.elapsed() < lifetime {
        let output = shell.read(POLL_INTERVAL)?;
        io::stdout().write_all(&output.stdout).and_then(|()| io::stdout().flush())?;
        if let Some(code) = output.exit_code {
            return Ok((code as u8, false));
        } else if let Some(signal) = output.signal {
            return Ok((SIGNALED | signal as u8, true));
        }
        if window_size() != size {
            size = window_size();
            shell.resize(size)?;
        }
    }
    drop(raw_mode);
    sandbox.remove_process(shell.id())?;
    notify("the shell has reached its --lifetime");
    Ok((TIMED_OUT, true))
}

fn forward_keys(shell: &Process) {
    let mut keys = [0; 4096];
    while let Ok(count @ 1..) = io::stdin().read(&mut keys) {
        // What a busy program has not read stays queued in the guest.
        let _ = shell.write(&keys[..count]);
    }
    let _ = shell.close_stdin();
}

fn window_size() -> [u16; 2] {
    let size = tcgetwinsize(io::stdin()).ok().filter(|size| size.ws_col > 0);
    size.map_or([80, 24], |size| [size.ws_col, size.ws_row])
}

/// Until this is dropped, every key goes to the guest, Ctrl-C included.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}
