//! Finds the pages that every job writes, so that a waiting VM can copy them before its job comes.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use oncevm_image::Recipe;
use oncevm_protocol::{Decoder, MAX_FRAME_TO_HOST, ToHost};
use oncevm_vmm::Template;

use crate::{Job, plan};

/// 16 MiB, whose numbers fit in one message to a worker.
const MAX_PAGES: usize = 4096;
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_READS: usize = 8;

/// Gives the image's runner an empty program. It is only a hint, so a failure gives no pages.
pub(super) fn written_pages(template: &Template, recipe: &Recipe) -> Option<Vec<u32>> {
    recipe.language.as_ref()?.runner.as_ref()?;
    let (mut channel, guests) = UnixStream::pair().ok()?;
    channel.set_read_timeout(Some(PATIENCE)).ok()?;
    let mut vm = template.restore(guests).ok()?;
    vm.resume().ok()?;
    channel.write_all(&plan::opening_frames(&Job::new(&recipe.name, "\n"), recipe).ok()?).ok()?;
    let mut decoder = Decoder::new(MAX_FRAME_TO_HOST);
    for _ in 0..MAX_READS {
        decoder.fill(&channel).ok()?;
        while let Some(message) = decoder.message().ok()? {
            if let ToHost::Exit(_) = message {
                return Some(vm.written_pages().ok()?.into_iter().take(MAX_PAGES).collect());
            }
        }
    }
    None
}
