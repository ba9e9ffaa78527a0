//! A recipe's `language.packages`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Where a language's packages come from, and what in the image they must fit.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "ecosystem", rename_all = "lowercase", deny_unknown_fields)]
#[non_exhaustive]
pub enum Ecosystem {
    /// Python wheels, through pip.
    #[non_exhaustive]
    Pypi {
        /// The version of the image's CPython.
        python: String,
        /// The version of the image's C library.
        glibc: String,
    },
    /// Node packages, through npm.
    #[non_exhaustive]
    Npm {
        /// The version of the image's Node.
        node: String,
    },
    /// Ruby gems, through RubyGems.
    #[non_exhaustive]
    Gems {
        /// The version of the image's Ruby.
        ruby: String,
        /// Gems of the image, with their versions, to use where they will do.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        provided: BTreeMap<String, String>,
    },
    /// Go modules, through a module proxy.
    #[non_exhaustive]
    Go {
        /// The version of the image's Go.
        go: String,
    },
}

impl Ecosystem {
    pub(crate) fn check(&self) -> Result<(), String> {
        let versions = match self {
            Self::Pypi { python, glibc } => vec![("python", python, 3), ("glibc", glibc, 2)],
            Self::Npm { node } => vec![("node", node, 3)],
            Self::Gems { ruby, .. } => vec![("ruby", ruby, 3)],
            Self::Go { go } => vec![("go", go, 3)],
        };
        for (field, version, count) in versions {
            if version.split('.').count() != count || numbers(version).len() != count {
                let rule = format!("a version of {count} numbers with dots between them");
                return Err(format!("language.packages.{field}: {version:?} must be {rule}"));
            }
        }
        Ok(())
    }
}

/// The numbers that a dotted version begins with.
pub(super) fn numbers(version: &str) -> Vec<u8> {
    version.split('.').map_while(|part| part.parse().ok()).collect()
}
