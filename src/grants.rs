//! The flags for grants that `run`, `shell` and `mcp` share.

use std::path::PathBuf;

use anyhow::Result;
use oncevm_executor::{Builder, Egress, Grant, Stage, Use};
use oncevm_server::Config;

use crate::output::notify;

/// The name of the grant that `--egress` makes.
const EGRESS_GRANT: &str = "command-line";

#[derive(clap::Args)]
#[group(id = "grant_flags")]
#[command(next_help_heading = "Grants")]
pub(crate) struct Flags {
    /// Allow egress to a host, such as pypi.org, '*.example.com:8443', or '*' for the public web
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',')]
    egress: Vec<String>,
    /// Give the guest a grant that --config defines
    #[arg(short, long = "grant", visible_alias = "grants", value_name = "NAME")]
    #[arg(value_delimiter = ',', requires = "config")]
    grants: Vec<String>,
    /// A service configuration file. Only its grants are used
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Flags {
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        let egress = (!self.egress.is_empty()).then_some(EGRESS_GRANT);
        self.grants.iter().map(String::as_str).chain(egress)
    }

    pub(crate) fn define(&self, mut builder: Builder) -> Result<Builder> {
        if let Some(path) = &self.config {
            // Other grants may need secrets that are unavailable. Without --grant all are
            // defined, since a JSON request may name any.
            let is_wanted = |name: &str| {
                self.grants.is_empty() || self.grants.iter().any(|it| it.eq_ignore_ascii_case(name))
            };
            builder = Config::read(path)?.define_grants(builder, is_wanted)?;
        }
        if !self.egress.is_empty() {
            builder = builder.grant(EGRESS_GRANT, Grant::egress(Egress::to(&self.egress)?));
        }
        Ok(builder.on_use(|used| {
            report_refusal(used);
            Ok(())
        }))
    }
}

/// Explains the first 100 refused connections, since many clients say only that their proxy failed.
fn report_refusal(used: &Use) {
    if let (Stage::Refused { reason, .. }, "egress", 1..=100) = (used.stage, used.kind, used.number)
        && (used.holder.run.is_some() || used.holder.sandbox.is_some())
    {
        notify(format_args!("refused: {}", reason.escape_debug()));
    }
}
