//! `oncevm serve` and `oncevm token`.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use oncevm_server::{Config, Options, Token, resolve_address};

use crate::output::print_line;

const EXAMPLES: &str = "\
Examples:
  oncevm serve
  curl localhost:7878/v1/runs --json '{\"language\": \"python\", \"code\": \"print(6*7)\"}'
  oncevm serve --config oncevm.toml --check
  oncevm serve --config oncevm.toml --listen 0.0.0.0:7878";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Arguments {
    /// The address to listen on [default: the configuration's, or 127.0.0.1:7878]
    #[arg(long, value_name = "HOST:PORT", value_parser = resolve_address)]
    listen: Option<SocketAddr>,
    /// A TOML file with pools, ceilings and tenants. SIGHUP reads it again
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Begin each sandbox's id with this, for a load balancer to route by [default: executor.name]
    #[arg(long)]
    name: Option<String>,
    /// Only validate the configuration
    #[arg(long)]
    check: bool,
}

pub(crate) fn execute(arguments: Arguments) -> Result<()> {
    let Arguments { listen, config, name, check } = arguments;
    let config = config.as_deref().map_or_else(|| Config::parse(""), Config::read)?;
    oncevm_server::serve(config, &Options { listen, name, check_only: check })
}

pub(crate) fn print_new_token() -> Result<()> {
    let Token { secret, sha256 } = Token::generate()?;
    print_line(format_args!(
        "Give this token to the client. It is not stored:\n\n{secret}\n\n\
         Add its hash to the configuration:\n\n[tenants.NAME]\ntoken_sha256 = [\"{sha256}\"]"
    ))
}
