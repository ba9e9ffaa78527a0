//! `oncevm doctor`: checks this host, and says how to fix what it lacks.

mod bare_guest;
mod check;
mod host;
mod linux_guest;
mod restore_time;

use anyhow::Result;
use oncevm_vmm::Host;

use self::check::{Check, Level};
use crate::output::print_line;

const EXAMPLES: &str = "\
Examples:
  oncevm doctor
  oncevm doctor --self-test
  oncevm doctor --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Arguments {
    /// Also run guests, time each call of a restore, and describe the host for a bug report
    #[arg(long)]
    self_test: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The exit code is 1 if there is a problem.
pub(crate) fn execute(&Arguments { self_test, json }: &Arguments) -> Result<u8> {
    let mut checks = Vec::new();
    // Each is shown as soon as it is known, so that a report is of use even if a later one hangs.
    let mut add = |new: Vec<Check>| {
        if !json {
            new.iter().try_for_each(print_line)?;
        }
        checks.extend(new);
        anyhow::Ok(())
    };
    if self_test {
        add(host::description())?;
    }
    add(host::checks())?;
    if self_test && let Ok(host) = Host::open() {
        add(bare_guest::checks(&host))?;
        add(restore_time::checks(&host))?;
        add(linux_guest::checks())?;
    }
    let is_healthy = checks.iter().all(|check| check.status != Level::Problem);
    if json {
        print_line(serde_json::json!({ "ok": is_healthy, "checks": checks }))?;
    }
    Ok(u8::from(!is_healthy))
}
