//! `oncevm mcp`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use oncevm_executor::{Ceilings, Executor};
use oncevm_server::ProgressLines;
use oncevm_server::mcp::{self, Settings};

use crate::parse::duration;
use crate::{grants, machine, workspace};

const EXAMPLES: &str = "\
Examples:
  oncevm mcp
  oncevm mcp --dir ~/project --history --allow-packages
  oncevm mcp --egress api.github.com

In a client's settings: {\"mcpServers\": {\"oncevm\": {\"command\": \"oncevm\", \"args\": [\"mcp\"]}}}";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Arguments {
    /// Copy this directory into each sandbox, without .git and ignored files. It is never modified
    #[arg(long, value_name = "PROJECT")]
    dir: Option<PathBuf>,
    /// Also copy the repository's history, without its credentials and hooks
    #[arg(long, requires = "dir")]
    history: bool,
    /// Let the model request packages, which this host then downloads
    #[arg(long)]
    allow_packages: bool,
    /// Let the model name docker:// images that match, such as 'python:*', which this host then downloads
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    allow_registry_images: Vec<String>,
    /// End each sandbox this long after its last use, such as 90s or 120m
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "60m")]
    lifetime: Duration,
    #[command(flatten)]
    machine: machine::Flags,
    #[command(flatten)]
    grants: grants::Flags,
}

pub(crate) fn execute(arguments: Arguments) -> Result<()> {
    let mut ceilings = Ceilings::default();
    ceilings.lifetime_ms = u64::MAX;
    let machine = arguments.machine.machine();
    for (ceiling, size) in [
        (&mut ceilings.memory_mib, machine.memory_mib),
        (&mut ceilings.vcpus, machine.vcpus),
        (&mut ceilings.disk_mib, machine.disk_mib),
    ] {
        *ceiling = size.map_or(*ceiling, |size| u64::from(size).max(*ceiling));
    }
    if arguments.dir.is_some() {
        workspace::raise_ceilings_for_project(&mut ceilings);
    }
    let builder = Executor::builder()
        .progress(ProgressLines::default())
        .ceilings(ceilings)
        .allow_packages(arguments.allow_packages)
        .allow_registry_images(&arguments.allow_registry_images)
        .warm_on_use(1);
    let executor = arguments.grants.define(builder)?.start()?;
    let Arguments { dir, history, allow_packages, lifetime, grants, .. } = arguments;
    let grants = grants.names().map(String::from).collect();
    mcp::serve(executor, Settings { dir, history, machine, allow_packages, lifetime, grants })
}
