//! Landlock, with no rule: whatever this kernel can forbid is forbidden.

use landlock::{ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetStatus, Scope};

use crate::error::{Context, Error};

const NEWEST: ABI = ABI::V6;

pub(super) fn enter() -> Result<(), Error> {
    let restricted = Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST))
        .and_then(|rules| rules.handle_access(AccessNet::from_all(NEWEST)))
        .and_then(|rules| rules.scope(Scope::from_all(NEWEST)))
        .and_then(Ruleset::create)
        .and_then(|rules| rules.restrict_self())
        .context("apply Landlock")?;
    // The crate is best-effort, and silently enforces nothing on a kernel without Landlock.
    match restricted.ruleset {
        RulesetStatus::NotEnforced => {
            Err(Error::new("this kernel has no Landlock, or it is off".into()))
        }
        _ => Ok(()),
    }
}
