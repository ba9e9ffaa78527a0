//! `oncevm saved`: the paused sandboxes and named snapshots in the store.

use std::io::{self, Write};

use anyhow::Result;
use oncevm_executor::{Error, Executor};

const EXAMPLES: &str = "\
Examples:
  oncevm shell --save work
  oncevm saved list
  oncevm saved --tenant acme remove work";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Arguments {
    /// Act for this tenant of the service [default: none]
    #[arg(long, global = true, value_name = "NAME", default_value = "", hide_default_value = true)]
    tenant: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the snapshots and the paused sandboxes
    #[command(after_help = "Example:\n  oncevm saved list")]
    List,
    /// Remove a snapshot or a paused sandbox for good
    #[command(after_help = "Example:\n  oncevm saved remove work")]
    Remove {
        /// The snapshot's name, or the sandbox's id
        name: String,
    },
}

pub(crate) fn execute(Arguments { tenant, command }: &Arguments) -> Result<()> {
    let executor = Executor::builder().on_warning(|_| {}).start()?;
    executor.remove_expired()?;
    match command {
        Command::List => list(&executor, tenant),
        Command::Remove { name } => match executor.remove_paused_sandbox(tenant, name) {
            Err(Error::UnknownSandbox { .. }) => Ok(executor.remove_snapshot(tenant, name)?),
            removed => Ok(removed?),
        },
    }
}

fn list(executor: &Executor, tenant: &str) -> Result<()> {
    let kinds =
        [("snapshot", executor.snapshots(tenant)?), ("paused", executor.paused_sandboxes(tenant)?)];
    let all = || kinds.iter().flat_map(|(kind, list)| list.iter().map(move |it| (kind, it)));
    let width = all().map(|(_, it)| it.name.len()).fold(4, usize::max);
    let mut out = io::stdout().lock();
    writeln!(out, "{:width$}  KIND      {:>8}  EXPIRES IN  IMAGE", "NAME", "SIZE")?;
    for (kind, saved) in all() {
        let (mib, days) =
            (saved.size_bytes.div_ceil(1 << 20), saved.time_left.as_secs_f64() / 86_400.0);
        writeln!(
            out,
            "{:width$}  {kind:8}  {mib:>4} MiB  {days:>5.1} days  {}",
            saved.name, saved.image_name
        )?;
    }
    Ok(())
}
