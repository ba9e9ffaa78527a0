//! The grants of a running sandbox, which can only become fewer.

use std::sync::OnceLock;

use super::Sandbox;
use crate::job::grants::Endpoint;
use crate::{Error, lock};

pub(super) struct LiveGrants {
    /// Each set that it has had, at the index of its length. All are kept, so that they can be lent.
    sets: Box<[OnceLock<Vec<String>>]>,
    endpoint: Option<Endpoint>,
}

impl LiveGrants {
    pub(super) fn new(names: &[String], endpoint: Option<Endpoint>) -> Self {
        let sets = names.iter().map(|_| OnceLock::new()).chain([names.to_vec().into()]).collect();
        Self { sets, endpoint }
    }
}

impl Sandbox {
    /// The names of the grants that it has now, which all its programs share.
    pub fn grants(&self) -> &[String] {
        self.grants.sets.iter().find_map(OnceLock::get).map_or(&[], Vec::as_slice)
    }

    /// Gives up all grants but these, for good, and cuts the connections that use them. Later copies
    /// have the same. It fails, and changes nothing, if the sandbox lacks one of `names`.
    pub fn narrow_grants(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Result<(), Error> {
        let _active = self.activity.begin()?;
        // A pause holds this too, so it saves the new grants or has ended the sandbox by now.
        let stored = lock(&self.stored);
        self.session.check()?;
        let kept = self.select_grants(names)?;
        if let Some(endpoint) =
            self.grants.endpoint.as_ref().filter(|_| kept.len() < self.grants().len())
        {
            endpoint.keep_only(&kept, &self.session);
            self.grants.sets[kept.len()].get_or_init(|| kept);
        }
        self.store_grants(stored.as_ref())
    }

    /// Those of its grants that `names` has in any letter case. It fails if there is another name.
    #[doc(hidden)]
    pub fn select_grants(
        &self,
        names: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Vec<String>, Error> {
        let names = Vec::from_iter(names.into_iter().map(|it| it.as_ref().to_ascii_lowercase()));
        let held = self.grants();
        if let Some(name) = names.iter().find(|name| !held.contains(name)) {
            let name: String = name.chars().take(64).collect();
            let problem = format!("the sandbox has none named {name:?}, and can only lose grants");
            return Err(Error::invalid("grants", problem));
        }
        Ok(held.iter().filter(|name| names.contains(name)).cloned().collect())
    }
}
