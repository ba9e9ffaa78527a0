//! Checks what a guest says of its case against all that its VM has used.
//!
//! A case's time runs from the guest's word that it has the input to its word that the program has
//! exited, and the guest reports its memory. One that lies could work before or after that.

use std::time::Duration;

use oncevm_vmm::Backend;

use crate::guest::{Peer, StopReason};
use crate::job::execute::Execution;
use crate::job::outcome;
use crate::result::run::milliseconds;
use crate::vm::Instance;
use crate::{Run, Status};

/// For the guest's kernel, and for the files that it reads.
const OTHER_BYTES: u64 = 128 << 20;

/// What a VM had used before it got its case.
pub(super) struct Totals {
    cpu_time: Duration,
    written_bytes: u64,
}

impl Totals {
    pub(super) fn read(instance: &Instance) -> Self {
        Self { cpu_time: instance.cpu_time(), written_bytes: instance.written_bytes().unwrap_or(0) }
    }

    /// Whatever moving `moved_bytes` in and out does not explain counts as the program's too.
    pub(super) fn charge_hidden_use(
        &self,
        execution: &Execution,
        moved_bytes: usize,
        run: &mut Run,
    ) {
        let (Execution { services, instance, limits, .. }, now) =
            (execution, Self::read(execution.instance));
        let (fixed_ms, ms_per_mib) = match services.backend {
            Backend::Software => (1000.0, 2000.0),
            _ => (50.0, 20.0),
        };
        let allowed_ms = fixed_ms + ms_per_mib * moved_bytes as f64 / f64::from(1 << 20);
        let total_ms = milliseconds(now.cpu_time.saturating_sub(self.cpu_time));
        let hidden_ms = (total_ms - run.usage.cpu_ms - allowed_ms).max(0.0);
        run.usage.cpu_ms += hidden_ms;
        run.usage.run_ms += hidden_ms / f64::from(instance.vcpus());

        // The guest's kernel may hand out new pages while freed ones are still written.
        let written = now.written_bytes.saturating_sub(self.written_bytes);
        let memory =
            limits.memory_bytes.filter(|it| written > 2 * (it + moved_bytes as u64) + OTHER_BYTES);
        let cpu = limits.cpu.filter(|it| run.usage.cpu_ms > milliseconds(*it));
        let wall = Some(limits.wall).filter(|it| run.usage.run_ms > milliseconds(*it));
        let reason = memory
            .map(StopReason::Memory)
            .or(cpu.map(StopReason::CpuTime))
            .or(wall.map(StopReason::WallTime));
        if let (Some(reason), Status::Ok | Status::Error | Status::Signaled) = (reason, run.status)
        {
            outcome::overrule(run, reason);
        }
    }
}
