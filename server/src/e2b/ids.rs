//! Ids and names in E2B's forms.

use oncevm_executor::unstable::snapshot_name;
use ring::rand::{SecureRandom, SystemRandom};

use crate::http::Problem;
use crate::tokens::hex;

const RANDOM_DIGITS: usize = 32;

/// A sandbox's id is part of a host name's first label, so it has no dot.
pub(super) fn outer(id: &str) -> String {
    id.replace('.', "-")
}

/// `None` if no sandbox can have this id.
pub(super) fn inner(id: &str) -> Option<String> {
    let (name, digits) = id.rsplit_once('-').map_or((None, id), |(name, it)| (Some(name), it));
    let is_id = digits.len() == RANDOM_DIGITS && digits.bytes().all(|it| it.is_ascii_hexdigit());
    is_id.then(|| name.map_or(digits.into(), |name| format!("{name}.{digits}")))
}

/// The port and the sandbox of a host name such as `8000-ID.example.com`.
pub(super) fn of_host(host: &str) -> Option<(u16, String)> {
    let (port, id) = host.split_once('.')?.0.split_once('-')?;
    Some((port.parse().ok()?, inner(id)?))
}

/// The name of the snapshot that holds a template, which is `NAME` or `NAME:TAG`.
pub(super) fn snapshot_of(template: &str) -> Result<String, Problem> {
    let untagged = template.strip_suffix(":default").unwrap_or(template);
    Ok(snapshot_name(&untagged.replacen(':', ".", 1))?)
}

pub(super) fn random() -> Result<String, Problem> {
    let mut bytes = [0; RANDOM_DIGITS / 2];
    SystemRandom::new().fill(&mut bytes).map_err(|_| Problem::panicked())?;
    Ok(hex(&bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_survives_a_host_name() {
        let digits = "0123456789abcdef".repeat(2);
        for id in [digits.clone(), format!("node-1.{digits}")] {
            assert_eq!(of_host(&format!("80-{}.a.test:8443", outer(&id))), Some((80, id)));
        }
        for host in ["api.a.test", "10-0-0-1.a.test", &format!("70000-{digits}.a"), &digits] {
            assert_eq!(of_host(host), None);
        }
    }
}
