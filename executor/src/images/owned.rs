//! Images that a tenant has built. To every other tenant, and in listings, they do not exist.

use crate::Error;

const PREFIX: &str = "owned+";

fn prefix_of(tenant: &str) -> String {
    format!("{PREFIX}{:.24}.", blake3::hash(tenant.as_bytes()).to_hex())
}

/// The name in the store for an image that only this tenant can use, and that it calls `name`.
pub fn owned_image_name(tenant: &str, name: &str) -> String {
    format!("{}{:.24}", prefix_of(tenant), blake3::hash(name.as_bytes()).to_hex())
}

pub(crate) fn is_owned(name: &str) -> bool {
    name.get(..PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
}

/// `None` for an image that no tenant owns.
pub(crate) fn check(tenant: &str, name: &str) -> Option<Result<(), Error>> {
    is_owned(name).then(|| match name.starts_with(&prefix_of(tenant)) {
        true => Ok(()),
        false => Err(Error::UnknownImage { name: format!("{name:.100}"), known: Vec::new() }),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_tenant_may_use_an_owned_image() {
        let name = owned_image_name("a", "app");
        assert!(check("a", &name).unwrap().is_ok() && check("a", "python").is_none());
        for (tenant, name) in [("b", &name), ("", &name), ("b", &name.to_uppercase())] {
            assert!(check(tenant, name).unwrap().is_err());
        }
    }
}
