//! The `[grants.NAME]` sections.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use oncevm_executor::unstable::Broker;
use oncevm_executor::{Egress, Grant, Secret, Upstream};
use serde::Deserialize;

use crate::Failure;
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
    pub(crate) fn has_secret(&self) -> bool {
        self.headers.as_ref().is_some_and(|headers| !headers.is_empty())
    }

    /// Reads its secrets, whose paths are relative to the file `origin`.
    pub(crate) fn build(&self, name: &str, origin: &Path) -> Result<Grant, Failure> {
        let (kind, mut grant) = match (&self.webhook, &self.upstream, &self.egress) {
            (Some(url), None, None) => ("webhook", Grant::webhook(self.server(url, origin)?)),
            (None, Some(url), None) => ("upstream", Grant::upstream(self.server(url, origin)?)),
            (None, None, Some(hosts)) => {
                let mut private = self.private.iter().flatten();
                let rules = private.try_fold(Egress::to(hosts)?, |it, more| it.private(more))?;
                ("egress", Grant::egress(rules))
            }
            _ => return Err("it needs one of webhook, upstream and egress".into()),
        };
        for (field, is_given, fits) in [
            ("allow", self.allow.is_some(), kind == "upstream"),
            ("url_env", self.url_env.is_some(), kind == "upstream"),
            ("headers", self.headers.is_some(), kind != "egress"),
            ("private", self.private.is_some(), kind == "egress"),
            ("message_bytes", self.message_bytes.is_some(), kind == "webhook"),
        ] {
            if is_given && !fits {
                return Err(format!("{field} does not go with {kind}").into());
            }
        }
        grant = set(grant, self.max_uses, Grant::max_uses);
        grant = set(grant, self.max_bytes, Grant::max_bytes);
        grant = set(grant, self.message_bytes, Grant::message_bytes);
        grant = set(grant, self.timeout_ms, |it, ms| it.timeout(Duration::from_millis(ms.get())));
        Ok(Broker::check(name, &grant).map(|()| grant)?)
    }

    fn server(&self, url: &str, origin: &Path) -> Result<Upstream, Failure> {
        let mut server = Upstream::new(url)?;
        for rule in self.allow.iter().flatten() {
            let (method, path) = rule.trim().split_once(char::is_whitespace).unwrap_or(("", rule));
            server = server.allow(method, path.trim())?;
        }
        for Header { name, prefix, env, file } in self.headers.iter().flatten() {
            let secret = match (env, file) {
                (Some(variable), None) => Secret::env(variable)?,
                (None, Some(path)) => Secret::file(origin.with_file_name(path))?,
                _ => return Err("a header needs one of env and file".into()),
            };
            server = server.header(name, secret.prefix(prefix))?;
        }
        Ok(self.url_env.iter().try_fold(server, |server, name| server.url_env(name))?)
    }
}
