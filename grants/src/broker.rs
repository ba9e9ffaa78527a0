//! An executor's grants.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use crate::grant::Kind;
use crate::network::System;
use crate::routes::variables;
use crate::{Grant, GrantError, Holder, Network, Proxy, Stage, Use};

type Recorder = Arc<dyn Fn(&Use<'_>) -> io::Result<()> + Send + Sync>;

/// What every gateway of an executor shares.
pub struct Broker {
    /// By name, in lower case.
    pub grants: BTreeMap<String, Grant>,
    /// How servers are reached.
    pub network: Arc<dyn Network>,
    /// The proxy through which they are reached, if any.
    pub proxy: Option<Arc<Proxy>>,
    /// Called at every stage of every use. If it fails, the use is not allowed.
    pub recorder: Recorder,
}

impl Default for Broker {
    fn default() -> Self {
        Self {
            grants: BTreeMap::new(),
            network: Arc::new(System),
            proxy: None,
            recorder: Arc::new(|_| Ok(())),
        }
    }
}

impl Broker {
    /// Refuses a grant that no guest could use.
    pub fn check(name: &str, grant: &Grant) -> Result<(), GrantError> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let problem = match &grant.kind {
            _ if name.len() > 64
                || !name.starts_with(|c: char| c.is_ascii_alphanumeric())
                || !name.chars().all(is_plain) =>
            {
                "a grant's name is a letter or a digit, and up to 63 more of those and \"-_.\""
            }
            Kind::Upstream(server) if server.rules.is_empty() => "it allows no request",
            Kind::Upstream(server) if server.url.path.contains('?') => "its URL has a query",
            _ => return Ok(()),
        };
        Err(GrantError::new(problem))
    }

    /// The variables that programs with these grants get.
    pub fn environment(&self, names: &[String]) -> Vec<(String, String)> {
        let named = self.grants.iter().filter(|(name, _)| names.contains(name));
        named.flat_map(|(name, grant)| variables(name, &grant.kind)).collect()
    }

    /// The names, with the rules of those that are egress. The form may change in any release.
    pub fn describe(&self, names: &[String]) -> String {
        let describe = |name| match self.grants.get(name).map(|grant| &grant.kind) {
            Some(Kind::Egress(rules)) => format!("{name} {rules:?}\n"),
            _ => format!("{name}\n"),
        };
        names.iter().map(describe).collect()
    }

    /// Records that a request has asked for a grant that it cannot have.
    pub fn refuse(&self, tenant: &str, name: &str, reason: &str) {
        let holder = &Holder { tenant: tenant.into(), ..Holder::default() };
        let kind = self.grants.get(name).map_or("unknown", Grant::kind);
        let stage = Stage::Refused { reason };
        let _ = (self.recorder)(&Use { holder, number: 1, kind, grant: None, target: name, stage });
    }
}
