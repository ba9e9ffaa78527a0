//! References to images in registries, and patterns that allow them.

use std::fmt;

use super::Recipe;
use super::base::{Base, is_reference, split_reference};
use crate::digest;

/// An image in a registry, with Docker's defaults filled in, so that two spellings are equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    /// With its host.
    repository: String,
    /// `:TAG` or `@sha256:HEX`.
    version: String,
}

impl Reference {
    /// What marks an image's name as a reference.
    pub const SCHEME: &str = "docker://";

    /// What follows [`Self::SCHEME`], if `name` starts with that.
    pub fn without_scheme(name: &str) -> Option<&str> {
        let (scheme, rest) = name.split_at_checked(Self::SCHEME.len())?;
        scheme.eq_ignore_ascii_case(Self::SCHEME).then_some(rest)
    }

    /// What the store has an image under that a user calls `name`, which may be a reference.
    pub fn stored_name(name: &str) -> String {
        let reference = Self::without_scheme(name).and_then(|it| Self::parse(it).ok());
        reference.map_or_else(|| name.to_lowercase(), |it| it.image_name())
    }

    /// Reads `[docker://][HOST[:PORT]/]NAME[:TAG][@sha256:HEX]`.
    pub fn parse(text: &str) -> Result<Reference, String> {
        let text = Self::without_scheme(text).unwrap_or(text);
        if !is_reference(text) {
            let text: String = text.chars().take(100).collect();
            return Err(format!("{text:?} is not [HOST[:PORT]/]NAME[:TAG][@sha256:HEX]"));
        }
        let (name, tag, digest) = split_reference(text);
        // Beside a digest, a tag is only a comment.
        let version = match digest {
            Some(digest) => format!("@{digest}"),
            None => format!(":{}", tag.unwrap_or("latest")),
        };
        Ok(Reference { repository: qualified(name), version })
    }

    /// Whether `pattern` allows it. That is a reference, or `*`, or ends in `*` in its tag or after a
    /// slash. `NAME:*` also allows digests.
    pub fn matches(&self, pattern: &str) -> Result<bool, String> {
        let pattern = Self::without_scheme(pattern).unwrap_or(pattern);
        let malformed = |_| {
            format!(
                "{pattern:?} is not a reference, or a pattern such as *, python:3.* or HOST/TEAM/*"
            )
        };
        let Some(start) = pattern.strip_suffix('*') else {
            return Ok(*self == Self::parse(pattern).map_err(malformed)?);
        };
        if start.is_empty() {
            return Ok(true);
        }
        // Two parts, so that `docker.io/*` does not get the `library/` of an official image.
        let rest = if start.ends_with('/') { "x/x" } else { "x" };
        let example = Self::parse(&format!("{start}{rest}")).map_err(malformed)?;
        if start.ends_with('/') {
            return Ok(self
                .repository
                .starts_with(&example.repository[..example.repository.len() - 3]));
        }
        let tag = example.version.strip_suffix(rest).ok_or_else(|| malformed(String::new()))?;
        Ok(self.repository == example.repository && (tag == ":" || self.version.starts_with(tag)))
    }

    /// Its image's name in the store. The hash tells apart what the readable part cannot.
    pub fn image_name(&self) -> String {
        let full = self.to_string();
        let short = full.trim_start_matches("docker.io/").trim_start_matches("library/");
        let readable = short.to_lowercase().replace(['/', ':', '@'], "-");
        format!("docker-{readable:.40}-{:.16}", digest::file_name(&full))
    }

    /// Whether `name` has the form of an [`Self::image_name`].
    pub fn is_image_name(name: &str) -> bool {
        let hash = name.strip_prefix("docker-").and_then(|rest| rest.rsplit('-').next());
        hash.is_some_and(|it| it.len() == 16 && it.bytes().all(|c| c.is_ascii_hexdigit()))
    }

    /// The recipe of that image.
    pub fn recipe(&self) -> Recipe {
        let mut recipe = Recipe::for_container(&self.image_name());
        recipe.description = format!("{}{self}", Self::SCHEME);
        recipe.root.from = Some(Base::of_registry(self.to_string()));
        recipe
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", self.repository, self.version)
    }
}

fn qualified(name: &str) -> String {
    let name = name.to_lowercase();
    let path = match name.split_once('/') {
        Some(("docker.io" | "index.docker.io", path)) => path,
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => return name,
        _ => &name,
    };
    format!("docker.io/{}{path}", if path.contains('/') { "" } else { "library/" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_image_have_one_name_and_others_do_not() {
        let name = |text| Reference::parse(text).unwrap().image_name();
        for same in ["DOCKER://python:latest", "docker.io/python", "index.docker.io/library/python"]
        {
            assert_eq!(name(same), name("python"));
        }
        assert_ne!(name("a/b:RC"), name("a/b:rc"));
        assert_ne!(name("a/b-c"), name("a-b/c"));
        Reference::parse(&"a".repeat(200)).unwrap().recipe().check().unwrap();
        for malformed in ["", "docker://", "a b", "-a", "a/../b", "oci:/tmp/x", "a@sha256:0"] {
            assert!(Reference::parse(malformed).is_err(), "{malformed}");
        }
    }

    #[test]
    fn a_pattern_allows_only_what_it_names() {
        let pinned = format!("python:3.13@sha256:{}", "0".repeat(64));
        for (pattern, allowed, refused) in [
            ("python:3.13", "docker.io/library/python:3.13", "python:3.13-slim"),
            ("python", "python:latest", "python:3"),
            ("docker://python:3.*", "python:3.13-slim", &*pinned),
            ("python:*", &pinned, "python-evil:3"),
            ("python:*", "python", "example.com/library/python"),
            ("example.com/team/*", "example.com/team/a/b:1", "example.com/team2/a"),
            ("example.com/*", "example.com/a", "example.com.evil.test/a"),
            ("docker.io/*", "acme/tool", "localhost/tool"),
            ("library/*", "node:22", "acme/node"),
        ] {
            let matches = |text| Reference::parse(text).unwrap().matches(pattern).unwrap();
            assert!(matches(allowed) && !matches(refused), "{pattern}");
        }
        for malformed in ["python*", "*/a", "example.com*", "a:*:*", ""] {
            assert!(Reference::parse("a").unwrap().matches(malformed).is_err(), "{malformed}");
        }
    }
}
