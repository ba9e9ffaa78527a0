//! Decides whether and when work may start: the queue, and each tenant's quotas.

pub(crate) mod disk_shares;
pub(crate) mod queue;
pub(crate) mod quota;
pub(crate) mod sandbox_quota;
pub(crate) mod shares;
pub(crate) mod volume_shares;
