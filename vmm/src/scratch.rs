//! A writable disk with a size and a rate limit. Clones share a read-only base file, and each
//! writes to its own overlay, `top`.

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oncevm_snapshot::Extent;
use serde::{Deserialize, Serialize};
use vmm_sys_util::seek_hole::SeekHole;

use crate::error::{Context, Error};

/// The unit that is copied from the base to the top.
const CHUNK: u64 = 64 << 10;
/// A smaller request is charged as this size, which also limits the request rate.
const MIN_CHARGE: usize = 4096;
/// How far the guest may get ahead of its rate.
const BURST: Duration = Duration::from_millis(100);

/// What a snapshot keeps beside the disk's bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ScratchState {
    pub(crate) size: u64,
    mib_per_second: NonZero<u32>,
    /// The chunks that have data in the base. All others are zero.
    in_base: Chunks,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Chunks(Vec<u64>);

#[derive(Debug)]
pub(crate) struct Scratch {
    state: ScratchState,
    base: Arc<File>,
    top: Arc<File>,
    in_top: Chunks,
    /// The time at which the traffic so far is within the rate limit.
    ready_at: Instant,
}

impl ScratchState {
    pub(crate) fn of(base: &File, mib_per_second: NonZero<u32>) -> Result<Self, Error> {
        let size = file_size(base)?;
        let (mut in_base, mut end) = (Chunks::default(), 0);
        let mut base = base.try_clone().context("attach a disk")?;
        while let Some(start) = base.seek_data(end).context("find a disk's data")? {
            end = base.seek_hole(start).context("find a disk's holes")?.unwrap_or(size);
            for chunk in start / CHUNK..end.div_ceil(CHUNK) {
                in_base.insert(chunk);
            }
        }
        Ok(Self { size, mib_per_second, in_base })
    }
}

impl Scratch {
    pub(crate) fn new(state: ScratchState, base: Arc<File>, top: Arc<File>) -> Result<Self, Error> {
        if !state.size.is_multiple_of(CHUNK) || file_size(&top)? != state.size {
            let problem = format!("its files must both be {} bytes, in whole 64 KiB", state.size);
            return Err(io::Error::other(problem)).context("attach the scratch disk");
        }
        Ok(Self { state, base, top, in_top: Chunks::default(), ready_at: Instant::now() })
    }

    pub(crate) fn size(&self) -> u64 {
        self.state.size
    }

    pub(crate) fn read(&mut self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.charge(into.len());
        parts(offset, into.len()).try_for_each(|(at, part)| self.read_part(at, &mut into[part]))
    }

    pub(crate) fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.charge(bytes.len());
        for (at, part) in parts(offset, bytes.len()) {
            let chunk = at / CHUNK;
            if self.state.in_base.contains(chunk) && !self.in_top.contains(chunk) {
                self.top.write_all_at(&self.read_chunk(chunk)?.1, chunk * CHUNK)?;
            }
            self.in_top.insert(chunk);
            self.top.write_all_at(&bytes[part], at)?;
        }
        Ok(())
    }

    /// How long the guest must wait to be within its rate.
    pub(crate) fn delay(&self) -> Duration {
        self.ready_at.saturating_duration_since(Instant::now()).saturating_sub(BURST)
    }

    /// The state of a disk whose base is [`Self::extents`].
    pub(crate) fn save(&self) -> ScratchState {
        let mut state = self.state.clone();
        for chunk in self.in_top.iter() {
            state.in_base.insert(chunk);
        }
        state
    }

    pub(crate) fn extents(&self) -> impl Iterator<Item = io::Result<Extent>> {
        let used: Vec<u64> = self.save().in_base.iter().collect();
        used.into_iter().map(|chunk| self.read_chunk(chunk))
    }

    fn read_chunk(&self, chunk: u64) -> io::Result<Extent> {
        let mut bytes = vec![0; CHUNK as usize];
        self.read_part(chunk * CHUNK, &mut bytes).map(|()| (chunk * CHUNK, bytes))
    }

    fn read_part(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let file = if self.in_top.contains(offset / CHUNK) { &self.top } else { &self.base };
        file.read_exact_at(into, offset)
    }

    fn charge(&mut self, bytes: usize) {
        let mib = bytes.max(MIN_CHARGE) as f64 / f64::from(1 << 20);
        let time = Duration::from_secs_f64(mib / f64::from(self.state.mib_per_second.get()));
        self.ready_at = self.ready_at.max(Instant::now()) + time;
    }
}

/// Splits a transfer at chunk boundaries, into each part's disk offset and buffer range.
fn parts(offset: u64, len: usize) -> impl Iterator<Item = (u64, Range<usize>)> {
    let end = offset + len as u64;
    (offset / CHUNK..end.div_ceil(CHUNK)).map(move |chunk| {
        let (from, to) = (offset.max(chunk * CHUNK), end.min((chunk + 1) * CHUNK));
        (from, (from - offset) as usize..(to - offset) as usize)
    })
}

impl Chunks {
    fn contains(&self, chunk: u64) -> bool {
        self.0.get(chunk as usize / 64).is_some_and(|word| word >> (chunk % 64) & 1 == 1)
    }

    fn insert(&mut self, chunk: u64) {
        let word = chunk as usize / 64;
        self.0.resize(self.0.len().max(word + 1), 0);
        self.0[word] |= 1 << (chunk % 64);
    }

    fn iter(&self) -> impl Iterator<Item = u64> {
        (0..self.0.len() as u64 * 64).filter(|chunk| self.contains(*chunk))
    }
}

pub(crate) fn file_size(file: &File) -> Result<u64, Error> {
    let metadata = file.metadata().context("measure a disk")?;
    // The length of anything else, a block device included, is not the size of its data.
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file")).context("attach a disk");
    }
    Ok(metadata.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: u64 = 8 * CHUNK;

    fn blank() -> Arc<File> {
        let file = tempfile::tempfile().unwrap();
        file.set_len(SIZE).unwrap();
        file.into()
    }

    fn read_all(scratch: &mut Scratch) -> Vec<u8> {
        let mut bytes = vec![1; SIZE as usize];
        scratch.read(0, &mut bytes).unwrap();
        bytes
    }

    #[test]
    fn writes_stay_in_their_clone_and_survive_a_save() {
        let (base, mut model) = (blank(), vec![0; SIZE as usize]);
        model[60_000..70_000].fill(9);
        base.write_all_at(&[9; 10_000], 60_000).unwrap();
        let state = ScratchState::of(&base, NonZero::<u32>::MAX).unwrap();
        let [mut first, mut second] =
            [(); 2].map(|()| Scratch::new(state.clone(), base.clone(), blank()).unwrap());
        let original = model.clone();
        for (at, len) in [(65_000, 1000), (300_000, 512), (SIZE as usize - 512, 512), (0, 1)] {
            model[at..at + len].fill(5);
            first.write(at as u64, &vec![5; len]).unwrap();
        }
        assert!(read_all(&mut first) == model && read_all(&mut second) == original);

        let saved = blank();
        for (at, bytes) in first.extents().flatten() {
            saved.write_all_at(&bytes, at).unwrap();
        }
        let mut copy = Scratch::new(first.save(), saved, blank()).unwrap();
        copy.write(300_600, &[0]).unwrap();
        assert!(read_all(&mut copy) == model);
    }

    #[test]
    fn traffic_is_delayed_to_match_the_rate() {
        let (base, started) = (blank(), Instant::now());
        let state = ScratchState::of(&base, NonZero::<u32>::MIN).unwrap();
        let mut scratch = Scratch::new(state, base, blank()).unwrap();
        for _ in 0..200 {
            read_all(&mut scratch);
        }
        for _ in 0..2560 {
            scratch.write(0, &[1]).unwrap();
        }
        let (delay, expected) = (scratch.delay() + BURST, Duration::from_secs(110));
        assert!(delay <= expected && delay + started.elapsed() >= expected);
    }
}
