//! The options of a cell. Its runner gets them in a line before the source.

use std::borrow::Cow;

use oncevm_image::Recipe;

use super::{Job, Mode};
use crate::Error;
use crate::random::hex;

/// No source starts with this.
const HEADER: char = '\x01';

impl Job {
    /// Runs the cell in this [context](crate::Sandbox::create_context) of its sandbox.
    pub fn context(self, id: u32) -> Self {
        Self { context: id, ..self }
    }

    /// Makes a cell display its value, [marked](crate::DisplayData::is_result), in place of giving a
    /// result. Lists, dictionaries, data frames and figures are also displayed as JSON.
    pub fn rich_results(self) -> Self {
        Self { rich_results: true, ..self }
    }

    /// For a job that the image's own runner gets.
    pub(super) fn check_cell_options(&self, recipe: &Recipe) -> Result<(), Error> {
        let field = match (self.context, self.rich_results, self.cell_env.is_empty()) {
            (1.., ..) => return Err(Error::invalid("context", "only a sandbox's cells have one")),
            (_, true, _) => "rich_results",
            (.., false) => "env",
            _ => return Ok(()),
        };
        if self.effective_mode() != Mode::Cell {
            return Err(Error::invalid(field, "only mode cell has this"));
        } else if recipe.language.as_ref().is_none_or(|it| it.context.is_none()) {
            let problem =
                format!("the cells of image {} cannot have this; rebuild it", recipe.name);
            return Err(Error::invalid(field, problem));
        }
        Ok(())
    }

    pub(super) fn cell_source(&self) -> Option<Cow<'_, [u8]>> {
        let code = self.code.as_deref().filter(|_| self.effective_mode() == Mode::Cell)?;
        let variable = |(name, value)| format!("env={}", hex(format!("{name}={value}").as_bytes()));
        let rich = self.rich_results.then(|| "rich".into());
        let words = Vec::from_iter(self.cell_env.iter().map(variable).chain(rich));
        Some(match words.is_empty() {
            true => code.into(),
            false => [format!("{HEADER}{}\n", words.join(" ")).as_bytes(), code].concat().into(),
        })
    }
}
