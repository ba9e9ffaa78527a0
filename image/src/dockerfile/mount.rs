//! The value of `RUN --mount`.

use serde::Serialize;

/// What a command has at a path while it runs. None of it becomes part of the image.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Mount {
    pub(crate) kind: MountKind,
    /// Empty for a secret that is only a variable.
    pub(crate) target: String,
    /// A path in the context or in the stage `from`, for a bind mount or as a cache's first content.
    pub(crate) source: String,
    /// As written. Planning turns it into `stage`.
    #[serde(skip)]
    pub(super) from: Option<String>,
    #[serde(skip)]
    pub(crate) stage: Option<usize>,
    /// Names a cache or a secret.
    pub(crate) id: String,
    pub(crate) is_writable: bool,
    pub(crate) owner: [u32; 2],
    pub(crate) mode: u32,
    pub(crate) size_bytes: Option<u64>,
    pub(crate) is_required: bool,
    /// The variable that holds a secret.
    pub(crate) variable: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) enum MountKind {
    Bind,
    Cache,
    Tmpfs,
    Secret,
}

pub(super) const NO_SSH: &str =
    "--mount=type=ssh is not supported: give a key or a token with --mount=type=secret";

/// Each field's name in lower case, and its value. A name alone stands for `true`.
pub(super) fn fields(text: &str) -> impl Iterator<Item = (String, &str)> {
    let fields = text.split(',').map(|field| field.split_once('=').unwrap_or((field, "true")));
    fields.map(|(name, value)| (name.to_ascii_lowercase(), value))
}

impl Mount {
    pub(super) fn parse(
        text: &str,
        expand: impl Fn(&str) -> Result<String, String>,
    ) -> Result<Mount, String> {
        let kind = fields(text).filter(|(name, _)| name == "type").last();
        let (kind, mode) = match &*expand(kind.map_or("bind", |it| it.1))?.to_ascii_lowercase() {
            "bind" => (MountKind::Bind, 0),
            "cache" => (MountKind::Cache, 0o755),
            "tmpfs" => (MountKind::Tmpfs, 0),
            "secret" => (MountKind::Secret, 0o400),
            "ssh" => return Err(NO_SSH.into()),
            other => return Err(format!("--mount has the unknown type {other:?}")),
        };
        let (target, source, id, from, stage, owner, size_bytes, variable) = Default::default();
        let is_writable = matches!(kind, MountKind::Cache | MountKind::Tmpfs);
        let mut mount = Mount {
            kind,
            target,
            source,
            from,
            stage,
            id,
            is_writable,
            owner,
            mode,
            size_bytes,
            is_required: false,
            variable,
        };
        for (name, value) in fields(text) {
            let value = expand(value)?;
            mount.set(&name, &value).ok_or_else(|| {
                format!("--mount={text}: a mount of this type cannot have {name}={value}")
            })?;
        }
        mount.complete().map_err(|missing| format!("--mount={text} needs {missing}"))
    }

    fn set(&mut self, name: &str, value: &str) -> Option<()> {
        use MountKind::{Bind, Cache, Secret, Tmpfs};
        match (name, self.kind) {
            ("type", _) => {}
            ("target" | "dst" | "destination", _) => self.target = value.into(),
            ("id", _) | ("source" | "src", Secret) => self.id = value.into(),
            ("source" | "src", _) => self.source = value.into(),
            ("from", Bind | Cache) => self.from = Some(value.into()),
            ("readonly" | "ro", _) => self.is_writable = !boolean(value)?,
            ("readwrite" | "rw", _) => self.is_writable = boolean(value)?,
            // Each command has a copy of its own, which satisfies all three.
            ("sharing", Cache) if ["shared", "private", "locked"].contains(&value) => {}
            ("uid", Cache | Secret) => self.owner[0] = value.parse().ok()?,
            ("gid", Cache | Secret) => self.owner[1] = value.parse().ok()?,
            ("mode", Cache | Secret) => self.mode = u32::from_str_radix(value, 8).ok()? & 0o7777,
            ("size", Tmpfs) => self.size_bytes = Some(size(value)?),
            ("required", Secret) => self.is_required = boolean(value)?,
            ("env", Secret) => self.variable = Some(value.into()),
            _ => return None,
        }
        Some(())
    }

    fn complete(mut self) -> Result<Mount, &'static str> {
        let last_part = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
        match (self.kind, self.id.is_empty(), self.target.is_empty()) {
            (MountKind::Secret, true, true) => return Err("an id"),
            (MountKind::Secret, true, false) => self.id = last_part(&self.target),
            (MountKind::Secret, false, true) if self.variable.is_none() => {
                self.target = format!("/run/secrets/{}", last_part(&self.id));
            }
            (MountKind::Secret, ..) => {}
            (MountKind::Bind, _, true) => self.target = ".".into(),
            (_, _, true) => return Err("a target"),
            (MountKind::Cache, true, _) => self.id = self.target.trim_end_matches('/').into(),
            _ => {}
        }
        Ok(self)
    }
}

pub(super) fn boolean(text: &str) -> Option<bool> {
    match &*text.to_ascii_lowercase() {
        "true" | "t" | "1" => Some(true),
        "false" | "f" | "0" => Some(false),
        _ => None,
    }
}

/// Reads a size such as `4096`, `64m` or `1GiB`. Units are powers of 1,024.
fn size(text: &str) -> Option<u64> {
    let text = text.to_ascii_lowercase();
    let text = text.trim_end_matches('b').trim_end_matches('i');
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = ["", "k", "m", "g", "t"].iter().position(|it| *it == unit)?;
    let bytes = number.trim().parse::<f64>().ok()? * (1u64 << (10 * power)) as f64;
    (bytes >= 0.0).then_some(bytes as u64)
}
