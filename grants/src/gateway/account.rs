//! Counts a grant's uses and bytes against its limits.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use crate::Grant;
use crate::http::Failure;

/// One VM's grant, as it is defined now.
pub(crate) struct Account {
    pub(crate) name: String,
    pub(crate) grant: Grant,
    pub(super) usage: Arc<Usage>,
}

/// What the VM has used of it, which outlasts a new definition.
#[derive(Default)]
pub(super) struct Usage {
    uses: AtomicU64,
    pub(super) bytes: AtomicU64,
    pub(super) is_revoked: AtomicBool,
}

impl Account {
    pub(super) fn spend_use(&self) -> Result<(), Failure> {
        let Grant { max_uses, max_bytes, .. } = self.grant;
        if self.usage.bytes.load(SeqCst) >= max_bytes {
            return Err(self.out_of_bytes().into());
        }
        let spent =
            self.usage.uses.fetch_update(SeqCst, SeqCst, |it| (it < max_uses).then(|| it + 1));
        let refusal = |_| format!("the grant {} has had its {max_uses} uses", self.name);
        spent.map(drop).map_err(|count| Failure::new(429, refusal(count)))
    }

    pub(super) fn out_of_bytes(&self) -> io::Error {
        let problem = format!("the grant {} has had its {} bytes", self.name, self.grant.max_bytes);
        io::Error::new(ErrorKind::QuotaExceeded, problem)
    }
}
