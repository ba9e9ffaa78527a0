//! Frames on their way to the agent, and the end of the channel that carries them.

use std::io::{self, ErrorKind};
use std::time::SystemTime;

use oncevm_image::Recipe;
use oncevm_protocol::{JobFile, MAX_CHUNK, ToGuest};
use oncevm_vmm::Backend;

use crate::job::plan::{Plan, runner_of};
use crate::random::entropy;
use crate::{Ceilings, Error, Job};

const _: () = assert!(oncevm_protocol::PORT == oncevm_vmm::CHANNEL_PORT);

pub(crate) fn file_frames(file: JobFile, bytes: &[u8], out: &mut Vec<u8>) {
    bytes.chunks(MAX_CHUNK).for_each(|chunk| push(out, &ToGuest::Append(file, chunk)));
}

pub(crate) fn open_session(keeps_runner: bool, keeps_source: bool, out: &mut Vec<u8>) {
    push(out, &ToGuest::OpenSession { now: now(), keeps_runner, keeps_source });
}

pub(crate) fn now() -> u64 {
    let since_1970 = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH);
    since_1970.unwrap_or_default().as_nanos() as u64
}

/// What a clone is sent before it waits in a pool.
pub fn pool_frames(recipe: &Recipe, may_rehearse: bool) -> Result<Vec<u8>, Error> {
    let rehearse = may_rehearse && runner_of(recipe).is_some_and(|runner| runner.rehearses);
    let mut frames = Vec::new();
    push(&mut frames, &ToGuest::Seed(entropy()?));
    push(&mut frames, &ToGuest::Prepare { rehearse });
    Ok(frames)
}

/// What a clone from a pool is sent to run `job` without standard input.
pub fn job_frames(job: &Job, recipe: &Recipe) -> Result<Vec<u8>, Error> {
    let (mut frames, limits) =
        (Vec::new(), Ceilings::default().admit(job, true, Backend::Hardware)?);
    file_frames(JobFile::Main, job.code.as_deref().unwrap_or_default(), &mut frames);
    job.inputs_text().inspect(|text| file_frames(JobFile::Inputs, text.as_bytes(), &mut frames));
    let expected = job.inputs_text().map(|_| (JobFile::Result, limits.result_bytes));
    Plan::new(job, recipe, None, true)?.step(&limits).start_frame(expected, &mut frames);
    Ok(frames)
}

pub(crate) fn push(out: &mut Vec<u8>, message: &impl serde::Serialize) {
    oncevm_protocol::encode(message, out).expect("our own messages are bounded and well formed");
}

/// Whether a channel may have more, after a read that went so.
pub(crate) fn is_open(read: io::Result<usize>) -> bool {
    let is_passing = |kind| matches!(kind, ErrorKind::WouldBlock | ErrorKind::Interrupted);
    read.map_or_else(|error| is_passing(error.kind()), |count| count > 0)
}
