//! `root.from`: a base for the root disk other than Debian's packages.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Base {
    #[serde(skip_serializing_if = "Option::is_none")]
    folder: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tar: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    oci: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    registry: Option<String>,
    /// The digest of the layers of a build from a Dockerfile.
    #[serde(skip_serializing_if = "Option::is_none")]
    layers: Option<String>,
    /// Chooses among the images of `oci`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) tag: Option<String>,
    /// The recipe's directory. It is never stored, so an image's digest is the same anywhere.
    #[serde(skip)]
    pub(crate) recipe_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BaseKind {
    Directory,
    Tar,
    Oci,
    Registry,
    Layers,
}

impl Base {
    pub(crate) fn of_registry(reference: String) -> Base {
        Base { registry: Some(reference), recipe_dir: Some(PathBuf::new()), ..Base::default() }
    }

    pub(crate) fn of_layers(digest: String) -> Base {
        Base { layers: Some(digest), ..Base::default() }
    }

    /// Checks that exactly one source is set, and returns its kind and its path or reference.
    pub(crate) fn checked(&self) -> Result<(BaseKind, &str), String> {
        let fields = [
            (BaseKind::Directory, "folder", &self.folder),
            (BaseKind::Tar, "tar", &self.tar),
            (BaseKind::Oci, "oci", &self.oci),
            (BaseKind::Registry, "registry", &self.registry),
            (BaseKind::Layers, "layers", &self.layers),
        ];
        let mut given = fields
            .iter()
            .filter_map(|(kind, field, value)| value.as_deref().map(|value| (*kind, field, value)));
        let (Some((kind, field, value)), None) = (given.next(), given.next()) else {
            return Err("root.from needs exactly one of folder, tar, oci and registry".into());
        };
        if self.tag.is_some() && kind != BaseKind::Oci {
            return Err("root.from.tag needs root.from.oci".into());
        }
        let (is_valid, rule) = match kind {
            BaseKind::Registry => {
                (is_reference(value), "[HOST[:PORT]/]NAME[:TAG][@sha256:HEX], with no transport")
            }
            BaseKind::Layers => (true, ""),
            _ => (
                !value.is_empty() && !value.starts_with('/') && !value.contains('\0'),
                "a path, relative to the recipe",
            ),
        };
        if !is_valid {
            return Err(format!("root.from.{field}: {value:?} must be {rule}"));
        }
        Ok((kind, value))
    }
}

/// A reference's name, tag and digest. A colon before a slash starts a port, not a tag.
pub(crate) fn split_reference(reference: &str) -> (&str, Option<&str>, Option<&str>) {
    let (rest, digest) = reference.split_once('@').map_or((reference, None), |(a, b)| (a, Some(b)));
    match rest.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, Some(tag), digest),
        _ => (rest, None, digest),
    }
}

pub(super) fn is_reference(reference: &str) -> bool {
    let is_word = |text: &str| {
        text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let is_host = |text: &str| match text.split_once(':') {
        Some((host, port)) => is_word(host) && port.parse::<u16>().is_ok(),
        None => is_word(text),
    };
    let is_digest = |text: &str| {
        let hex = text.strip_prefix("sha256:").unwrap_or_default();
        hex.len() == 64 && hex.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
    };
    let (name, tag, digest) = split_reference(reference);
    let (host, path) = name.split_once('/').map_or((None, name), |(a, b)| (Some(a), b));
    reference.len() <= 512
        && host.is_none_or(is_host)
        && path.split('/').all(is_word)
        && tag.is_none_or(is_word)
        && digest.is_none_or(is_digest)
}
