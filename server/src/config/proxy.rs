//! The `[proxy]` section.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use oncevm_executor::{Proxy, Secret};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Definition {
    url: String,
    credentials: Option<Credentials>,
    #[serde(default)]
    except: Vec<String>,
    #[serde(default)]
    resolves_names: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Credentials {
    env: Option<String>,
    file: Option<PathBuf>,
}

impl Definition {
    /// Reads its credentials too. Their path is relative to `config_path`.
    pub(crate) fn build(&self, config_path: &Path) -> Result<Proxy> {
        let proxy =
            Proxy::new(&self.url)?.except(&self.except)?.resolves_names(self.resolves_names);
        let Some(Credentials { env, file }) = &self.credentials else { return Ok(proxy) };
        Ok(proxy.credentials(match (env, file) {
            (Some(variable), None) => Secret::env(variable)?,
            (None, Some(path)) => Secret::file(config_path.with_file_name(path))?,
            _ => bail!("credentials needs one of env and file"),
        })?)
    }
}
