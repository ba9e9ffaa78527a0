//! What a service needs to know of a sandbox, whether that runs or is paused.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a service does when a sandbox's lifetime or idle time is up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    /// It ends.
    #[default]
    Destroy,
    /// It is paused.
    Pause,
    /// It is paused, and will boot from its files.
    PauseFiles,
}

/// How a service treats a sandbox. The executor only keeps this, and leaves time for the pause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lifecycle {
    /// What happens when its time is up.
    pub on_timeout: OnTimeout,
    /// Whether a request to it resumes it.
    pub auto_resume: bool,
}

/// Random text from which a service derives the sandbox's own tokens. No guest ever sees it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SandboxSecret(pub String);

impl fmt::Debug for SandboxSecret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("SandboxSecret")
    }
}
