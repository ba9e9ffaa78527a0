//! Counts a grant's uses and bytes against its limits.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use crate::Grant;
use crate::http::Failure;
use crate::network::Dialer;

/// One VM's grant, as it is defined now.
#[derive(Clone)]
pub(crate) struct Account {
    pub(crate) name: String,
    pub(crate) grant: Grant,
    pub(crate) dialer: Dialer,
    pub(super) usage: Arc<Usage>,
}

/// What the VM has used of it, which outlasts a new definition.
#[derive(Default)]
pub(super) struct Usage {
    uses: AtomicU64,
    lookups: AtomicU64,
    pub(super) bytes: AtomicU64,
    /// Whether the VM does not have it now.
    pub(super) is_revoked: AtomicBool,
    /// Whether the VM has given it up, so that no new definition brings it back.
    pub(super) is_withdrawn: AtomicBool,
}

impl Account {
    /// Lookups have a count of their own, so that a connection by name is still one use.
    pub(super) fn spend_use(&self, is_lookup: bool) -> Result<(), Failure> {
        let (Grant { max_uses, max_bytes, .. }, usage) = (&self.grant, &self.usage);
        self.check_not_revoked().map_err(Failure::forbidden)?;
        if usage.bytes.load(SeqCst) >= *max_bytes {
            return Err(self.out_of_bytes().into());
        }
        let (count, what) =
            if is_lookup { (&usage.lookups, "lookups") } else { (&usage.uses, "uses") };
        let spent = count.fetch_update(SeqCst, SeqCst, |it| (it < *max_uses).then(|| it + 1));
        let refusal = |_| format!("the grant {} has had its {max_uses} {what}", self.name);
        spent.map(drop).map_err(|count| Failure::new(429, refusal(count)))
    }

    pub(super) fn check_not_revoked(&self) -> io::Result<()> {
        if self.usage.is_revoked.load(SeqCst) {
            return Err(io::Error::other(format!("the grant {} has been taken away", self.name)));
        }
        Ok(())
    }

    pub(super) fn out_of_bytes(&self) -> io::Error {
        let problem = format!("the grant {} has had its {} bytes", self.name, self.grant.max_bytes);
        io::Error::new(ErrorKind::QuotaExceeded, problem)
    }
}
