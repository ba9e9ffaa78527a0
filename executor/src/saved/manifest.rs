//! The JSON file that describes a saved sandbox. It is stored data: `docs/saved-format.md` has its
//! fields, and a new one needs a default.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, SystemTime};

use oncevm_image::SavedSlot;
use serde::{Deserialize, Serialize};

use super::identity::{Lifecycle, SandboxSecret};
use crate::{Error, Machine};

pub(crate) const MANIFEST: &str = "sandbox.json";
pub(crate) const FORMAT: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) format: u32,
    pub(crate) tenant: String,
    /// The id of the sandbox that was saved.
    pub(crate) sandbox: String,
    /// In milliseconds since 1970.
    pub(crate) saved_at_ms: u64,
    /// That of the executor that saved it, so that no other's setting removes it sooner.
    pub(crate) retention_ms: u64,
    /// What it takes beside the files that it shares with its image.
    pub(crate) size_bytes: u64,
    /// The build of oncevm that can use its memory.
    pub(crate) release: String,
    pub(crate) image: String,
    pub(crate) image_name: String,
    pub(crate) machine: Machine,
    pub(crate) user: Option<String>,
    pub(crate) cwd: Option<String>,
    /// Without the variables that its grants add.
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) packages: Vec<String>,
    pub(crate) grants: Vec<String>,
    pub(crate) lifetime_ms: u64,
    pub(crate) idle_ms: u64,
    /// No process has had a higher id.
    pub(crate) last_process: u32,
    /// Why it has no baseline for a patch.
    pub(crate) baseline_lost: Option<String>,
    /// When it first started, if that is known.
    pub(crate) started_at_ms: Option<u64>,
    /// Whether its memory must not be used.
    #[serde(default)]
    pub(crate) files_only: bool,
    /// A snapshot has neither of these.
    #[serde(default)]
    pub(crate) lifecycle: Lifecycle,
    pub(crate) secret: Option<SandboxSecret>,
}

/// A paused sandbox, or a named snapshot of one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SavedSandbox {
    /// The sandbox's id, or the snapshot's name.
    pub name: String,
    /// The id of the sandbox that was saved.
    pub sandbox: String,
    /// The digest of its image.
    pub image: String,
    /// The name of its image.
    pub image_name: String,
    /// The size of its VM.
    pub machine: Machine,
    /// Its default user, if not the image's.
    pub user: Option<String>,
    /// Its default working directory, if it was given one.
    pub cwd: Option<String>,
    /// The names of its grants.
    pub grants: Vec<String>,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// When it was saved.
    pub saved_at: SystemTime,
    /// How long it is kept from now on, unless it is used.
    pub time_left: Duration,
    /// The disk space that it takes, without the files that it shares with its image.
    pub size_bytes: u64,
    /// Whether it was resumed after `saved_at`, and then lost its VM, as when its host crashed.
    pub is_rolled_back: bool,
    /// When the sandbox first started.
    pub started_at: SystemTime,
    /// The lifetime that it gets by default when it is started again.
    pub lifetime: Duration,
    #[doc(hidden)]
    pub lifecycle: Lifecycle,
    #[doc(hidden)]
    pub secret: Option<SandboxSecret>,
}

impl Manifest {
    /// `None` if the directory has gone.
    pub(crate) fn read(directory: &Path) -> Result<Option<Self>, Error> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let path = directory.join(MANIFEST);
        let unreadable = |problem: String| Error::Os {
            operation: "read a saved sandbox",
            cause: io::Error::new(ErrorKind::InvalidData, format!("{}: {problem}", path.display())),
        };
        let bytes = match fs::read(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes.map_err(|cause| unreadable(cause.to_string()))?,
        };
        let malformed = |cause: serde_json::Error| unreadable(cause.to_string());
        match serde_json::from_slice(&bytes).map_err(malformed)? {
            Header { format: FORMAT } => {
                serde_json::from_slice(&bytes).map(Some).map_err(malformed)
            }
            Header { format } => {
                Err(unreadable(format!("it has format {format}, which needs a later oncevm")))
            }
        }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        serde_json::to_vec_pretty(self).expect("a manifest is plain data")
    }

    fn saved_at(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.saved_at_ms)
    }

    pub(crate) fn started_at(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH
            + Duration::from_millis(self.started_at_ms.unwrap_or(self.saved_at_ms))
    }

    /// Zero once it has expired.
    pub(crate) fn time_left(&self, slot: &SavedSlot) -> Duration {
        let last_use = slot.last_use().map_or(self.saved_at(), |it| it.max(self.saved_at()));
        Duration::from_millis(self.retention_ms)
            .saturating_sub(last_use.elapsed().unwrap_or_default())
    }

    pub(crate) fn describe(self, slot: &SavedSlot) -> SavedSandbox {
        SavedSandbox {
            name: slot.name(),
            saved_at: self.saved_at(),
            time_left: self.time_left(slot),
            is_rolled_back: slot.was_resumed(),
            started_at: self.started_at(),
            lifetime: Duration::from_millis(self.lifetime_ms),
            lifecycle: self.lifecycle,
            secret: self.secret,
            sandbox: self.sandbox,
            image: self.image,
            image_name: self.image_name,
            machine: self.machine,
            user: self.user,
            cwd: self.cwd,
            grants: self.grants,
            labels: self.labels,
            size_bytes: self.size_bytes,
        }
    }
}
