//! The user of a request, and the paths that it names.

use std::path::{Component, Path, PathBuf};

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use oncevm_executor::Sandbox;
use serde::{Deserialize, Serialize};

use crate::e2b::templates::DEFAULT_HOME;
use crate::http::{Problem, basic_pair};

/// `None` is the sandbox's own.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct User(pub(super) Option<String>);

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Problem> {
        let name = basic_pair(&head.headers).map(|[name, _]| String::from_utf8_lossy(&name).into());
        Ok(Self::named(name))
    }
}

impl User {
    pub(super) fn named(name: Option<String>) -> Self {
        Self(name.filter(|name| !name.is_empty()))
    }

    /// E2B's own server is root, and a request's user only owns what it makes.
    pub(super) fn privileged(&self) -> String {
        format!("+{}", self.0.as_deref().unwrap_or_default())
    }

    fn home(&self, sandbox: &Sandbox) -> Result<PathBuf, Problem> {
        Ok(sandbox.home(self.0.as_deref())?)
    }

    /// A relative path starts at the user's home, and an empty one is the template's directory.
    pub(super) fn resolve(&self, sandbox: &Sandbox, path: &str) -> Result<PathBuf, Problem> {
        let in_home = path.strip_prefix('~').filter(|it| it.is_empty() || it.starts_with('/'));
        let whole = match (in_home, sandbox.cwd()) {
            (Some(rest), _) => self.home(sandbox)?.join(rest.trim_start_matches('/')),
            _ if path.starts_with('/') => path.into(),
            (_, Some(cwd)) if path.is_empty() && (cwd != DEFAULT_HOME || self.0.is_none()) => {
                Path::new("/workspace").join(cwd)
            }
            _ => self.home(sandbox)?.join(path),
        };
        let mut clean = PathBuf::new();
        for component in whole.components() {
            match component {
                Component::ParentDir => _ = clean.pop(),
                other => clean.push(other),
            }
        }
        Ok(clean)
    }
}
