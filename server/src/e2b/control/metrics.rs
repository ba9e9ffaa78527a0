//! A sandbox's metrics. Each request adds a sample, so a sandbox that nobody watches pays nothing.

use std::time::SystemTime;

use oncevm_executor::SandboxUsage;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::sandboxes::Named;
use crate::e2b::wire::{Answer, ok};
use crate::http::{Parameter, Query};
use crate::lifecycle::{Found, SandboxId, too_many_requests};
use crate::util::{lock, timestamp};

const MAX_SAMPLES: usize = 720;

pub(super) async fn get(Named(named): Named<SandboxId>, query: Query) -> Answer {
    let time = |name| query.parse::<u64>(Parameter::query(name, ""), "a time in seconds");
    let range = time("start")?.unwrap_or(0)..=time("end")?.unwrap_or(u64::MAX);
    let Found::Running(entry) = named.find().await? else { return ok(&json!([])) };
    let permit = entry.requests.clone().try_acquire_owned().map_err(|_| too_many_requests())?;
    let sample = move || {
        let _guards = (named, permit);
        let (usage, vcpus) = (entry.sandbox.usage()?, entry.sandbox.machine().vcpus.unwrap_or(1));
        let mut samples = lock(&entry.samples);
        samples.push_back((SystemTime::now(), usage));
        // One more than is shown: it says what had been used before the first.
        let mut before = match samples.len() > MAX_SAMPLES {
            true => samples.pop_front().map(|(time, usage)| (time, usage.cpu_ms)),
            false => None,
        };
        let mut shown = Vec::new();
        for &(time, usage) in samples.iter() {
            let earlier = before.replace((time, usage.cpu_ms));
            let (since, cpu_ms) = earlier.unwrap_or((entry.registered_at, 0.0));
            let wall_ms = time.duration_since(since).unwrap_or_default().as_secs_f64() * 1000.0;
            let load = (usage.cpu_ms - cpu_ms) / wall_ms.max(1.0) / f64::from(vcpus);
            let seconds = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
            if range.contains(&seconds) {
                shown.push(describe((time, seconds), &usage, vcpus, load.clamp(0.0, 1.0)));
            }
        }
        ok(&shown.into())
    };
    spawn_blocking(sample).await?
}

fn describe(
    (time, seconds): (SystemTime, u64),
    usage: &SandboxUsage,
    vcpus: u32,
    load: f64,
) -> Value {
    json!({
        "timestamp": timestamp(time),
        "timestampUnix": seconds,
        "cpuCount": vcpus,
        "cpuUsedPct": load * 100.0,
        "memUsed": usage.memory_used_bytes,
        "memTotal": usage.memory_bytes,
        "memCache": usage.memory_cached_bytes,
        "diskUsed": usage.disk_used_bytes,
        "diskTotal": usage.disk_bytes,
    })
}
