//! The suites that make up a release, for a build and for a guest's apt.

use std::io::Write;
use std::sync::mpsc::{Sender, channel};

use ferroday_cage::provision::debian::Debian;
use ferroday_cage::provision::{Fetch, FetchError, FetchRequest};

use crate::Error;

pub(super) const KEYRING_FILE: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const BACKPORTS: &str = "-backports";
/// These get their fixes directly, and have no suites of updates.
const ROLLING_SUITES: [&str; 2] = ["sid", "unstable"];

/// The release of a recipe's suite, and whether that has its backports.
pub(super) fn split_backports(suite: &str) -> (&str, bool) {
    (suite.trim_end_matches(BACKPORTS), suite.ends_with(BACKPORTS))
}

/// Each with its mirror, the release itself first.
pub(super) fn suites(
    release: &str,
    has_backports: bool,
    mirror: &str,
    security_mirror: Option<String>,
) -> Vec<(String, String)> {
    let mut suites = vec![(release.into(), mirror.into())];
    if !ROLLING_SUITES.contains(&release) {
        let security = security_mirror.unwrap_or_else(|| format!("{mirror}-security"));
        suites.push((format!("{release}-updates"), mirror.into()));
        suites.push((format!("{release}-security"), security));
    }
    suites.extend(has_backports.then(|| (format!("{release}{BACKPORTS}"), mirror.into())));
    suites
}

/// A guest's `.sources` file. It names Debian's own archive, since the builder's mirror may be
/// private, and its address may have a login.
pub(crate) fn sources(suite: &str) -> Result<String, Error> {
    let (release, has_backports) = split_backports(suite);
    let archive = own_archive(release).ok_or_else(|| Error::Build {
        action: "write apt's sources".into(),
        detail: "the resolver does not give the address of Debian's archive".into(),
    })?;
    let entries = suites(release, has_backports, &archive, None).into_iter().map(|(suite, url)| {
        format!("Types: deb\nURIs: {url}\nSuites: {suite}\nComponents: main\nSigned-By: {KEYRING_FILE}\n")
    });
    Ok(Vec::from_iter(entries).join("\n"))
}

/// The resolver keeps the address private, but shows it in its first request. Nothing is fetched.
fn own_archive(release: &str) -> Option<String> {
    struct Recorder(Sender<String>);
    impl Fetch for Recorder {
        fn fetch(&mut self, request: &FetchRequest, _: &mut dyn Write) -> Result<(), FetchError> {
            let _ = self.0.send(request.url().into());
            Err(FetchError::not_found(request.url()))
        }
    }
    let (sender, urls) = channel();
    let _ = Debian::builder(release).fetcher(Recorder(sender)).build().ok()?.resolve();
    Some(urls.try_recv().ok()?.split_once("/dists/")?.0.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guests_sources_have_the_release_and_its_updates() {
        let text = sources("trixie-backports").unwrap();
        let field = |name| Vec::from_iter(text.lines().filter_map(|it| it.strip_prefix(name)));
        assert_eq!(field("Suites: trixie"), ["", "-updates", "-security", "-backports"]);
        let urls = field("URIs: http");
        assert!(urls[0].ends_with("/debian") && urls[2].ends_with("/debian-security"), "{text}");
    }
}
