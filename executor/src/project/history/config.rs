//! The settings that a copy of a repository keeps. None names a program, a file or a credential.

use std::fmt::Write;

use crate::Error;
use crate::project::git::{Repository, fields};

/// In `.git`. It has the attributes that the project's own files override.
pub(super) const OUTER_ATTRIBUTES: &str = "info/outer-attributes";

/// A `*` stands for a subsection's name.
const KEPT: [&str; 22] = [
    "branch.*.merge",
    "core.abbrev",
    "core.autocrlf",
    "core.eol",
    "core.filemode",
    "core.ignorecase",
    "core.quotepath",
    "core.symlinks",
    "diff.ignoresubmodules",
    "diff.renames",
    "log.date",
    "log.decorate",
    "remote.*.fetch",
    "remote.*.partialclonefilter",
    "remote.*.promisor",
    "status.renames",
    "status.showuntrackedfiles",
    "submodule.*.active",
    "submodule.*.ignore",
    "submodule.active",
    "user.email",
    "user.name",
];

pub(super) struct Config {
    /// Keys and values, in Git's order, so that the last one counts.
    settings: Vec<(String, String)>,
    /// Whether it is a partial clone, which may lack objects.
    pub(super) is_partial: bool,
}

impl Config {
    pub(super) fn read(source: &Repository) -> Result<Self, Error> {
        let listed = source.run(&["config", "-z", "--list"])?;
        let settings = Vec::from_iter(fields(&listed).map(|field| {
            let field = String::from_utf8_lossy(field);
            let (key, value) = field.split_once('\n').unwrap_or((&field, "true"));
            (key.to_owned(), value.to_owned())
        }));
        let is_promise = |key: &str| key.ends_with(".promisor") || key == "extensions.partialclone";
        Ok(Self { is_partial: settings.iter().any(|(key, _)| is_promise(key)), settings })
    }

    /// What Git needs to read the objects.
    pub(super) fn format(&self) -> String {
        let is_sha256 =
            |(key, value): &(_, _)| key == "extensions.objectformat" && value == "sha256";
        match self.settings.iter().any(is_sha256) {
            true => {
                "[core]\n\trepositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256\n"
            }
            false => "[core]\n\trepositoryformatversion = 0\n",
        }
        .into()
    }

    pub(super) fn text(&self, is_whole: bool) -> String {
        let mut text = self.format();
        let _ = writeln!(text, "[core]\n\tattributesfile = .git/{OUTER_ATTRIBUTES}");
        if !is_whole {
            // Collecting garbage would look for the trees that were left out.
            text += "[gc]\n\tauto = 0\n[maintenance]\n\tauto = false\n";
            text += "[log]\n\texcludedecoration = refs/replace/\n";
        }
        for (key, value) in &self.settings {
            let Some((section, rest)) = key.split_once('.') else { continue };
            let (subsection, name) = rest.rsplit_once('.').unzip();
            let (name, any) = name.map_or((rest, ""), |name| (name, "*."));
            // A URL can stand where a remote's name does.
            let is_name = |it: &str| !it.contains(':');
            let (name, value) = match &*format!("{section}.{any}{name}") {
                _ if !subsection.is_none_or(is_name) => continue,
                "remote.*.url" => (name, public_url(value)),
                // Having a URL is what makes it active.
                "submodule.*.url" => {
                    public_url(value).map_or(("active", Some("true".into())), |it| (name, Some(it)))
                }
                "branch.*.remote" => (name, is_name(value).then(|| value.clone())),
                "core.sparsecheckout" | "core.sparsecheckoutcone" if is_whole => {
                    (name, Some(value.clone()))
                }
                pattern => (name, KEPT.contains(&pattern).then(|| value.clone())),
            };
            if let Some(value) = value {
                let subsection =
                    subsection.map(|it| format!(" {}", quoted(it))).unwrap_or_default();
                let _ = writeln!(text, "[{section}{subsection}]\n\t{name} = {}", quoted(&value));
            }
        }
        text
    }
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

/// A network URL without its user, password, query and fragment. SSH keeps the user `git`.
fn public_url(url: &str) -> Option<String> {
    let (scheme, separator, rest) = match url.split_once("://") {
        Some((scheme @ ("http" | "https" | "ssh" | "git"), rest)) => {
            (format!("{scheme}://"), '/', rest)
        }
        Some(_) => return None,
        None => (String::new(), ':', url),
    };
    let (authority, path) = rest.split_once(separator)?;
    let (user, host) = authority.rsplit_once('@').unwrap_or(("", authority));
    let user = if user == "git" { "git@" } else { "" };
    let is_host = host.chars().all(|c| c.is_ascii_alphanumeric() || "-._:[]".contains(c));
    // With a later `@`, what looked like the host may be the start of a password.
    let is_path = !path.contains('@') && !path.starts_with(':');
    let path = path.split(['?', '#']).next()?;
    (is_host && is_path).then(|| format!("{scheme}{user}{host}{separator}{path}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_loses_all_that_could_be_a_credential() {
        for (url, public) in [
            ("https://a.test/b.git", Some("https://a.test/b.git")),
            ("https://me:p@ss@a.test:8/b?token=1#c", Some("https://a.test:8/b")),
            ("https://token@a.test/b", Some("https://a.test/b")),
            ("ssh://git@a.test/b", Some("ssh://git@a.test/b")),
            ("git@a.test:b/c.git", Some("git@a.test:b/c.git")),
            ("https://me:pa/ss@a.test/b", None),
            ("me:pass@a.test:b", None),
            ("https://a.test?token=1/b", None),
            ("ext::sh -c secret", None),
            ("helper::https://me:pass@a.test/b", None),
            ("/home/me/a:b", None),
            ("file:///home/me/a", None),
        ] {
            assert_eq!(public_url(url).as_deref(), public, "{url}");
        }
    }
}
