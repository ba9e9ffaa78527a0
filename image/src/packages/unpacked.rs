//! Packages as plain files, for a guest that is already running and so cannot mount a volume.

use std::path::{Path, PathBuf};

use super::staging::{BuildTools, Staging, read_text};
use super::{Packages, Wanted, ecosystem_of, npm, pypi};
use crate::host::files;
use crate::progress::Steps;
use crate::recipe::Ecosystem;
use crate::{Error, Guests, Image, Language};

/// The interpreter that a guest has, with its version as three numbers.
#[derive(Clone, Copy, Debug)]
pub enum Runtime<'a> {
    /// CPython, and the version of its C library.
    Python(&'a str, &'a str),
    /// Node.js.
    Node(&'a str),
}

/// Installed packages in a directory.
#[derive(Debug)]
pub struct Unpacked {
    /// It has `lib` and `bin` for Python, and `node_modules` for Node.
    pub root: PathBuf,
    /// All that is in it, from there. A directory comes before what it holds.
    pub paths: Vec<PathBuf>,
}

impl Image {
    /// The same image, whose packages are those for `runtime`. It must never be published.
    pub fn with_runtime(&self, runtime: Runtime) -> Result<Image, Error> {
        let ecosystem = match runtime {
            Runtime::Python(python, glibc) => {
                Ecosystem::Pypi { python: python.into(), glibc: glibc.into() }
            }
            Runtime::Node(node) => Ecosystem::Npm { node: node.into() },
        };
        let problem = "the guest's interpreter is not a release for glibc".into();
        ecosystem.check().map_err(|_| Error::Packages { field: "packages", problem })?;
        let mut image = self.clone();
        let language = image.manifest.recipe.language.get_or_insert_with(|| Language {
            extensions: vec!["sh".into()],
            ..Language::default()
        });
        language.packages = Some(ecosystem);
        Ok(image)
    }
}

impl Unpacked {
    /// Installs them in the empty directory `work`.
    pub(crate) fn install(
        packages: &Packages,
        image: &Image,
        (guests, tools): (&dyn Guests, BuildTools),
        work: &Path,
        steps: &Steps,
    ) -> Result<Self, Error> {
        let staging = Staging::new(image, guests, tools, work, steps, "packages")?;
        steps.begin("Downloading packages", None);
        match (&packages.wanted, ecosystem_of(image.recipe())) {
            (Wanted::Pypi(wanted), Some(Ecosystem::Pypi { python, glibc })) => {
                pypi::unpack(wanted, python, glibc, &staging).map(drop)
            }
            (Wanted::Npm(wanted), Some(Ecosystem::Npm { node })) => {
                npm::install(wanted, node, &staging).map(drop)
            }
            _ => Err(staging.request_error("only pip's and npm's can be added later".into())),
        }?;
        staging.make_readable()?;
        let (root, mut paths) = (staging.volume.path().to_owned(), Vec::new());
        files::walk(&root, &mut |path, _| {
            paths.extend(path.strip_prefix(&root).ok().map(PathBuf::from));
            Ok(())
        })?;
        paths.sort();
        paths.retain(|path| *path != *"");
        Ok(Self { root, paths })
    }

    /// Whether it has this path, and not only by way of a link.
    pub fn has(&self, path: &Path) -> bool {
        self.paths.binary_search_by(|other| other.as_path().cmp(path)).is_ok()
    }

    /// The text of one of its files. Anything else reads as empty.
    pub fn read(&self, path: &Path) -> String {
        if self.has(path) { read_text(&self.root.join(path)) } else { String::new() }
    }
}
