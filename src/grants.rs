//! The flags for grants that `run`, `shell` and `mcp` share.

use std::env;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use oncevm_executor::{Builder, Egress, Grant, Proxy, Stage, Use};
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
    /// A service configuration file. Only its grants and its proxy are used
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Reach granted servers through this HTTP proxy, as http://[USER:PASSWORD@]HOST:PORT. The
    /// default is $ONCEVM_PROXY
    #[arg(long, value_name = "URL")]
    proxy: Option<String>,
    /// Reach these without the proxy: a name with its subdomains, an address or a network
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    proxy_except: Vec<String>,
    /// Let the proxy resolve names. It must then refuse the addresses that guests may not reach
    #[arg(long)]
    proxy_resolves_names: bool,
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
        if let Some(proxy) = self.proxy()? {
            builder = builder.proxy(proxy);
        }
        if !self.egress.is_empty() {
            builder = builder.grant(EGRESS_GRANT, Grant::egress(Egress::to(&self.egress)?));
        }
        Ok(builder.on_use(|used| {
            report_refusal(used);
            Ok(())
        }))
    }

    fn proxy(&self) -> Result<Option<Proxy>> {
        let url = self.proxy.clone().or_else(|| env::var("ONCEVM_PROXY").ok());
        let Some(url) = url.filter(|url| !url.is_empty()) else {
            let is_plain = self.proxy_except.is_empty() && !self.proxy_resolves_names;
            ensure!(is_plain, "--proxy-except and --proxy-resolves-names need --proxy");
            return Ok(None);
        };
        let proxy = Proxy::new(&url)?.except(&self.proxy_except)?;
        Ok(Some(proxy.resolves_names(self.proxy_resolves_names)))
    }
}

/// Explains the first 100 refused connections and lookups, since a program learns only that they
/// failed.
fn report_refusal(used: &Use) {
    if let (Stage::Refused { reason, .. }, "egress" | "lookup", 1..=100) =
        (used.stage, used.kind, used.number)
        && (used.holder.run.is_some() || used.holder.sandbox.is_some())
    {
        notify(format_args!("refused: {}", reason.escape_debug()));
    } else if let (Stage::Ended { problem: Some(problem), .. }, "egress", 1..=100) =
        (used.stage, used.kind, used.number)
        && problem.starts_with("cannot connect")
    {
        notify(format_args!("{}: {}", used.target.escape_debug(), problem.escape_debug()));
    }
}
