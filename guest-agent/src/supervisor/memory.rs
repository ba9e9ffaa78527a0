//! Ends a program that has passed its memory limit, or whose VM has run out of memory.

use std::fs;
use std::io::{self, ErrorKind};

use oncevm_protocol::{Ending, Exit, Tag};
use rustix::io::ioctl_fionread;

use super::Supervisor;
use super::process::resident_bytes;
use super::task::{Output, Task};
use crate::link::Link;

impl Supervisor {
    /// Resident sets count shared and spare pages, and `written` counts files too. Each is too
    /// much, so the smaller one decides.
    pub(crate) fn check_memory(
        &mut self,
        id: Tag,
        [limit, written]: [u64; 2],
        link: &mut Link,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        let Some(process) = self.tasks.get(&id).and_then(|task| task.process.as_ref()) else {
            return Ok(());
        };
        let (first, base) = (process.pid.as_raw_pid(), process.base_memory_bytes.unwrap_or(0));
        // Older processes are the image's own.
        let own = self.members.list()?.into_iter().filter(|pid| pid.as_raw_pid() >= first);
        let held: u64 = process.outputs.iter().filter_map(|it| ioctl_fionread(&it.file).ok()).sum();
        let used = own
            .map(resident_bytes)
            .sum::<u64>()
            .min(base.saturating_add(written.saturating_sub(held)));
        if used > limit {
            self.finish(id, Exit::new(Ending::OutOfMemory, used), link, buffer);
        }
        Ok(())
    }

    pub(super) fn count_oom_kills(&mut self, link: &mut Link, buffer: &mut [u8]) -> io::Result<()> {
        self.oom_kills = oom_kills()?;
        let is_hit = |task: &Task| {
            let owns_vm = matches!(&task.output, Output::Foreground(output) if output.owns_vm);
            owns_vm && task.oom_kills < self.oom_kills
        };
        if let Some((&id, _)) = self.tasks.iter().find(|(_, task)| is_hit(task)) {
            self.finish(id, Exit::new(Ending::OutOfMemory, 0), link, buffer);
        }
        Ok(())
    }
}

/// How many processes the kernel has killed for lack of memory.
pub(super) fn oom_kills() -> io::Result<u64> {
    let counters = fs::read_to_string("/proc/vmstat")?;
    let count = counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok());
    count.ok_or_else(|| ErrorKind::InvalidData.into())
}
