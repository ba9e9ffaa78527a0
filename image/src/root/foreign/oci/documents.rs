//! The parts of OCI's and Docker's JSON documents that a build needs.

use std::collections::BTreeMap;
use std::{fmt, io};

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use super::checksum::Digest;
use crate::recipe::{Container, MAX_ENV_BYTES};
use crate::root::foreign::input::invalid;

#[derive(Deserialize)]
pub(super) struct Index {
    #[serde(deserialize_with = "or_empty")]
    pub(super) manifests: Vec<Descriptor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Descriptor {
    #[serde(default)]
    media_type: String,
    pub(super) digest: Digest,
    pub(super) size: u64,
    pub(super) platform: Option<Platform>,
    #[serde(default, deserialize_with = "or_empty")]
    annotations: BTreeMap<String, String>,
}

impl Descriptor {
    pub(super) fn is_index(&self) -> bool {
        self.is("image.index.v1+json", "distribution.manifest.list.v2+json")
    }

    pub(super) fn is_manifest(&self) -> bool {
        self.is("image.manifest.v1+json", "distribution.manifest.v2+json")
    }

    /// Whether it is about another image, as provenance and signatures are.
    pub(super) fn is_attestation(&self) -> bool {
        let keys = ["io.containerd.manifest.subject", "vnd.docker.reference.digest"];
        keys.iter().any(|key| self.annotations.contains_key(*key))
            || self.platform.as_ref().is_some_and(|platform| platform.os == "unknown")
    }

    pub(super) fn is_config(&self) -> bool {
        self.is("image.config.v1+json", "container.image.v1+json")
    }

    /// Fails for a layer that is not a tar file, such as an encrypted one.
    pub(super) fn check_is_layer(&self) -> io::Result<()> {
        let suffixes = [".tar", ".tar+gzip", ".tar+zstd", ".tar.gzip", ".tar.zstd"];
        if suffixes.iter().any(|suffix| self.media_type.ends_with(suffix)) {
            return Ok(());
        }
        Err(invalid(format!("a layer has the unknown media type {:?}", self.media_type)))
    }

    pub(super) fn tags(&self) -> Vec<String> {
        let keys = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
        keys.iter().filter_map(|key| self.annotations.get(*key).cloned()).collect()
    }

    fn is(&self, in_oci: &str, in_docker: &str) -> bool {
        self.media_type.strip_prefix("application/vnd.oci.") == Some(in_oci)
            || self.media_type.strip_prefix("application/vnd.docker.") == Some(in_docker)
    }
}

#[derive(Deserialize)]
pub(super) struct Platform {
    os: String,
    architecture: String,
    #[serde(default, deserialize_with = "or_empty")]
    variant: String,
}

impl Platform {
    pub(super) fn is_linux_amd64(&self) -> bool {
        self.os == "linux" && self.architecture == "amd64"
    }

    /// Whether it runs on any x86-64 processor.
    pub(super) fn is_baseline(&self) -> bool {
        matches!(self.variant.as_str(), "" | "v1")
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.os, self.architecture)
    }
}

#[derive(Deserialize)]
pub(super) struct Manifest {
    pub(super) config: Descriptor,
    #[serde(default, deserialize_with = "or_empty")]
    pub(super) layers: Vec<Descriptor>,
}

/// One image in the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Saved {
    pub(super) config: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub(super) repo_tags: Vec<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub(super) layers: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct Config {
    #[serde(flatten)]
    pub(super) platform: Platform,
    pub(super) rootfs: Rootfs,
    #[serde(default, deserialize_with = "or_empty")]
    config: Execution,
}

#[derive(Deserialize)]
pub(super) struct Rootfs {
    #[serde(rename = "type")]
    pub(super) kind: String,
    /// The digests of the layers without their compression.
    #[serde(default, deserialize_with = "or_empty")]
    pub(super) diff_ids: Vec<Digest>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Execution {
    #[serde(deserialize_with = "or_empty")]
    user: String,
    #[serde(deserialize_with = "or_empty")]
    env: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    working_dir: String,
    #[serde(deserialize_with = "or_empty")]
    entrypoint: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    cmd: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    shell: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    on_build: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_empty")]
    exposed_ports: BTreeMap<String, IgnoredAny>,
    #[serde(deserialize_with = "or_empty")]
    volumes: BTreeMap<String, IgnoredAny>,
    #[serde(deserialize_with = "or_empty")]
    stop_signal: String,
}

impl Config {
    pub(super) fn container(&self) -> io::Result<Container> {
        let (config, env) = (&self.config, &self.config.env);
        if env.iter().map(String::len).sum::<usize>() > MAX_ENV_BYTES {
            return Err(invalid("its Env is larger than 32 KiB"));
        }
        let split = |entry: &String| match entry.split_once('=') {
            Some((name, value)) if !name.is_empty() && !entry.contains('\0') => {
                Ok((name.to_owned(), value.to_owned()))
            }
            _ => Err(invalid(format!("its Env has {entry:?}, which is not NAME=value"))),
        };
        Ok(Container {
            user: config.user.clone(),
            working_dir: config.working_dir.clone(),
            entrypoint: config.entrypoint.clone(),
            cmd: config.cmd.clone(),
            interpreters: BTreeMap::new(),
            shell: config.shell.clone(),
            on_build: config.on_build.clone(),
            labels: config.labels.clone(),
            exposed_ports: config.exposed_ports.keys().cloned().collect(),
            volumes: config.volumes.keys().cloned().collect(),
            stop_signal: config.stop_signal.clone(),
            env: env.iter().map(split).collect::<Result<_, _>>()?,
        })
    }
}

/// Go writes an empty list or map as `null`.
fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
