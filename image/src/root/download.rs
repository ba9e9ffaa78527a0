//! Downloads with curl, which brings the host's proxy settings and certificates.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use crate::digest;
use crate::error::{Context, Error};
use crate::host::{files, process, tools};
use crate::progress::Steps;

/// A transfer that has brought more bytes does not count as one of these.
const ATTEMPTS: u32 = 4;
const RETRY_DELAY: Duration = Duration::from_millis(500);
const OPTIONS: &str = "--disable --silent --show-error --fail --location --globoff --netrc-optional \
    --connect-timeout 15 --speed-limit 1 --speed-time 45 --max-filesize 2G --fail-early";

/// What errors say of the place that files come from.
#[derive(Clone, Copy)]
pub(super) struct Registry {
    pub(super) action: &'static str,
    pub(super) advice: &'static str,
}

/// A package's file.
pub(super) struct Wanted {
    pub(super) url: String,
    pub(super) sha256: String,
}

#[derive(Clone)]
pub(super) struct Downloader {
    dir: PathBuf,
    registry: Registry,
}

impl Downloader {
    pub(super) fn new(dir: &Path, registry: Registry) -> Self {
        Self { dir: dir.into(), registry }
    }

    /// Returns the files in order, once each has its digest. A broken transfer is resumed.
    pub(super) fn packages(
        &self,
        packages: &[Wanted],
        steps: Option<&Steps>,
    ) -> Result<Vec<PathBuf>, Error> {
        let (mut missing, mut attempts, mut most_bytes) = (Vec::from_iter(packages), 0, 0);
        loop {
            let (mut done, mut cannot_resume) = ((packages.len() - missing.len()) as u64, false);
            let urls = Vec::from_iter(missing.iter().map(|it| it.url.as_str()));
            let outcome = self.transfer(&urls, |end| {
                cannot_resume |= end.starts_with("416 ") || end.ends_with(" 33");
                done += u64::from(end.ends_with(" 0"));
                steps.inspect(|steps| steps.advance(done));
            });
            missing.retain(|it| !has_sha256(&self.path(&it.url), &it.sha256));
            let Some(package) = missing.first() else { break };
            let files = packages.iter().filter_map(|it| self.path(&it.url).metadata().ok());
            let bytes = files.map(|file| file.len()).sum();
            attempts += u32::from(bytes <= most_bytes);
            most_bytes = most_bytes.max(bytes);
            match outcome {
                Err(error @ Error::DiskFull { .. }) => return Err(error),
                Err(error) if attempts == ATTEMPTS => return Err(error),
                Ok(()) if attempts == ATTEMPTS => {
                    let action = format!("download {}", without_logins(&package.url));
                    let advice = self.registry.advice;
                    let detail = format!("it does not have its listed SHA-256. {advice}");
                    return Err(Error::Build { action, detail });
                }
                Err(_) if !cannot_resume => thread::sleep(RETRY_DELAY * attempts),
                _ => missing.iter().try_for_each(|it| files::remove(&self.path(&it.url)))?,
            }
        }
        Ok(packages.iter().map(|it| self.path(&it.url)).collect())
    }

    /// `None` if the server says that it has no such file.
    pub(super) fn list(&self, url: &str) -> Result<Option<File>, Error> {
        let path = self.path(url);
        for attempt in 1..=ATTEMPTS {
            if path.exists() {
                break;
            }
            let mut is_absent = false;
            let outcome = self.transfer(&[url], |end| {
                // An object store says 403 for a file that it lacks.
                is_absent = end.starts_with("404 ")
                    || end.ends_with(" 37")
                    || (end.starts_with("403 ") && url.contains("/by-hash/"));
            });
            if outcome.is_err() {
                files::remove(&path)?;
            }
            match outcome {
                Err(_) if is_absent => return Ok(None),
                Err(error) if attempt == ATTEMPTS => return Err(error),
                Err(_) => thread::sleep(RETRY_DELAY * attempt),
                Ok(()) => {}
            }
        }
        File::open(&path).map(Some).context("open", &path)
    }

    /// Calls `on_end` with the HTTP status and curl's code as each transfer ends. Code 37 says that
    /// a `file:` URL leads nowhere.
    fn transfer(&self, urls: &[&str], mut on_end: impl FnMut(&str)) -> Result<(), Error> {
        // A URL may have a login, so it stays off the command line.
        let entry = |url: &&str| format!("url = {url:?}\noutput = {:?}\n", digest::file_name(url));
        let list = self.dir.join("transfers");
        fs::write(&list, String::from_iter(urls.iter().map(entry))).context("write", &list)?;
        let watch = |line: &str| line.strip_prefix("ended ").map(&mut on_end).is_none();
        process::run_filtering(self.registry.action, &mut self.curl(), watch).map_err(|error| {
            let Error::Build { action, detail } = error else { return error };
            let detail = format!("{}: {detail}\n{}", urls[0], self.registry.advice);
            Error::Build { action, detail: without_logins(&detail) }
        })
    }

    fn curl(&self) -> Command {
        let mut curl = process::with_default_umask(tools::CURL);
        curl.current_dir(&self.dir).env("PATH", tools::search_path()).env("LC_ALL", "C");
        // curl reads the other proxy variables in either case.
        if let (None, Some(proxy)) = (env::var_os("http_proxy"), env::var_os("HTTP_PROXY")) {
            curl.env("http_proxy", proxy);
        }
        curl.args(OPTIONS.split_whitespace()).args(["--parallel", "--parallel-max", "6"]);
        curl.args(["--no-progress-meter", "--continue-at", "-", "--config", "transfers"]);
        curl.args(["--write-out", "%{stderr}ended %{response_code} %{exitcode}\n"]);
        curl
    }

    fn path(&self, url: &str) -> PathBuf {
        self.dir.join(digest::file_name(url))
    }
}

/// A variable that names a mirror or the like, unless it is empty.
pub(super) fn setting(name: &str) -> Option<String> {
    let value = env::var(name).ok()?;
    Some(value.trim().trim_end_matches('/').to_owned()).filter(|value| !value.is_empty())
}

fn has_sha256(path: &Path, expected: &str) -> bool {
    File::open(path).and_then(digest::sha256).is_ok_and(|found| found == expected)
}

/// Removes `USER:PASSWORD@` from each URL in a message.
pub(super) fn without_logins(text: &str) -> String {
    let mut parts = text.split("://");
    let first = parts.next().unwrap_or_default();
    parts.fold(first.to_owned(), |message, part| {
        let authority = &part[..part.find(['/', ' ', '\n']).unwrap_or(part.len())];
        message + "://" + &part[authority.rfind('@').map_or(0, |at| at + 1)..]
    })
}
