//! The flags with which `run` and `shell` give a guest grants.

use std::path::PathBuf;

use oncevm_executor::{Builder, Egress, Grant, Stage, Use};
use oncevm_server::Config;

use crate::{Failure, tell};

/// The name of the grant that `--egress` makes.
const OWN_EGRESS: &str = "command-line";

#[derive(clap::Args)]
#[group(id = "grant_flags")]
#[command(next_help_heading = "Grants")]
pub(crate) struct Flags {
    /// Let it reach a host, such as pypi.org, '*.example.com:8443', or '*' for the public web
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',')]
    egress: Vec<String>,
    /// Give it a grant that --config defines
    #[arg(short, long = "grant", visible_alias = "grants", value_name = "NAME")]
    #[arg(value_delimiter = ',', requires = "config")]
    grants: Vec<String>,
    /// The service's configuration, of which only the grants are used
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Flags {
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        let own = (!self.egress.is_empty()).then_some(OWN_EGRESS);
        self.grants.iter().map(String::as_str).chain(own)
    }

    pub(crate) fn define(&self, mut builder: Builder) -> Result<Builder, Failure> {
        if let Some(path) = &self.config {
            // Others may need secrets that are not at hand. A request could name any, though.
            let is_wanted = |name: &str| {
                self.grants.is_empty() || self.grants.iter().any(|it| it.eq_ignore_ascii_case(name))
            };
            builder = Config::read(path)?.define_grants(builder, is_wanted)?;
        }
        if !self.egress.is_empty() {
            builder = builder.grant(OWN_EGRESS, Grant::egress(Egress::to(&self.egress)?));
        }
        Ok(builder.on_use(|used| {
            explain(used);
            Ok(())
        }))
    }
}

/// Many clients say only that their proxy failed.
fn explain(used: &Use) {
    if let (Stage::Refused { reason, .. }, "egress", 1..=100) = (used.stage, used.kind, used.number)
        && (used.holder.run.is_some() || used.holder.sandbox.is_some())
    {
        tell(format_args!("refused: {}", reason.escape_debug()));
    }
}
