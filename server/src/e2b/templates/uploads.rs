//! The archives that clients upload for a build's copies. They are kept for an hour.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use oncevm_image::TempDir;
use subtle::ConstantTimeEq;

use crate::e2b::ids;
use crate::http::{Code, Problem};
use crate::service::Service;
use crate::util::lock;

const RETENTION: Duration = Duration::from_secs(3600);
const MAX_PER_TENANT: usize = 4096;
const FILE: &str = "archive";

/// By tenant, and by the hash that the client has given them.
#[derive(Default)]
pub(super) struct Uploads(Mutex<HashMap<String, HashMap<String, Arc<Upload>>>>);

pub(super) struct Upload {
    /// The secret in its URL, since clients send no key with the archive.
    pub(super) token: String,
    last_use: Mutex<Instant>,
    /// The directory that has it, once it is complete.
    stored: OnceLock<TempDir>,
    bytes: AtomicU64,
}

impl Uploads {
    /// Finds or begins one.
    pub(super) fn announce(&self, tenant: &str, hash: &str) -> Result<Arc<Upload>, Problem> {
        if !(1..=128).contains(&hash.len()) || !hash.bytes().all(|it| it.is_ascii_alphanumeric()) {
            return Err(Problem::invalid("hash", "it must be up to 128 letters and digits"));
        }
        let (token, mut all) = (ids::random()?, lock(&self.0));
        let own = all.entry(tenant.into()).or_default();
        if own.len() >= MAX_PER_TENANT {
            return Err(Problem::new(Code::Overloaded, "the tenant has too many uploads"));
        }
        let (last_use, stored, bytes) = (Instant::now().into(), OnceLock::new(), 0.into());
        let upload =
            own.entry(hash.into()).or_insert(Arc::new(Upload { token, last_use, stored, bytes }));
        *lock(&upload.last_use) = Instant::now();
        Ok(upload.clone())
    }

    pub(super) fn complete(&self, tenant: &str, hash: &str) -> Option<Arc<Upload>> {
        lock(&self.0).get(tenant)?.get(hash).filter(|it| it.is_complete()).cloned()
    }

    /// Its tenant, and the upload.
    pub(super) fn with_token(&self, token: &str) -> Option<(String, Arc<Upload>)> {
        lock(&self.0).iter().find_map(|(tenant, own)| {
            let found = own.values().find(|it| it.token.as_bytes().ct_eq(token.as_bytes()).into());
            Some((tenant.clone(), found?.clone()))
        })
    }

    /// It blocks. All of a tenant's archives together may be as large as its ceiling on a disk.
    pub(super) fn receive(
        &self,
        service: &Service,
        (tenant, upload): (&str, &Upload),
        mut body: impl Read,
    ) -> Result<(), Problem> {
        let (directory, limit) =
            (service.executor.temp_dir()?, service.ceilings(tenant).disk_mib << 20);
        let failed = |error: io::Error| {
            Problem::invalid("request", format_args!("it cannot be stored: {error}"))
        };
        let (mut file, mut own) = (File::create(directory.path().join(FILE)).map_err(failed)?, 0);
        let outcome = loop {
            let copied = match io::copy(&mut (&mut body).take(1 << 20), &mut file) {
                Ok(0) => break Ok(()),
                Ok(copied) => copied,
                Err(error) => break Err(failed(error)),
            };
            own += copied;
            upload.bytes.fetch_add(copied, Ordering::Relaxed);
            if self.bytes_of(tenant) > limit {
                let detail =
                    "the tenant's uploads of the last hour are larger than ceilings.disk_mib";
                break Err(Problem::new(Code::RequestTooLarge, detail));
            }
        };
        if outcome.is_err() || upload.stored.set(directory).is_err() {
            upload.bytes.fetch_sub(own, Ordering::Relaxed);
        }
        outcome
    }

    fn bytes_of(&self, tenant: &str) -> u64 {
        let all = lock(&self.0);
        all.get(tenant).into_iter().flatten().map(|(_, it)| it.bytes.load(Ordering::Relaxed)).sum()
    }

    /// It blocks.
    pub(super) fn remove_old(&self) {
        let is_old = |it: &Arc<Upload>| {
            Arc::strong_count(it) == 1 && lock(&it.last_use).elapsed() > RETENTION
        };
        let mut all = lock(&self.0);
        let old =
            Vec::from_iter(all.values_mut().flat_map(|own| own.extract_if(|_, it| is_old(it))));
        // Their files are removed without the lock.
        drop(all);
        drop(old);
    }
}

impl Upload {
    pub(super) fn is_complete(&self) -> bool {
        self.stored.get().is_some()
    }

    pub(super) fn open(&self) -> io::Result<File> {
        File::open(self.stored.get().ok_or(io::ErrorKind::NotFound)?.path().join(FILE))
    }
}
