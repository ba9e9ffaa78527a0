//! A line for each tenant, in which requests wait before they ask the executor for a place.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

use crate::util::lock;

/// Each tenant's requests take turns, in the order in which they came.
#[derive(Default)]
pub(crate) struct Turns(Mutex<HashMap<String, Arc<Semaphore>>>);

impl Turns {
    /// One for each core, since the limits are on wall time, which more would use up.
    pub(crate) fn of(&self, tenant: &str) -> Arc<Semaphore> {
        let new = || Semaphore::new(std::thread::available_parallelism().map_or(1, NonZero::get));
        lock(&self.0).entry(tenant.into()).or_insert_with(|| new().into()).clone()
    }
}
