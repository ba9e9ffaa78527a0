//! Fetches the archive's lists for the resolver.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};

use ferroday_cage::provision::{Fetch, FetchError, FetchRequest};

use crate::root::download::Downloader;
use crate::{Error, digest};

/// A mirror that [`Lists`] serves itself, whose every suite has no packages.
pub(super) const EMPTY_MIRROR: &str = "file:///oncevm-empty";

#[derive(Clone)]
pub(super) struct Lists {
    pub(super) downloader: Downloader,
    /// Why a list could not be had, which the resolver's own error would not say.
    failure: Arc<Mutex<Option<Error>>>,
}

impl Lists {
    pub(super) fn new(downloader: Downloader) -> Self {
        Self { downloader, failure: Arc::default() }
    }

    pub(super) fn take_failure(&self) -> Option<Error> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl Fetch for Lists {
    fn fetch(&mut self, request: &FetchRequest, sink: &mut dyn Write) -> Result<(), FetchError> {
        let url = request.url();
        let mut failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
        let copied = match url.strip_prefix(EMPTY_MIRROR) {
            Some(path) => empty_mirror(path).map(|text| sink.write_all(text.as_bytes())),
            // The resolver tries other forms of a list, and each would take as long to fail.
            None => match failure.take().map_or_else(|| self.downloader.list(url), Err) {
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
