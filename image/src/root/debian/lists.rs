//! Fetches the archive's lists for the resolver.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};

use ferroday_cage::provision::{Fetch, FetchError, FetchRequest};

use crate::root::download::Downloader;
use crate::{Error, digest};

/// A mirror that [`Lists`] serves itself, whose every suite has only stand-ins for packages.
pub(super) const LOCAL_MIRROR: &str = "file:///oncevm-local";

#[derive(Clone)]
pub(super) struct Lists {
    pub(super) downloader: Downloader,
    /// The list of [`LOCAL_MIRROR`].
    stand_ins: String,
    /// Why a list could not be had, which the resolver's own error would not say.
    failure: Arc<Mutex<Option<Error>>>,
}

impl Lists {
    pub(super) fn new(downloader: Downloader) -> Self {
        Self { downloader, stand_ins: String::new(), failure: Arc::default() }
    }

    /// The resolver cannot leave out a dependency, but prefers a newer one that depends on nothing.
    pub(super) fn with_stand_ins(&self, names: &[&str]) -> Self {
        let entry = |name| {
            let fields = "Version: 999:0\nArchitecture: amd64\nFilename: none.deb\nSize: 0";
            format!("Package: {name}\n{fields}\nSHA256: {:064}\n\n", 0)
        };
        Self { stand_ins: names.iter().map(entry).collect(), ..self.clone() }
    }

    pub(super) fn take_failure(&self) -> Option<Error> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl Fetch for Lists {
    fn fetch(&mut self, request: &FetchRequest, sink: &mut dyn Write) -> Result<(), FetchError> {
        let url = request.url();
        let mut failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
        let copied = match url.strip_prefix(LOCAL_MIRROR) {
            Some(path) => {
                local_file(path, &self.stand_ins).map(|text| sink.write_all(text.as_bytes()))
            }
            // The resolver tries other forms of a list, and each would take as long to fail.
            None => match failure.take().map_or_else(|| self.downloader.list(url), Err) {
                Ok(file) => file.map(|mut file| io::copy(&mut file, sink).map(drop)),
                Err(error) => Some(Err(io::Error::other(failure.insert(error).to_string()))),
            },
        };
        copied.ok_or_else(|| FetchError::not_found(url))?.map_err(FetchError::at("download", url))
    }
}

fn local_file(path: &str, list: &str) -> Option<String> {
    match path.strip_prefix("/dists/")?.split_once('/')? {
        (suite, "Release") => Some(format!(
            "Suite: {suite}\nArchitectures: amd64\nComponents: main\nSHA256:\n {} {} \
             main/binary-amd64/Packages\n",
            digest::sha256(list.as_bytes()).ok()?,
            list.len()
        )),
        (_, "main/binary-amd64/Packages") => Some(list.into()),
        _ => None,
    }
}
