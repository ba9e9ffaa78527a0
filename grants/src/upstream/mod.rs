//! An operator's server, to which the host adds a credential.

mod path;

use crate::http::{Failure, Url, is_token};
use crate::{GrantError, Secret};

/// A server that the operator trusts with a secret.
#[derive(Clone, Debug)]
#[must_use]
pub struct Upstream {
    pub(crate) url: Url,
    /// Methods and paths.
    pub(crate) rules: Vec<(String, String)>,
    pub(crate) url_env: Option<String>,
    pub(crate) headers: Vec<(String, Secret)>,
}

impl Upstream {
    /// An `http` or `https` URL, to which the guest's paths are added. It allows no request yet.
    pub fn new(url: &str) -> Result<Self, GrantError> {
        // It is not quoted, since it may hold a password.
        let problem = "the URL must be http:// or https://, with no user, password or fragment";
        let url = Url::parse(url.trim()).ok_or_else(|| GrantError::new(problem))?;
        Ok(Self { url, rules: Vec::new(), url_env: None, headers: Vec::new() })
    }

    /// Allows a method, or `*` for any, on a path below the URL. A final `*` matches any suffix.
    pub fn allow(mut self, method: &str, path: &str) -> Result<Self, GrantError> {
        let fixed = path.strip_suffix('*').unwrap_or(path);
        let is_path =
            fixed.starts_with('/') && !fixed.contains(['*', '?', ' ']) && path::is_plain(fixed);
        if !(is_path && (is_token(method) || method == "*")) {
            let (rule, example) = (format!("{method} {path}"), "such as GET /items/*");
            return Err(GrantError::new(format!("{rule:?} is not a method and a path {example}")));
        }
        self.rules.push((method.to_ascii_uppercase(), path.into()));
        Ok(self)
    }

    /// Sends this header with every request, in place of any that the guest has set.
    pub fn header(mut self, name: &str, mut secret: Secret) -> Result<Self, GrantError> {
        if !is_token(name) || secret.prefix.contains(char::is_control) {
            return Err(GrantError::new("a header's name or prefix has an invalid character"));
        }
        if secret.prefix.ends_with(|last: char| last.is_ascii_alphanumeric()) {
            secret.prefix.push(' ');
        }
        self.headers.push((name.into(), secret));
        Ok(self)
    }

    /// One more variable for its URL in the guest, such as one that a client library reads.
    pub fn url_env(self, name: &str) -> Result<Self, GrantError> {
        match is_token(name) {
            true => Ok(Self { url_env: Some(name.into()), ..self }),
            false => Err(GrantError::new(format!("{name:?} cannot be a variable's name"))),
        }
    }

    pub(crate) fn check(&self, method: &str, path: &str) -> Result<(), Failure> {
        let allows = |(verb, pattern): &(String, String)| {
            // TRACE would echo the credential.
            let is_any =
                verb == "*" && is_token(method) && !method.to_uppercase().starts_with("TRAC");
            (verb == method || is_any)
                && pattern
                    .strip_suffix('*')
                    .map_or(pattern == path, |start| path.starts_with(start))
        };
        if !path::is_plain(path) {
            Err(Failure::forbidden("the path could be read as another"))
        } else if !self.rules.iter().any(allows) {
            Err(Failure::forbidden(format!("the grant does not allow {method:.20} {path:.200}")))
        } else {
            Ok(())
        }
    }
}
