//! Counts a grant's uses and bytes against its limits.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::Grant;
use crate::http::Failure;

/// One VM's usage of one grant.
pub(crate) struct Account {
    pub(crate) name: String,
    pub(crate) grant: Grant,
    uses: AtomicU64,
    pub(super) bytes: AtomicU64,
}

impl Account {
    pub(super) fn new(name: &str, grant: &Grant) -> Self {
        Self { name: name.into(), grant: grant.clone(), uses: 0.into(), bytes: 0.into() }
    }

    pub(super) fn spend_use(&self) -> Result<(), Failure> {
        let Grant { max_uses, max_bytes, .. } = self.grant;
        if self.bytes.load(SeqCst) >= max_bytes {
            return Err(self.out_of_bytes().into());
        }
        let spent = self.uses.fetch_update(SeqCst, SeqCst, |it| (it < max_uses).then(|| it + 1));
        let refusal = |_| format!("the grant {} has had its {max_uses} uses", self.name);
        spent.map(drop).map_err(|count| Failure::new(429, refusal(count)))
    }

    pub(super) fn out_of_bytes(&self) -> io::Error {
        let problem = format!("the grant {} has had its {} bytes", self.name, self.grant.max_bytes);
        io::Error::new(ErrorKind::QuotaExceeded, problem)
    }
}
