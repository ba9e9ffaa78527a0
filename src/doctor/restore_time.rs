//! Times each call of a restore, and names the fix for one that stalls.

use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use oncevm_vmm::{Host, cgroup_lock, time_calls};

use super::bare_guest::BareGuest;
use super::check::{Check, Level};

const SAMPLES: usize = 20;
/// The kernel's cgroup lock is slow only for whoever has not just taken it.
const PAUSE: Duration = Duration::from_millis(100);
/// No call has this much work to do, and a grace period takes longer.
const STALL: Duration = Duration::from_millis(2);

const GRACE_PERIOD_FIX: &str = "the host kernel seems to wait for an RCU grace period. Try `echo 1 \
    | sudo tee /sys/kernel/rcu_expedited`. A pool keeps the wait off a job's path. Please report it";
const BUSY_FIX: &str = "run this again on an idle host, and report it if it stays";

/// A call's name, and its time in each restore.
type Samples = (&'static str, Vec<Duration>);

pub(super) fn checks(host: &Host) -> Vec<Check> {
    match measure(host) {
        Ok(calls) => judge(calls),
        Err(error) => vec![Check::failed("restore", &*error)],
    }
}

fn measure(host: &Host) -> Result<Vec<Samples>> {
    let mut guest = BareGuest::boot(host)?;
    guest.wait_for_steps("after a boot")?;
    let (template, _directory) = guest.save(host)?;
    let mut calls: Vec<Samples> = Vec::new();
    for sample in 0..SAMPLES {
        thread::sleep(PAUSE);
        let (_ours, channel) = UnixStream::pair()?;
        let (clone, laps) = time_calls(|| template.restore(channel));
        clone?;
        for (name, time) in laps {
            if !calls.iter().any(|call| call.0 == name) {
                calls.push((name, vec![Duration::ZERO; SAMPLES]));
            }
            calls.iter_mut().filter(|call| call.0 == name).for_each(|call| call.1[sample] += time);
        }
    }
    Ok(calls)
}

fn judge(mut calls: Vec<Samples>) -> Vec<Check> {
    let total = |sample| calls.iter().map(|(_, times)| times[sample]).sum();
    let mut totals = Vec::from_iter((0..SAMPLES).map(total));
    let summary = format!("{}, over {SAMPLES} restores of 256 MiB", describe(&mut totals));
    let check = |(name, times): &mut Samples| {
        let detail = format!("{}  {name}", describe(times));
        // A stall that hits a quarter of the restores here may hit most of them under load.
        if times[SAMPLES * 3 / 4] < STALL {
            return Check::new("restore call", Level::Ok, detail);
        }
        Check::new("restore call", Level::Warning, format!("{detail} STALLS")).fix(fix_for(name))
    };
    [Check::new("restore", Level::Ok, summary)]
        .into_iter()
        .chain(calls.iter_mut().map(check))
        .collect()
}

/// Sorts the times.
fn describe(times: &mut [Duration]) -> String {
    times.sort();
    let [median, slowest] = [SAMPLES / 2, SAMPLES - 1].map(|at| times[at].as_secs_f64() * 1000.0);
    format!("median {median:6.3} ms, slowest {slowest:6.3} ms")
}

fn fix_for(call: &str) -> &'static str {
    match call {
        "create a VM" => cgroup_lock::FIX,
        "limit the guest's MSRs"
        | "give the guest its memory"
        | "create the local APICs"
        | "create a vCPU" => GRACE_PERIOD_FIX,
        _ => BUSY_FIX,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_often_waits_is_named_with_its_fix_and_one_slow_sample_is_not() {
        let slow = |count| {
            let time = |sample| Duration::from_micros(if sample < count { 9000 } else { 100 });
            Vec::from_iter((0..SAMPLES).map(time))
        };
        let calls = vec![
            ("create a VM", slow(20)),
            ("create a vCPU", slow(6)),
            ("start a thread", slow(1)),
        ];
        let checks = judge(calls);
        let levels = Vec::from_iter(checks.iter().map(|check| check.status));
        assert_eq!(levels, [Level::Ok, Level::Warning, Level::Warning, Level::Ok]);
        assert!(checks[0].detail.starts_with("median  9.200 ms, slowest 27.000 ms"));
        assert!(checks[1].fix.as_ref().unwrap().contains("favordynmods"));
        assert!(checks[2].fix.as_ref().unwrap().contains("grace period"));
    }
}
