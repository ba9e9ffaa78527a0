//! The state that an executor, its clones and its sandboxes share.

use std::sync::Arc;

use crate::admission::Admission;
use crate::images::golden::BuildContext;
use crate::job::execute::Services;
use crate::pool::{PoolProvider, Reaper};
use crate::saved::Catalog;

pub(crate) struct Shared {
    // Fields drop in order: used VMs go before their pools.
    pub(crate) reaper: Reaper,
    pub(crate) provider: PoolProvider,
    pub(crate) admission: Arc<Admission>,
    pub(crate) services: Services,
    pub(crate) saved: Catalog,
    pub(crate) context: BuildContext,
    /// The prefix of sandbox ids.
    pub(crate) name: Option<String>,
    #[cfg(feature = "tokio")]
    pub(crate) task_context: Option<crate::scheduler::on_tokio::ContextHook>,
}
