//! Third-party packages. A request is parsed into plain data, from which each ecosystem generates
//! its package manager's input, so no unchecked text reaches the package manager.

mod client;
mod gems;
mod go;
mod guest;
mod npm;
mod pypi;
mod staging;
mod syntax;
#[cfg(test)]
mod tests;
mod unpacked;

use std::path::Path;

use serde::Serialize;

use crate::progress::Steps;
use crate::recipe::Ecosystem;
use crate::{Error, Guests, Image, Recipe, digest};
pub(crate) use staging::Usage;
use staging::{BuildTools, Staging};
use syntax::{ReadFile, Request};
pub use unpacked::{Runtime, Unpacked};

/// Raise this when the same request would now give a different volume.
const BUILDER_VERSION: &str = "4";
const MAX_NAMES: usize = 100;
const MAX_WARNINGS: usize = 20;
/// Each import takes some of the guest's memory from every job.
const MAX_IMPORTS: usize = 64;

/// A checked request for packages. Two that differ only in order or spelling are equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Packages {
    wanted: Wanted,
    /// The digest of `wanted`, cached because that may be large.
    digest: String,
    error_field: ErrorField,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
enum Wanted {
    Pypi(pypi::Wanted),
    Npm(Box<npm::Wanted>),
    Gems(gems::Wanted),
    Go(go::Wanted),
}

/// The field that a failure to install is reported against. It plays no part in comparisons.
#[derive(Clone, Copy, Debug, Eq)]
struct ErrorField(&'static str);

impl PartialEq for ErrorField {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl std::hash::Hash for ErrorField {
    fn hash<H: std::hash::Hasher>(&self, _: &mut H) {}
}

impl Packages {
    /// The limit on a requirements or lock file.
    pub const MAX_FILE_BYTES: usize = 8 << 20;

    /// The files in which a project for this image may list its packages, the most exact first.
    pub fn file_names(recipe: &Recipe) -> &'static [&'static str] {
        match ecosystem_of(recipe) {
            Some(Ecosystem::Pypi { .. }) => {
                &["uv.lock", "poetry.lock", "pylock.toml", "requirements.txt", "pyproject.toml"]
            }
            Some(Ecosystem::Npm { .. }) => {
                &["npm-shrinkwrap.json", "package-lock.json", "package.json"]
            }
            Some(Ecosystem::Gems { .. }) => &["Gemfile.lock"],
            Some(Ecosystem::Go { .. }) => &["go.mod"],
            None => &[],
        }
    }

    /// Checks a request. `requirements` is the text of a requirements or lock file, with a reader
    /// of those that it includes, and `code` is searched for a PEP 723 block. What is passed over
    /// is added to `warnings`. `None` means that nothing is asked for.
    pub fn new(
        recipe: &Recipe,
        names: &[String],
        requirements: Option<(&str, ReadFile)>,
        code: Option<&[u8]>,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Packages>, Error> {
        if names.len() > MAX_NAMES {
            let problem = format!("there are more than {MAX_NAMES}; use requirements");
            return Err(request_error("packages")(problem));
        }
        if requirements.is_some_and(|(text, _)| text.len() > Self::MAX_FILE_BYTES) {
            let problem = format!("it is larger than {} MiB", Self::MAX_FILE_BYTES >> 20);
            return Err(request_error("requirements")(problem));
        }
        let file = requirements.map(|(it, read)| (it.trim_start_matches('\u{feff}').trim(), read));
        let file = file.filter(|(text, _)| !text.is_empty());
        let field = match (names, file) {
            ([_, ..], _) => "packages",
            (_, Some(_)) => "requirements",
            _ => "code",
        };
        let wanted = match ecosystem_of(recipe) {
            Some(Ecosystem::Pypi { .. }) => {
                let inline = code.map_or(Ok(Vec::new()), pypi::inline_dependencies);
                let inline = inline.map_err(request_error("code"))?;
                let mut wanted: pypi::Wanted = read(names, file, &inline)?.unwrap_or_default();
                let passed_over = wanted.finish();
                let more = passed_over.len().saturating_sub(MAX_WARNINGS);
                warnings.extend(passed_over.into_iter().take(MAX_WARNINGS));
                warnings.extend((more > 0).then(|| format!("{more} more were passed over")));
                (wanted != pypi::Wanted::default()).then_some(Wanted::Pypi(wanted))
            }
            Some(Ecosystem::Npm { .. }) => read(names, file, &[])?.map(Box::new).map(Wanted::Npm),
            Some(Ecosystem::Gems { .. }) => read(names, file, &[])?.map(Wanted::Gems),
            Some(Ecosystem::Go { .. }) => read(names, file, &[])?.map(Wanted::Go),
            None if names.is_empty() && file.is_none() => None,
            None => {
                let problem = format!("image {} takes no packages", recipe.name);
                return Err(request_error(field)(problem));
            }
        };
        Ok(wanted.map(|wanted| {
            let json = serde_json::to_vec(&wanted).expect("a request is plain data");
            Packages { wanted, digest: digest::of_parts([&*json]), error_field: ErrorField(field) }
        }))
    }

    /// The cache key of this request on this image.
    pub(crate) fn key(&self, image: &Image) -> String {
        digest::of_parts([BUILDER_VERSION, image.digest(), &self.digest].map(str::as_bytes))
    }
}

fn ecosystem_of(recipe: &Recipe) -> Option<&Ecosystem> {
    recipe.language.as_ref()?.packages.as_ref()
}

fn request_error(field: &'static str) -> impl Fn(String) -> Error {
    move |problem| Error::Packages { field, problem }
}

fn read<R: Request>(
    names: &[String],
    file: Option<(&str, ReadFile)>,
    inline: &[String],
) -> Result<Option<R>, Error> {
    let mut request = R::default();
    let added = file.map_or(Ok(()), |(text, read)| request.add_file(text, read));
    added.map_err(request_error("requirements"))?;
    for (field, specs) in [("packages", names), ("code", inline)] {
        for spec in specs {
            request.add_name(spec.trim()).map_err(request_error(field))?;
        }
    }
    Ok((request != R::default()).then_some(request))
}

/// Installs `packages` in the empty directory `work`, and packs them into the file `disk`.
pub(crate) fn build(
    packages: &Packages,
    image: &Image,
    (guests, tools): (&dyn Guests, BuildTools),
    work: &Path,
    disk: &Path,
    steps: &Steps,
) -> Result<Usage, Error> {
    let staging = Staging::new(image, guests, tools, work, steps, packages.error_field.0)?;
    steps.begin("Downloading packages", None);
    let mut usage = match (&packages.wanted, ecosystem_of(image.recipe())) {
        (Wanted::Pypi(wanted), Some(Ecosystem::Pypi { python, glibc })) => {
            pypi::install(wanted, python, glibc, &staging)
        }
        (Wanted::Npm(wanted), Some(Ecosystem::Npm { node })) => {
            npm::install(wanted, node, &staging)
        }
        (Wanted::Gems(wanted), Some(Ecosystem::Gems { ruby, provided })) => {
            gems::install(wanted, ruby, provided, &staging)
        }
        (Wanted::Go(wanted), Some(Ecosystem::Go { go })) => go::install(wanted, go, &staging),
        _ => Err(staging.request_error(format!("they are not for image {}", image.name()))),
    }?;
    // Some of these names come from the packages, so they are untrusted.
    usage.imports.retain(|name| syntax::is_made_of(name, "@/._-"));
    usage.imports.truncate(MAX_IMPORTS);
    steps.begin("Packing the packages", None);
    staging.pack(disk)?;
    Ok(usage)
}
