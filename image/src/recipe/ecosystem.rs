//! A recipe's `language.packages`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A language's package ecosystem, and the runtime versions that packages must support.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "ecosystem", rename_all = "lowercase", deny_unknown_fields)]
pub(crate) enum Ecosystem {
    /// Python wheels, through pip.
    Pypi {
        /// The version of the image's CPython.
        python: String,
        /// The version of the image's C library.
        glibc: String,
    },
    /// Node packages, through npm.
    Npm {
        /// The version of the image's Node.
        node: String,
    },
    /// Ruby gems, through RubyGems.
    Gems {
        /// The version of the image's Ruby.
        ruby: String,
        /// Gems in the image, with their versions. They are used when they satisfy a requirement.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        provided: BTreeMap<String, String>,
    },
    /// Go modules, through a module proxy.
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
            if version.split('.').count() != count || version_numbers(version).len() != count {
                let rule = format!("a version of {count} numbers with dots between them");
                return Err(format!("language.packages.{field}: {version:?} must be {rule}"));
            }
        }
        Ok(())
    }
}

/// The numbers that a dotted version begins with.
pub(crate) fn version_numbers(version: &str) -> Vec<u8> {
    version.split('.').map_while(|part| part.parse().ok()).collect()
}
