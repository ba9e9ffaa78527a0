//! Host functions: JSON in and out, served by a closure or a webhook.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Mutex;

use serde_json::Value;

use crate::{Holder, Upstream};

type Closure = dyn Fn(&Call) -> Result<Value, Box<dyn Error + Send + Sync>> + Send + Sync;

/// One call of a host function.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// The grant's name.
    pub name: String,
    /// The caller. The host sets this, so it can be trusted.
    pub holder: Holder,
    /// Whatever the guest sent.
    pub arguments: Value,
}

pub(crate) enum Function {
    /// A closure, and the number of unfinished calls per tenant.
    Closure(Box<Closure>, Mutex<HashMap<String, usize>>),
    Webhook(Upstream),
}
