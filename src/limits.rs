//! The flags that limit a program's time and memory.

use std::time::Duration;

use oncevm_executor::Job;
use oncevm_server::set;

use crate::parse::{duration, mebibytes};

#[derive(clap::Args)]
#[group(id = "limits")]
pub(crate) struct Flags {
    /// Stop the program after this time, such as 2, 1.5s, 500ms or 10m [default: 30s; 10m on software KVM]
    #[arg(short, long, value_name = "TIME", value_parser = duration)]
    timeout: Option<Duration>,
    /// The same, in milliseconds
    #[arg(long, value_name = "MS", conflicts_with = "timeout")]
    wall_ms: Option<u64>,
    /// Stop the program after this much CPU time
    #[arg(long, value_name = "MS")]
    cpu_ms: Option<u64>,
    /// Stop a compiler after this time [default: 120000; 600000 on software KVM]
    #[arg(long, value_name = "MS")]
    compile_ms: Option<u64>,
    /// Stop the program past this much memory of its own, such as 256M. The VM grows to hold it
    #[arg(long, visible_alias = "memory-mib", value_name = "SIZE", value_parser = mebibytes)]
    memory_limit: Option<u32>,
}

impl Flags {
    pub(crate) fn add_to(&self, mut job: Job) -> Job {
        let ms = |value: Option<u64>| value.map(Duration::from_millis);
        job = set(job, self.timeout.or(ms(self.wall_ms)), Job::wall_time);
        job = set(job, ms(self.cpu_ms), Job::cpu_time);
        job = set(job, ms(self.compile_ms), Job::compile_time);
        set(job, self.memory_limit, Job::memory_mib)
    }
}
