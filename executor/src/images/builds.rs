//! Builds that run in the background while their jobs are refused.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Context, Error};

/// How long a failure is reported before a job may start the build again.
const RETRY_AFTER: Duration = Duration::from_secs(60);

enum Build {
    Running,
    Failed(Instant, String),
}

/// The running and failed builds, by image name.
#[derive(Clone, Default)]
pub(crate) struct Builds(Arc<Mutex<HashMap<String, Build>>>);

impl Builds {
    /// Starts `build` unless it is running or has just failed. Returns the error for the job.
    pub(crate) fn request(
        &self,
        image: &str,
        build: impl FnOnce() -> Result<(), Error> + Send + 'static,
    ) -> Error {
        let mut builds = crate::lock(&self.0);
        match builds.get(image) {
            Some(Build::Running) => {}
            Some(Build::Failed(at, problem)) if at.elapsed() < RETRY_AFTER => {
                return Error::BuildFailed { image: image.into(), problem: problem.clone() };
            }
            _ => {
                let (all, name) = (self.clone(), image.to_owned());
                let builder = thread::Builder::new().name("oncevm-build".into());
                if let Err(error) =
                    builder.spawn(move || all.run(name, build)).context("start a thread")
                {
                    return error;
                }
                builds.insert(image.into(), Build::Running);
            }
        }
        Error::ImageNotReady { image: image.into() }
    }

    fn run(&self, image: String, build: impl FnOnce() -> Result<(), Error>) {
        let problem = match catch_unwind(AssertUnwindSafe(build)) {
            Ok(outcome) => outcome.err().map(|error| error.to_string()),
            Err(_) => Some("the build panicked".into()),
        };
        let mut builds = crate::lock(&self.0);
        match problem {
            Some(problem) => builds.insert(image, Build::Failed(Instant::now(), problem)),
            None => builds.remove(&image),
        };
    }
}
