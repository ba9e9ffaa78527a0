//! Jobs on container images, which have interpreters and a command but no language of their own.

use std::borrow::Cow;

use oncevm_image::Recipe;
use oncevm_protocol::paths;

use super::{Job, Mode};
use crate::Error;

/// Nearly every image has it, so it says least of what the image is for.
const SHELL: &str = "bash";

impl Job {
    /// Whether it gives no code, so that a container image would run a command.
    pub(crate) fn lacks_code(&self) -> bool {
        self.code.is_none()
            && self.inputs.is_none()
            && self.mode.is_none_or(|mode| mode == Mode::Command)
    }

    /// Takes what it leaves out from a container image's configuration. A command stays in the
    /// workspace if files were put there for it.
    pub(crate) fn fill_from_container(&mut self, recipe: &Recipe, has_files: bool) {
        let Some(container) = recipe.container.as_ref().filter(|_| self.lacks_code()) else {
            return;
        };
        self.mode = Some(Mode::Command);
        // The image's own command expects the root where there is no WORKDIR.
        let has_dir = self.args.is_empty() || !container.working_dir.is_empty();
        if self.args.is_empty() {
            self.args = [&*container.entrypoint, &container.cmd].concat();
        }
        if self.cwd.is_none() && !has_files && has_dir {
            self.cwd = Some(format!("/{}", container.working_dir.trim_start_matches('/')));
        }
    }

    /// For a sandbox that starts with files: its commands start there, and not where a container
    /// image would have them.
    pub(crate) fn keep_to_files(&mut self, recipe: &Recipe) {
        if recipe.container.is_some() && !self.files.is_empty() {
            self.cwd.get_or_insert(paths::WORKSPACE.into());
        }
    }

    /// The image's recipe, with the language of this job's code if only an interpreter of the image
    /// provides it.
    pub(crate) fn recipe_for_code<'a>(&self, recipe: &'a Recipe) -> Result<Cow<'a, Recipe>, Error> {
        let (None, Some(container), Some(_)) = (&recipe.language, &recipe.container, &self.code)
        else {
            return Ok(Cow::Borrowed(recipe));
        };
        let image = recipe.shown_name();
        if matches!(self.effective_mode(), Mode::Function | Mode::Cell) {
            let problem =
                format!("image {image} has no runner, so it runs only scripts and commands");
            return Err(Error::invalid("mode", problem));
        }
        let all = Vec::from_iter(container.interpreters.keys().map(String::as_str));
        let others = Vec::from_iter(all.iter().copied().filter(|name| *name != SHELL));
        let language =
            match (self.language.as_deref().filter(|it| !recipe.answers_to(it)), &others[..]) {
                (Some(language), _) | (None, &[language]) => language,
                (None, []) => SHELL,
                (None, _) => {
                    let problem = format!("image {image} runs {}; name one", all.join(", "));
                    return Err(Error::invalid("language", problem));
                }
            };
        recipe.with_interpreter(language).map(Cow::Owned).ok_or_else(|| {
            Error::invalid("language", format!("image {image} has no interpreter for {language:?}"))
        })
    }
}
