//! The `[grants.NAME]` sections.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use oncevm_executor::unstable::Broker;
use oncevm_executor::{Egress, Grant, Secret, Upstream};
use serde::Deserialize;

use crate::util::set;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Definition {
    webhook: Option<String>,
    upstream: Option<String>,
    egress: Option<Vec<String>>,
    allow: Option<Vec<String>>,
    headers: Option<Vec<Header>>,
    url_env: Option<String>,
    private: Option<Vec<String>>,
    max_uses: Option<u64>,
    max_bytes: Option<u64>,
    message_bytes: Option<u64>,
    timeout_ms: Option<NonZero<u64>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    name: String,
    #[serde(default)]
    prefix: String,
    env: Option<String>,
    file: Option<PathBuf>,
}

impl Definition {
    pub(crate) fn is_egress(&self) -> bool {
        self.egress.is_some()
    }

    pub(crate) fn has_secret(&self) -> bool {
        self.headers.as_ref().is_some_and(|headers| !headers.is_empty())
    }

    /// Reads its secrets too. Their paths are relative to `config_path`.
    pub(crate) fn build(&self, name: &str, config_path: &Path) -> Result<Grant> {
        let (kind, mut grant) = match (&self.webhook, &self.upstream, &self.egress) {
            (Some(url), None, None) => ("webhook", Grant::webhook(self.server(url, config_path)?)),
            (None, Some(url), None) => {
                ("upstream", Grant::upstream(self.server(url, config_path)?))
            }
            (None, None, Some(hosts)) => {
                let mut private = self.private.iter().flatten();
                let rules = private.try_fold(Egress::to(hosts)?, |it, more| it.private(more))?;
                ("egress", Grant::egress(rules))
            }
            _ => bail!("it needs one of webhook, upstream and egress"),
        };
        for (field, is_given, applies) in [
            ("allow", self.allow.is_some(), kind == "upstream"),
            ("url_env", self.url_env.is_some(), kind == "upstream"),
            ("headers", self.headers.is_some(), kind != "egress"),
            ("private", self.private.is_some(), kind == "egress"),
            ("message_bytes", self.message_bytes.is_some(), kind == "webhook"),
        ] {
            ensure!(applies || !is_given, "{field} does not apply to {kind}");
        }
        grant = set(grant, self.max_uses, Grant::max_uses);
        grant = set(grant, self.max_bytes, Grant::max_bytes);
        grant = set(grant, self.message_bytes, Grant::message_bytes);
        grant = set(grant, self.timeout_ms, |it, ms| it.timeout(Duration::from_millis(ms.get())));
        Broker::check(name, &grant)?;
        Ok(grant)
    }

    fn server(&self, url: &str, config_path: &Path) -> Result<Upstream> {
        let mut server = Upstream::new(url)?;
        for rule in self.allow.iter().flatten() {
            let (method, path) = rule.trim().split_once(char::is_whitespace).unwrap_or(("", rule));
            server = server.allow(method, path.trim())?;
        }
        for Header { name, prefix, env, file } in self.headers.iter().flatten() {
            let secret = match (env, file) {
                (Some(variable), None) => Secret::env(variable)?,
                (None, Some(path)) => Secret::file(config_path.with_file_name(path))?,
                _ => bail!("a header needs one of env and file"),
            };
            server = server.header(name, secret.prefix(prefix))?;
        }
        if let Some(name) = &self.url_env {
            server = server.url_env(name)?;
        }
        Ok(server)
    }
}
