//! Resolves a name, an alias, a digest or a source file to an image.

use std::collections::BTreeSet;
use std::path::Path;

use oncevm_image::{Guests, Image, Language, Recipe, Reference, Store};

use crate::Error;
use crate::images::golden::BuildContext;
use crate::images::owned::{self, is_owned};
use crate::images::setup::runner_of;

/// An image that jobs can use.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct ImageInfo {
    /// The image's name.
    pub name: String,
    /// A one-line description.
    pub description: String,
    /// Other names for its language.
    pub aliases: Vec<String>,
    /// The version that jobs run on. None for a built-in image that is not built yet.
    pub digest: Option<String>,
    /// Whether a job can start without waiting for a build.
    pub ready: bool,
    /// Whether it supports mode `cell`.
    pub runs_cells: bool,
    /// The memory of each VM.
    pub memory_mib: u32,
    /// The number of processors in each VM.
    pub vcpus: u8,
    /// The size of each VM's scratch disk, if it has one.
    pub disk_mib: Option<u32>,
    /// A container image's `WORKDIR`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub working_dir: Option<String>,
}

impl ImageInfo {
    pub(crate) fn new(recipe: &Recipe, digest: Option<&str>, ready: bool) -> Self {
        Self {
            name: recipe.name.clone(),
            description: recipe.description.clone(),
            runs_cells: runner_of(recipe).is_some_and(|it| it.cells.is_some()),
            aliases: recipe.language.iter().flat_map(|it| it.aliases.clone()).collect(),
            digest: digest.map(String::from),
            ready,
            memory_mib: recipe.machine.memory_mib,
            vcpus: recipe.machine.vcpus,
            disk_mib: recipe.machine.scratch_mib,
            working_dir: recipe
                .container
                .as_ref()
                .map(|it| it.working_dir.clone())
                .filter(|it| !it.is_empty()),
        }
    }
}

pub(crate) enum Found {
    Stored(Box<Image>),
    /// A built-in image that is missing or was made from another release's recipe, or a registry's
    /// image that has not been downloaded.
    Unbuilt(Box<Recipe>),
}

impl Found {
    pub(crate) fn recipe(&self) -> &Recipe {
        match self {
            Self::Stored(image) => image.recipe(),
            Self::Unbuilt(recipe) => recipe,
        }
    }

    pub(crate) fn build(self, context: &BuildContext, guests: &dyn Guests) -> Result<Image, Error> {
        match self {
            Self::Stored(image) => Ok(*image),
            Self::Unbuilt(recipe) => {
                Ok(context.store.build_with(&recipe, &*context.progress, guests)?)
            }
        }
    }
}

/// `None` unless `name` starts with `docker://`.
pub(crate) fn reference(name: &str) -> Result<Option<Reference>, Error> {
    let parsed = Reference::without_scheme(name).map(Reference::parse);
    parsed.transpose().map_err(|problem| Error::invalid("image", problem))
}

pub(crate) fn find(store: &Store, name: &str) -> Result<Found, Error> {
    if let Some(reference) = reference(name)? {
        return match store.find(name) {
            Ok(Some(image)) => Ok(Found::Stored(image.into())),
            Ok(None) | Err(oncevm_image::Error::Damaged { .. }) => {
                Ok(Found::Unbuilt(reference.recipe().into()))
            }
            Err(error) => Err(error.into()),
        };
    }
    let name = &name.to_lowercase();
    let builtin = Recipe::builtin(name);
    let stored = match (store.find(name)?, &builtin) {
        (None, Some(recipe)) => store.find(&recipe.name)?,
        (None, None) => store.list()?.into_iter().find(|image| image.recipe().answers_to(name)),
        (found, _) => found,
    };
    match (stored, builtin) {
        (Some(image), Some(recipe)) if image.is_builtin() && *image.recipe() != recipe => {
            Ok(Found::Unbuilt(recipe.into()))
        }
        // The user's own image has taken a built-in's name, and may have another version.
        (Some(image), _) if name.contains('@') && !image.recipe().answers_to(name) => {
            let problem = format!("image {} has been replaced by another version", image.name());
            Err(Error::invalid("language", problem))
        }
        (Some(image), _) => Ok(Found::Stored(image.into())),
        (None, Some(recipe)) => Ok(Found::Unbuilt(recipe.into())),
        (None, None) => {
            let name = name.chars().take(100).collect();
            Err(Error::UnknownImage { name, known: names(store)?.into_iter().collect() })
        }
    }
}

pub(crate) fn names(store: &Store) -> Result<BTreeSet<String>, Error> {
    Ok(recipes(store)?.into_iter().map(|recipe| recipe.name).filter(|it| !is_owned(it)).collect())
}

pub(crate) fn owned_by(store: &Store, tenant: &str) -> Result<Vec<String>, Error> {
    let is_own = |name: &String| owned::check(tenant, name).is_some_and(|it| it.is_ok());
    Ok(recipes(store)?.into_iter().map(|recipe| recipe.name).filter(is_own).collect())
}

/// Whether an image runs the named language: it has that name or alias, or uses the same file
/// extension as the built-in image of that name, and has the version if one is named.
pub(crate) fn runs_language(recipe: &Recipe, name: &str) -> bool {
    let extension = |recipe: &Recipe| recipe.language.as_ref().map(|it| it.extensions[0].clone());
    let (language, version) = name.split_once('@').map_or((name, None), |(a, b)| (a, Some(b)));
    recipe.answers_to(name)
        || (version.is_none_or(|_| version == recipe.version())
            && Recipe::builtin(language).is_some_and(|it| extension(&it) == extension(recipe)))
}

/// Goes by the extension, and then by the shebang. Built-in languages take precedence.
pub(crate) fn language_of(
    store: &Store,
    path: &Path,
    source: &[u8],
) -> Result<Option<String>, Error> {
    let recipes = recipes(store)?;
    let lookup = |word: &str, list: fn(&Language) -> &[String]| {
        let has_word = |language| list(language).iter().any(|it| it.eq_ignore_ascii_case(word));
        let recipe =
            recipes.iter().find(|recipe| recipe.language.as_ref().is_some_and(has_word))?;
        Some(recipe.name.clone())
    };
    let by_extension = || lookup(path.extension()?.to_str()?, |language| &language.extensions);
    let by_shebang = || {
        let name = interpreter(source)?;
        let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        [name, unversioned].iter().find_map(|name| lookup(name, |language| &language.interpreters))
    };
    Ok(by_extension().or_else(by_shebang))
}

fn recipes(store: &Store) -> Result<Vec<Recipe>, Error> {
    let stored = store.list()?.into_iter().map(|image| image.recipe().clone());
    let mut builtins = Recipe::builtins();
    // The browser image also runs Python, so images without interpreters of their own go last.
    builtins
        .sort_by_key(|recipe| recipe.language.as_ref().is_none_or(|it| it.interpreters.is_empty()));
    Ok(builtins.into_iter().chain(stored).collect())
}

/// The interpreter named by a shebang such as `#!/usr/bin/env -S python3 -u`.
fn interpreter(source: &[u8]) -> Option<&str> {
    let line = str::from_utf8(source.split(|byte| *byte == b'\n').next()?).ok()?;
    let words = line.trim_start_matches('\u{feff}').strip_prefix("#!")?.split_whitespace();
    words
        .filter(|word| !word.starts_with('-') && !word.contains('='))
        .filter_map(|word| word.rsplit('/').next())
        .find(|name| *name != "env")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_known_by_its_extension_or_its_shebang() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path()).unwrap();
        let language = |path: &str, source: &str| {
            language_of(&store, path.as_ref(), source.as_bytes()).unwrap().unwrap_or_default()
        };
        assert_eq!(language("A.PY", ""), "python");
        assert_eq!(language("tool", "\u{feff}#!/usr/bin/env -S A=1 python3 -u\r\n"), "python");
        assert_eq!(language("tool.txt", "#! /usr/bin/python3.11"), "python");
        assert_eq!(language("tool", "print(1)\n#!/usr/bin/python"), "");
        let names = ["a.go", "a.js", "a.rb", "a.ts", "a.c", "a.cc", "a.rs", "A.java"];
        let expected = ["go", "javascript", "ruby", "typescript", "c", "cpp", "rust", "java"];
        assert_eq!(names.map(|name| language(name, "")), expected);
    }

    #[test]
    fn an_image_runs_a_language_with_a_version_only_if_it_has_that_version() {
        let data = Recipe::builtin("python-data").unwrap();
        let runs = ["py", "python@3.13", "python@3.11", "ruby"].map(|it| runs_language(&data, it));
        assert_eq!(runs, [true, true, false, false]);
    }
}
