//! Downloads with curl, which brings the host's proxy settings and certificates.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{env, thread};

use ferroday_cage::provision::{Fetch, FetchError, FetchRequest};

use crate::digest;
use crate::error::{Context, Error};
use crate::host::{files, process, tools};
use crate::progress::Steps;

/// A mirror that [`Downloader`] serves itself, whose every suite has no packages.
pub(super) const EMPTY_MIRROR: &str = "file:///oncevm-empty";

/// A transfer that has brought more bytes does not count as one of these.
const ATTEMPTS: u32 = 4;
const RETRY_DELAY: Duration = Duration::from_millis(500);
const OPTIONS: &str = "--disable --silent --show-error --fail --location --globoff --netrc-optional \
    --connect-timeout 15 --speed-limit 1 --speed-time 45 --max-filesize 2G --fail-early";
const ADVICE: &str = "Set http_proxy for a proxy, or ONCEVM_DEBIAN_MIRROR for another mirror";

/// A package's file.
pub(super) struct Wanted {
    pub(super) url: String,
    pub(super) sha256: String,
}

#[derive(Clone)]
pub(super) struct Downloader {
    dir: PathBuf,
    /// Why a list could not be had, which the resolver's own error would not say.
    failure: Arc<Mutex<Option<Error>>>,
}

impl Downloader {
    pub(super) fn new(dir: &Path) -> Self {
        Self { dir: dir.into(), failure: Arc::default() }
    }

    pub(super) fn take_failure(&self) -> Option<Error> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).take()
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
                    let detail = format!("it does not have its signed SHA-256. {ADVICE}");
                    return Err(Error::Build { action, detail });
                }
                Err(_) if !cannot_resume => thread::sleep(RETRY_DELAY * attempts),
                _ => missing.iter().try_for_each(|it| files::remove(&self.path(&it.url)))?,
            }
        }
        Ok(packages.iter().map(|it| self.path(&it.url)).collect())
    }

    /// `None` if the server says that it has no such file.
    fn list(&self, url: &str) -> Result<Option<File>, Error> {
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
        process::run_filtering("fetch the Debian packages", &mut self.curl(), watch).map_err(
            |error| {
                let Error::Build { action, detail } = error else { return error };
                let detail = format!("{}: {detail}\n{ADVICE}", urls[0]);
                Error::Build { action, detail: without_logins(&detail) }
            },
        )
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

impl Fetch for Downloader {
    fn fetch(&mut self, request: &FetchRequest, sink: &mut dyn Write) -> Result<(), FetchError> {
        let url = request.url();
        let mut failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
        let copied = match url.strip_prefix(EMPTY_MIRROR) {
            Some(path) => empty_mirror(path).map(|text| sink.write_all(text.as_bytes())),
            // The resolver tries other forms of a list, and each would take as long to fail.
            None => match failure.take().map_or_else(|| self.list(url), Err) {
                Ok(file) => file.map(|mut file| io::copy(&mut file, sink).map(drop)),
                Err(error) => Some(Err(io::Error::other(failure.insert(error).to_string()))),
            },
        };
        copied.ok_or_else(|| FetchError::not_found(url))?.map_err(FetchError::at("download", url))
    }
}

fn empty_mirror(path: &str) -> Option<String> {
    match path.strip_prefix("/dists/")?.split_once('/')? {
        (suite, "Release") => Some(format!(
            "Suite: {suite}\nArchitectures: amd64\nComponents: main\nSHA256:\n {} 0 \
             main/binary-amd64/Packages\n",
            digest::sha256(io::empty()).ok()?
        )),
        (_, "main/binary-amd64/Packages") => Some(String::new()),
        _ => None,
    }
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
