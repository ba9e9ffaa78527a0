//! Settings that come from the image in `root.from`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Container, Recipe};

/// The settings that an image inherits from its base, unless its recipe overrides them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Inherited {
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) user: Option<[u32; 2]>,
    /// Only for a recipe that has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) container: Option<Container>,
}

impl Inherited {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The recipe as it is stored and run.
    pub(crate) fn apply_to(&self, recipe: &Recipe) -> Recipe {
        let mut filled = recipe.clone();
        filled.env = self.env.clone().into_iter().chain(filled.env).collect();
        filled.machine.user = filled.machine.user.or(self.user);
        filled.container = self.container.clone().or(filled.container);
        if let Some(base) = &mut filled.root.from {
            base.recipe_dir = None;
        }
        for binary in filled.root.binaries.values_mut() {
            binary.source = None;
        }
        filled
    }
}
