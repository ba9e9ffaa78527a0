//! Builds images from Dockerfiles and from lists of steps.

mod host;
mod request;
mod step_vm;

pub use request::ImageBuild;

use self::host::Host;
use crate::progress::reporting_to;
use crate::shared::Shared;
use crate::{Error, Executor, ImageInfo, Silent};

impl Executor {
    /// Builds an image into the store, and replaces any other of its name. From then on this executor
    /// runs the new one. Its snapshot is made on first use, or by [`Self::prepare`].
    ///
    /// A mistake in the instructions is an [`Error::InvalidRequest`], and a step that fails is an
    /// [`Error::BuildFailed`]. Both name the line or the step.
    ///
    /// ```no_run
    /// use oncevm_executor::{BuildStep, Executor, ImageBuild, Job};
    ///
    /// let executor = Executor::builder().allow_registry_images(["python:*"]).start()?;
    /// let steps = [
    ///     BuildStep::workdir("/app"),
    ///     BuildStep::copy(["*.py"], "."),
    ///     BuildStep::run("python -m compileall ."),
    /// ];
    /// let build = ImageBuild::steps("app", "docker://python:3.13-slim", steps);
    /// executor.build_image(build.context("source"))?;
    /// executor.run(Job::command("app", ["python", "main.py"]))?;
    /// # Ok::<(), oncevm_executor::Error>(())
    /// ```
    pub fn build_image(&self, build: ImageBuild) -> Result<ImageInfo, Error> {
        execute(&self.0, build)
    }
}

pub(crate) fn execute(shared: &Shared, build: ImageBuild) -> Result<ImageInfo, Error> {
    let ImageBuild { mut definition, settings, listener, progress } = build;
    let mut host = Host::admit(shared, &settings, listener, &mut definition)?;
    let context = &shared.context;
    let build = || context.store.build_layers(&definition, &mut host, &*context.progress);
    let built = match progress {
        Some(progress) => reporting_to(request::Boxed(progress), build),
        None => reporting_to(Silent, build),
    };
    let image = built.map_err(|error| match host.into_failure() {
        Some(own) => own,
        None => request::explain(&definition, error),
    })?;
    let pools = &shared.provider.pools;
    if pools.find(image.name()).is_some_and(|old| old.image.digest() != image.digest()) {
        pools.forget_image(image.name());
    }
    shared.provider.describe(image.name())
}
