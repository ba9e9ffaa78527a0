//! `oncevm mcp`.

use std::path::PathBuf;
use std::time::Duration;

use oncevm_executor::{Ceilings, Executor};
use oncevm_server::mcp::{self, Settings};

use crate::progress::Lines;
use crate::run::duration;
use crate::{Failure, grants, workbench};

const EXAMPLES: &str = "\
Examples:
  oncevm mcp
  oncevm mcp --dir ~/project --allow-packages
  oncevm mcp --egress api.github.com

In a client's settings: {\"mcpServers\": {\"oncevm\": {\"command\": \"oncevm\", \"args\": [\"mcp\"]}}}";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Arguments {
    /// Copy this folder into each sandbox, without .git and what .gitignore names. It is only read
    #[arg(long, value_name = "PROJECT")]
    dir: Option<PathBuf>,
    /// Let the model name packages, which this host then downloads
    #[arg(long)]
    allow_packages: bool,
    /// End each sandbox after this time, such as 90s or 120m
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "60m")]
    lifetime: Duration,
    #[command(flatten)]
    grants: grants::Flags,
}

pub(crate) fn execute(arguments: Arguments) -> Result<(), Failure> {
    let mut ceilings = Ceilings::default();
    ceilings.lifetime_ms = u64::MAX;
    if arguments.dir.is_some() {
        workbench::make_room_for_a_project(&mut ceilings);
    }
    let builder = Executor::builder()
        .progress(Lines::default())
        .ceilings(ceilings)
        .allow_packages(arguments.allow_packages)
        // A client gives up on a call long before a build is done.
        .build_in_background()
        .warm_on_use(1);
    let executor = arguments.grants.define(builder)?.start()?;
    let Arguments { dir, allow_packages, lifetime, grants } = arguments;
    let grants = grants.names().map(String::from).collect();
    mcp::serve(executor, Settings { dir, allow_packages, lifetime, grants })
}
