//! The request to build an image.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use oncevm_image::{BuildDefinition, BuildSource, BuildStep, Reference};

use crate::{Cancel, Error, Machine, Progress};

/// Marks a base as one of the store's images.
pub(super) const STORE_SCHEME: &str = "oncevm://";

pub(super) type OutputListener = Box<dyn FnMut(&[u8]) + Send>;

/// An image to build with [`crate::Executor::build_image`]. It is checked when it is built.
#[must_use]
pub struct ImageBuild {
    pub(super) definition: BuildDefinition,
    pub(crate) settings: Settings,
    pub(super) listener: Option<OutputListener>,
    pub(super) progress: Option<Box<dyn Progress>>,
}

/// What the executor decides, and the image crate need not know.
#[derive(Default)]
pub(crate) struct Settings {
    pub(super) replaced_bases: Vec<(String, String)>,
    pub(super) grants: Vec<String>,
    pub(super) tenant: String,
    pub(super) machine: Machine,
    pub(super) step_time: Option<Duration>,
    pub(crate) cancel: Option<Cancel>,
}

impl ImageBuild {
    fn new(name: String, source: BuildSource) -> Self {
        let mut definition = BuildDefinition::default();
        (definition.name, definition.source) = (name.to_lowercase(), source);
        Self { definition, settings: Settings::default(), listener: None, progress: None }
    }

    /// Builds the image `name` from the Dockerfile at `path`. Give it a [context](Self::context) if
    /// it copies files.
    pub fn dockerfile(name: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        Self::new(name.into(), BuildSource::File(path.into()))
    }

    /// The same from a Dockerfile's text.
    pub fn dockerfile_text(name: impl Into<String>, text: impl Into<Vec<u8>>) -> Self {
        Self::new(name.into(), BuildSource::Text(text.into()))
    }

    /// Builds it by running `steps` on `base`, which is `scratch`, `docker://REFERENCE`, or an image
    /// of the store as a job would name it.
    pub fn steps(
        name: impl Into<String>,
        base: impl AsRef<str>,
        steps: impl IntoIterator<Item = BuildStep>,
    ) -> Self {
        Self::new(name.into(), BuildSource::Steps(as_base(base.as_ref()), Vec::from_iter(steps)))
    }

    /// Sets the directory that steps copy from. Its `.dockerignore` applies, and no link leads out.
    pub fn context(mut self, directory: impl Into<PathBuf>) -> Self {
        self.definition.context = Some(directory.into());
        self
    }

    /// Builds this stage in place of the last.
    pub fn target(mut self, stage: impl Into<String>) -> Self {
        self.definition.target = Some(stage.into());
        self
    }

    /// Sets the value of an `ARG`.
    pub fn arg(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.definition.arguments.insert(name.into(), value.into());
        self
    }

    /// Gives a secret to the commands that mount it. It is not stored, and is in no cache's key.
    pub fn secret(mut self, id: impl Into<String>, content: impl Into<Vec<u8>>) -> Self {
        self.definition.secrets.insert(id.into(), content.into());
        self
    }

    /// Uses `image`, which is named as the base of [`Self::steps`] is, wherever the instructions name
    /// `reference`.
    pub fn replace_base(mut self, reference: impl Into<String>, image: impl AsRef<str>) -> Self {
        self.settings.replaced_bases.push((reference.into(), as_base(image.as_ref())));
        self
    }

    /// Gives the commands these [grants](crate::Builder::grant). Without any, they reach nothing.
    pub fn grants(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.settings.grants.extend(names.into_iter().map(Into::into));
        self
    }

    /// Builds within this tenant's images, grants, ceilings and quotas, with a cache of its own. The
    /// image's name is not the tenant's own, so the caller must choose one that no other tenant has.
    pub fn tenant(mut self, name: impl Into<String>) -> Self {
        self.settings.tenant = name.into();
        self
    }

    /// Sizes both the VMs of the commands and those of the image. By default a command has 2 GiB of
    /// memory, one processor and an 8 GiB disk for its changes.
    pub fn machine(mut self, machine: Machine) -> Self {
        self.settings.machine = machine;
        self
    }

    /// Limits each command's time, by default to an hour.
    pub fn step_time(mut self, limit: Duration) -> Self {
        self.settings.step_time = Some(limit);
        self
    }

    /// Downloads the bases again, even if the cache has them.
    pub fn pull(mut self) -> Self {
        self.definition.pulls = true;
        self
    }

    /// Runs every step again, even if the cache has it.
    pub fn no_cache(mut self) -> Self {
        self.definition.ignores_cache = true;
        self
    }

    /// Receives the commands' standard output and standard error as one stream. It is not trusted.
    pub fn on_output(self, listener: impl FnMut(&[u8]) + Send + 'static) -> Self {
        Self { listener: Some(Box::new(listener)), ..self }
    }

    /// Is told as each step begins, as the executor's own [receiver](crate::Builder::progress) is.
    pub fn progress(self, progress: impl Progress + 'static) -> Self {
        Self { progress: Some(Box::new(progress)), ..self }
    }

    /// If `cancel` fires, a running command is killed, and the build ends with [`Error::Cancelled`].
    /// A download or a copy first comes to its end.
    pub fn cancel(mut self, cancel: &Cancel) -> Self {
        self.settings.cancel = Some(cancel.clone());
        self
    }

    /// Checks the instructions and the files that they copy, and describes each base and step in a
    /// line. It needs no KVM and downloads nothing, so the bases' variables count as unset.
    pub fn check(&self) -> Result<Vec<String>, Error> {
        self.definition.describe().map_err(|error| explain(&self.definition, error))
    }
}

fn as_base(image: &str) -> String {
    let is_complete = image == "scratch"
        || image.starts_with(STORE_SCHEME)
        || Reference::without_scheme(image).is_some();
    if is_complete { image.into() } else { format!("{STORE_SCHEME}{image}") }
}

pub(super) fn explain(definition: &BuildDefinition, error: oncevm_image::Error) -> Error {
    match error {
        oncevm_image::Error::Definition { place, problem } => Error::invalid(place, problem),
        oncevm_image::Error::Build { action, detail } => Error::BuildFailed {
            image: definition.name.clone(),
            problem: format!("{}: {detail}", action.strip_prefix("build ").unwrap_or(&action)),
        },
        other => other.into(),
    }
}

pub(super) struct Boxed(pub(super) Box<dyn Progress>);

impl Progress for Boxed {
    fn step(&self, label: &str, total: Option<u64>) {
        self.0.step(label, total);
    }

    fn advance(&self, done: u64) {
        self.0.advance(done);
    }

    fn finish(&self) {
        self.0.finish();
    }
}

impl fmt::Debug for ImageBuild {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let BuildDefinition { name, context, .. } = &self.definition;
        let mut shown = formatter.debug_struct("ImageBuild");
        shown.field("name", name).field("context", context).finish_non_exhaustive()
    }
}
