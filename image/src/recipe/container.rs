//! What a container image says of how it is run.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Recipe;

/// The environment must fit in one message to the guest.
pub(crate) const MAX_ENV_BYTES: usize = 32 << 10;
/// Docker's `PATH`, for an image that sets none.
pub(crate) const CONTAINER_PATH: &str =
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Every lookup of an image reads its manifest.
const MAX_METADATA_BYTES: usize = 1 << 20;

/// The configuration of an image that came from `docker://` or from a Dockerfile.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Container {
    /// As the image has them. The recipe's `env` also has what follows from the user.
    pub env: BTreeMap<String, String>,
    /// `USER[:GROUP]`, or empty.
    pub user: String,
    /// Where commands start, or empty.
    pub working_dir: String,
    /// With `cmd`, what a job without code or arguments runs.
    pub entrypoint: Vec<String>,
    /// The default arguments of `entrypoint`.
    pub cmd: Vec<String>,
    /// By the name of a built-in language, the program on the image's `PATH` that runs it.
    pub interpreters: BTreeMap<String, String>,
    /// What runs a `RUN` that is in the shell's form, if not `/bin/sh -c`.
    pub shell: Vec<String>,
    /// Instructions for a build that starts from this image.
    pub on_build: Vec<String>,
    /// These four are only recorded.
    pub labels: BTreeMap<String, String>,
    /// Such as `80/tcp`.
    pub exposed_ports: BTreeSet<String>,
    /// Paths.
    pub volumes: BTreeSet<String>,
    /// A signal's name or number, or empty.
    pub stop_signal: String,
}

impl Container {
    pub(crate) fn check_size(&self) -> Result<(), String> {
        let labels = self.labels.iter().flat_map(|(name, value)| [name, value]);
        let texts = labels.chain(&self.exposed_ports).chain(&self.volumes);
        match texts.map(String::len).sum::<usize>() {
            0..=MAX_METADATA_BYTES => Ok(()),
            _ => Err("the labels, ports and volumes are larger than 1 MiB in all".into()),
        }
    }
}

impl Recipe {
    /// The start of a recipe for a container image, whose programs expect more room than a snippet.
    pub(crate) fn for_container(name: &str) -> Recipe {
        let mut recipe = Recipe::blank(name);
        let machine = &mut recipe.machine;
        (machine.memory_mib, machine.writable_mib, machine.processes) = (512, 256, 1024);
        Recipe { container: Some(Container::default()), ..recipe }
    }

    /// This recipe with a built-in language, which starts cold in the image's own interpreter.
    /// `None` if the image has no such interpreter.
    pub fn with_interpreter(&self, language: &str) -> Option<Recipe> {
        let builtin = Recipe::builtin(language).filter(|_| !language.contains('@'))?;
        let program = self.container.as_ref()?.interpreters.get(&builtin.name)?;
        let mut language = builtin.language?;
        language.command = vec![program.clone(), format!("main.{}", language.extensions[0])];
        (language.runner, language.context, language.packages, language.version) =
            Default::default();
        Some(Recipe { language: Some(language), ..self.clone() })
    }
}
