//! Builds that run in the background while their jobs are refused.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use oncevm_image::Reference;

use crate::error::{Context, Error};
use crate::{lock, progress};

/// How long a failure is reported before a job may start the build again.
const RETRY_AFTER: Duration = Duration::from_secs(60);
/// Requests can name any number of a registry's images, and each download has a thread and a process.
const MAX_DOWNLOADS: usize = 4;

enum Build {
    Running,
    Failed(Instant, String),
}

/// The running and failed builds, by image name.
#[derive(Clone, Default)]
pub(crate) struct Builds {
    by_image: Arc<Mutex<HashMap<String, Build>>>,
    ended: Arc<Condvar>,
}

impl Builds {
    /// Starts `build` unless it is running or has just failed. Returns the error for the job.
    pub(crate) fn request(
        &self,
        image: &str,
        build: impl FnOnce() -> Result<(), Error> + Send + 'static,
    ) -> Error {
        let mut builds = lock(&self.by_image);
        if let Some(failure) = recent_failure(&builds, image) {
            return failure;
        }
        if may_start(&builds, image) {
            let (all, name) = (self.clone(), image.to_owned());
            let builder = thread::Builder::new().name("oncevm-build".into());
            let started = builder.spawn(move || drop(all.run(&name, build)));
            if let Err(error) = started.context("start a thread") {
                return error;
            }
            builds.insert(image.into(), Build::Running);
        }
        Error::ImageNotReady { image: image.into() }
    }

    /// Waits for a running build, and then runs `build` on this thread unless that one failed.
    pub(crate) fn run_here<T>(
        &self,
        image: &str,
        build: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        if is_running(&lock(&self.by_image), image) {
            progress::tell_caller("Waiting for another build of this image");
        }
        let mut builds = (self.ended.wait_while(lock(&self.by_image), |it| !may_start(it, image)))
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(failure) = recent_failure(&builds, image) {
            return Err(failure);
        }
        builds.insert(image.into(), Build::Running);
        drop(builds);
        self.run(image, build)
    }

    fn run<T>(&self, image: &str, build: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let outcome = match catch_unwind(AssertUnwindSafe(build)) {
            Ok(outcome) => outcome.map_err(|error| error.to_string()),
            Err(_) => Err("the build panicked".into()),
        };
        let mut builds = lock(&self.by_image);
        builds.retain(|_, it| !matches!(it, Build::Failed(at, _) if at.elapsed() >= RETRY_AFTER));
        match &outcome {
            Ok(_) => builds.remove(image),
            Err(why) => builds.insert(image.into(), Build::Failed(Instant::now(), why.clone())),
        };
        self.ended.notify_all();
        outcome.map_err(|problem| Error::BuildFailed { image: image.into(), problem })
    }
}

fn is_running(builds: &HashMap<String, Build>, image: &str) -> bool {
    matches!(builds.get(image), Some(Build::Running))
}

fn may_start(builds: &HashMap<String, Build>, image: &str) -> bool {
    let downloads =
        builds.keys().filter(|it| Reference::is_image_name(it) && is_running(builds, it));
    !is_running(builds, image)
        && (!Reference::is_image_name(image) || downloads.count() < MAX_DOWNLOADS)
}

fn recent_failure(builds: &HashMap<String, Build>, image: &str) -> Option<Error> {
    match builds.get(image)? {
        Build::Failed(at, problem) if at.elapsed() < RETRY_AFTER => {
            Some(Error::BuildFailed { image: image.into(), problem: problem.clone() })
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn only_a_few_downloads_run_at_once() {
        let (builds, gate) = (Builds::default(), Arc::new(Mutex::new(())));
        let _closed = lock(&gate);
        let names = (0..9).map(|tag| Reference::parse(&format!("a:{tag}")).unwrap().image_name());
        for name in names.chain(["python".into()]) {
            let gate = gate.clone();
            let build = move || {
                drop(lock(&gate));
                Ok(())
            };
            assert!(matches!(builds.request(&name, build), Error::ImageNotReady { .. }));
        }
        assert_eq!(lock(&builds.by_image).len(), MAX_DOWNLOADS + 1);
    }

    #[test]
    fn one_who_waits_gets_the_running_builds_failure_and_starts_no_other() {
        let (builds, (release, released)) = (Builds::default(), mpsc::channel());
        let failing = move || {
            released.recv().unwrap();
            Err(Error::invalid("mirror", "it is down"))
        };
        assert!(matches!(builds.request("a", failing), Error::ImageNotReady { .. }));
        release.send(()).unwrap();
        let error = builds.run_here("a", || Ok(())).unwrap_err();
        assert!(error.to_string().contains("it is down"), "{error}");
        assert_eq!(builds.run_here("b", || Ok(7)).unwrap(), 7);
    }
}
