//! The service's TOML file. Every error names its line.

mod executor;
mod grants;
mod proxy;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::Display;
use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZero;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use oncevm_executor::Builder;
use oncevm_executor::unstable::as_utf8;
use serde::Deserialize;
use toml::Spanned;

use crate::tokens::TokenHash;
use crate::util::read_file;

const FORMAT: u32 = 1;
const MAX_FILE_BYTES: u64 = 16 << 20;

/// The service's configuration. `docs/serving.md` lists the settings.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(rename = "format")]
    _format: Option<u32>,
    pub(crate) listen: Address,
    pub(crate) metrics_token_sha256: Option<TokenHash>,
    pub(crate) http: Http,
    pub(crate) tls: Option<Tls>,
    pub(crate) drain: Drain,
    pub(crate) executor: ExecutorSection,
    pub(crate) pools: BTreeMap<Spanned<String>, usize>,
    ceilings: CeilingOverrides,
    pub(crate) audit: Option<Audit>,
    pub(crate) request_log: Option<RequestLogSection>,
    pub(crate) e2b: E2b,
    pub(crate) tenants: BTreeMap<Spanned<String>, Tenant>,
    grants: BTreeMap<Spanned<String>, grants::Definition>,
    proxy: Option<Spanned<proxy::Definition>>,
    #[serde(skip)]
    source: Source,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Address(pub(super) SocketAddr);

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Http {
    pub(crate) max_connections: Option<NonZero<usize>>,
    pub(crate) buffer_mib: NonZero<u32>,
    client_timeout_ms: NonZero<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tls {
    pub(crate) certificate: PathBuf,
    pub(crate) key: PathBuf,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Drain {
    pub(crate) delay_ms: u64,
    pub(crate) timeout_ms: u64,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ExecutorSection {
    pub(crate) max_running: Option<NonZero<usize>>,
    max_queued: Option<usize>,
    queue_timeout_ms: Option<u64>,
    memory_mib: Option<NonZero<u64>>,
    warm_on_use: Option<usize>,
    waiting_memory_kib: Option<u64>,
    program_cache_mib: Option<u32>,
    pub(crate) max_sandboxes: Option<usize>,
    pub(crate) max_grant_connections: Option<usize>,
    share_snapshots: Option<bool>,
    pub(crate) max_tenant_snapshots: Option<NonZero<usize>>,
    renew_snapshots_after_ms: Option<NonZero<u64>>,
    keep_saved_for_ms: Option<NonZero<u64>>,
    allow_packages: Option<bool>,
    #[serde(default)]
    allow_registry_images: Vec<String>,
    name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct CeilingOverrides {
    code_bytes: Option<u64>,
    request_bytes: Option<u64>,
    time_ms: Option<NonZero<u64>>,
    output_bytes: Option<u64>,
    result_bytes: Option<u64>,
    files: Option<u64>,
    cases: Option<u64>,
    changes: Option<u64>,
    changes_bytes: Option<u64>,
    lifetime_ms: Option<NonZero<u64>>,
    memory_mib: Option<u64>,
    vcpus: Option<u64>,
    disk_mib: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Audit {
    pub(crate) path: PathBuf,
    #[serde(default)]
    pub(crate) hash_only: bool,
    #[serde(default)]
    pub(crate) sync: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RequestLogSection {
    path: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct E2b {
    pub(crate) domain: Option<String>,
    public_ports: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tenant {
    pub(crate) token_sha256: Spanned<Vec<TokenHash>>,
    max_running: Option<NonZero<usize>>,
    max_sandboxes: Option<usize>,
    disk_mib: Option<u64>,
    volumes_mib: Option<u64>,
    max_saved: Option<usize>,
    saved_mib: Option<u64>,
    program_cache_mib: Option<u64>,
    allow_packages: Option<bool>,
    #[serde(default)]
    allow_builds: bool,
    #[serde(default)]
    grants: Vec<Spanned<String>>,
    pub(crate) images: Option<Vec<Spanned<String>>>,
    pub(crate) audit_mib: Option<NonZero<u32>>,
    runs_per_second: Option<Rate>,
    burst: Option<Spanned<NonZero<u32>>>,
    #[serde(default)]
    ceilings: CeilingOverrides,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
struct Rate(f64);

/// The file that a configuration came from, for error messages.
#[derive(Default)]
struct Source {
    path: PathBuf,
    text: String,
    is_file: bool,
}

impl Config {
    /// Reads and validates a file.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = read_file(path, MAX_FILE_BYTES)?;
        let text = as_utf8(&bytes).ok().and_then(|it| String::from_utf8(it.into()).ok());
        let text = text.with_context(|| format!("{} is not UTF-8 text", path.display()))?;
        let mut config = Self::from_source(Source { path: path.into(), text, is_file: true })?;
        // A path in the file is relative to the file.
        let tls = config.tls.iter_mut().flat_map(|tls| [&mut tls.certificate, &mut tls.key]);
        let audit = config.audit.iter_mut().map(|audit| &mut audit.path);
        let requests = config.request_log.iter_mut().filter(|it| it.file().is_some());
        for file in tls.chain(audit).chain(requests.map(|it| &mut it.path)) {
            *file = path.with_file_name(&file);
        }
        Ok(config)
    }

    /// What its file says now.
    pub(crate) fn read_again(&self) -> Result<Self> {
        let Source { path, text, is_file } = &self.source;
        if *is_file { Self::read(path) } else { Self::parse(text) }
    }

    /// The settings that `other` changes, and that a running service cannot follow.
    pub(crate) fn differences_that_need_a_restart(&self, other: &Self) -> Vec<String> {
        let [ours, theirs] = [self, other].map(|config| {
            let mut file: toml::Table = toml::from_str(&config.source.text).unwrap_or_default();
            let mut fixed = BTreeMap::from_iter(file.remove_entry("listen"));
            for section in ["http", "executor", "audit"] {
                let values =
                    file.get(section).and_then(toml::Value::as_table).into_iter().flatten();
                fixed
                    .extend(values.map(|(key, value)| (format!("{section}.{key}"), value.clone())));
            }
            fixed.remove("executor.allow_packages");
            fixed.remove("executor.allow_registry_images");
            fixed
        });
        let names: BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
        names.into_iter().filter(|name| ours.get(*name) != theirs.get(*name)).cloned().collect()
    }

    /// Parses and validates TOML text.
    pub fn parse(text: &str) -> Result<Self> {
        Self::from_source(Source {
            path: "configuration".into(),
            text: text.into(),
            is_file: false,
        })
    }

    fn from_source(source: Source) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: Spanned<u32>,
        }
        // Check the format first, or a newer one would be reported as unknown fields.
        if let Ok(Header { format }) = toml::from_str(&source.text)
            && *format.get_ref() != FORMAT
        {
            let problem = format!("this oncevm reads format {FORMAT} only");
            return Err(source.error(format.span(), problem));
        }
        // Keep only the message: the error quotes the line, which might have a pasted token.
        let config: Self = toml::from_str(&source.text).map_err(|error| {
            source.error(error.span().unwrap_or_default(), without_values(error.message()))
        })?;
        let config = Self { source, ..config };
        config.check_tenants()?;
        config.check_grant_names()?;
        Ok(config)
    }

    fn check_grant_names(&self) -> Result<()> {
        let key = |name: &Spanned<String>| name.get_ref().to_lowercase();
        let mut defined = HashSet::new();
        if let Some(name) = self.grants.keys().find(|name| !defined.insert(key(name))) {
            let problem = "two grants' names differ only in letter case";
            return Err(self.source.error(name.span(), problem));
        }
        let mut given = self.tenants.values().flat_map(|tenant| &tenant.grants);
        if let Some(name) = given.find(|name| !defined.contains(&key(name))) {
            let problem = format!("no grant is named {:?}", name.get_ref());
            return Err(self.source.error(name.span(), problem));
        }
        Ok(())
    }

    pub(crate) fn tenant(&self, name: &str) -> Option<&Tenant> {
        self.tenants.get(name)
    }

    pub(crate) fn allows_builds(&self, tenant: &str) -> bool {
        self.tenant(tenant).map_or(self.tenants.is_empty(), |it| it.allow_builds)
    }

    /// Whether a sandbox's ports, by their own host names, may be open to all who know these.
    pub(crate) fn allows_public_ports(&self) -> bool {
        self.e2b.public_ports.unwrap_or(self.tenants.is_empty())
    }

    /// The names of the grants of egress that a tenant may use.
    pub(crate) fn egress_grants(&self, tenant: &str) -> Vec<String> {
        let is_allowed = |name: &String| match self.tenant(tenant) {
            Some(tenant) => tenant.grants.iter().any(|it| it.get_ref().eq_ignore_ascii_case(name)),
            None => self.tenants.is_empty(),
        };
        let egress = self.grants.iter().filter(|(_, definition)| definition.is_egress());
        egress.map(|(name, _)| name.get_ref().clone()).filter(is_allowed).collect()
    }

    pub(crate) fn has_grants(&self) -> bool {
        !self.grants.is_empty()
    }

    /// Without tokens, every user of the host can call the service.
    pub(crate) fn check_secrets_need_tokens(&self) -> Result<()> {
        match self.grants.iter().find(|(_, definition)| definition.has_secret()) {
            Some((name, _)) if self.tenants.is_empty() => {
                let problem = format!(
                    "grant {:?} has a secret, which every user of this host could use without \
                     tokens. Add a tenant that has it in its grants (`oncevm token` shows how)",
                    name.get_ref()
                );
                Err(self.source.error(name.span(), problem))
            }
            _ => Ok(()),
        }
    }

    /// Adds the grants that `is_wanted` selects to `builder`, with the proxy, and reads their secrets.
    pub fn define_grants(
        &self,
        mut builder: Builder,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Builder> {
        if let Some(section) = &self.proxy {
            let proxy = section.get_ref().build(&self.source.path);
            let context = || format!("{}: proxy", self.source.location(section.span()));
            builder = builder.proxy(proxy.with_context(context)?);
        }
        let mut wanted = self.grants.iter().filter(|(name, _)| is_wanted(name.get_ref()));
        wanted.try_fold(builder, |builder, (name, definition)| {
            let (span, name) = (name.span(), name.get_ref());
            let grant = definition.build(name, &self.source.path);
            let context = || format!("{}: grant {name:?}", self.source.location(span));
            Ok(builder.grant(name, grant.with_context(context)?))
        })
    }

    fn check_tenants(&self) -> Result<()> {
        let mut hashes: HashSet<_> = self.metrics_token_sha256.iter().collect();
        for (name, Tenant { token_sha256: tokens, runs_per_second, burst, .. }) in &self.tenants {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.@".contains(c);
            if !(1..=64).contains(&name.get_ref().len()) || !name.get_ref().chars().all(is_allowed)
            {
                let problem = "a tenant's name is 1 to 64 letters, digits and \"-_.@\"";
                return Err(self.source.error(name.span(), problem));
            }
            if !tokens.get_ref().iter().all(|hash| hashes.insert(hash)) {
                return Err(self.source.error(tokens.span(), "this token is listed twice"));
            }
            if let (Some(burst), None) = (burst, runs_per_second) {
                return Err(self.source.error(burst.span(), "burst needs runs_per_second"));
            }
        }
        Ok(())
    }
}

impl Source {
    fn error(&self, span: Range<usize>, problem: impl Display) -> Error {
        anyhow!("{}: {problem}", self.location(span))
    }

    fn location(&self, span: Range<usize>) -> String {
        let line = self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1;
        format!("{}: line {line}", self.path.display())
    }
}

/// Removes the value from a message such as `invalid type: string "...", expected a sequence`.
fn without_values(message: &str) -> String {
    match (message.split_once("string \""), message.rsplit_once("\", expected")) {
        (Some((before, _)), Some((_, after))) => format!("{before}string, expected{after}"),
        _ => message.into(),
    }
}

/// Resolves `HOST:PORT` to an address to listen on.
pub fn resolve_address(text: &str) -> Result<SocketAddr, String> {
    let found = text.trim().to_socket_addrs().map(|addresses| addresses.min());
    let problem = format!("{text:?} is not an address such as 127.0.0.1:7878");
    found.map_err(|error| format!("{problem}: {error}"))?.ok_or(problem)
}

impl RequestLogSection {
    /// `None` for standard output.
    pub(crate) fn file(&self) -> Option<&Path> {
        Some(self.path.as_path()).filter(|path| *path != "-")
    }
}

impl Http {
    pub(crate) fn client_timeout(&self) -> Duration {
        Duration::from_millis(self.client_timeout_ms.get().into())
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        resolve_address(&text).map(Self)
    }
}

impl TryFrom<f64> for Rate {
    type Error = &'static str;

    fn try_from(rate: f64) -> Result<Self, Self::Error> {
        let is_valid = (1e-6..=1e6).contains(&rate);
        if is_valid { Ok(Self(rate)) } else { Err("a rate is from 0.000001 to 1000000") }
    }
}

impl Default for Address {
    fn default() -> Self {
        Self(([127, 0, 0, 1], 7878).into())
    }
}

impl Default for Http {
    fn default() -> Self {
        Self {
            max_connections: None,
            buffer_mib: const { NonZero::new(512).unwrap() },
            client_timeout_ms: const { NonZero::new(30_000).unwrap() },
        }
    }
}

impl Default for Drain {
    fn default() -> Self {
        Self { delay_ms: 0, timeout_ms: 120_000 }
    }
}

#[cfg(test)]
mod tests;
