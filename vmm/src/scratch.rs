//! A writable disk of capped size and rate. Clones share its base, and each writes a top of its own.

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

use crate::disk::measure;
use crate::error::{Attempt, Error};

/// The unit that is copied from the base to the top.
const CHUNK: u64 = 64 << 10;
/// A shorter request is charged as this much, which caps their number too.
const LEAST_CHARGE: usize = 4096;
/// How far the guest may get ahead of its rate.
const BURST: Duration = Duration::from_millis(100);

/// What a snapshot keeps beside the disk's bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ScratchState {
    pub(crate) size: u64,
    mib_per_second: NonZero<u32>,
    /// Other chunks are zero.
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
    /// When the rate will have caught up with the traffic so far.
    paid_at: Instant,
}

impl ScratchState {
    pub(crate) fn of(base: &File, mib_per_second: NonZero<u32>) -> Result<Self, Error> {
        let size = measure(base)?;
        let (mut in_base, mut end) = (Chunks::default(), 0);
        let mut base = base.try_clone().to("attach a disk")?;
        while let Some(start) = base.seek_data(end).to("find a disk's data")? {
            end = base.seek_hole(start).to("find a disk's holes")?.unwrap_or(size);
            (start / CHUNK..end.div_ceil(CHUNK)).for_each(|chunk| in_base.insert(chunk));
        }
        Ok(Self { size, mib_per_second, in_base })
    }
}

impl Scratch {
    pub(crate) fn new(state: ScratchState, base: Arc<File>, top: Arc<File>) -> Result<Self, Error> {
        if !state.size.is_multiple_of(CHUNK) || measure(&top)? != state.size {
            let problem = format!("its files must both be {} bytes, in whole 64 KiB", state.size);
            return Err(io::Error::other(problem)).to("attach the scratch disk");
        }
        Ok(Self { state, base, top, in_top: Chunks::default(), paid_at: Instant::now() })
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
    pub(crate) fn debt(&self) -> Duration {
        self.paid_at.saturating_duration_since(Instant::now()).saturating_sub(BURST)
    }

    /// The state of a disk whose base is [`Self::extents`].
    pub(crate) fn save(&self) -> ScratchState {
        let mut state = self.state.clone();
        self.in_top.iter().for_each(|chunk| state.in_base.insert(chunk));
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
        let mib = bytes.max(LEAST_CHARGE) as f64 / f64::from(1 << 20);
        let time = Duration::from_secs_f64(mib / f64::from(self.state.mib_per_second.get()));
        self.paid_at = self.paid_at.max(Instant::now()) + time;
    }
}

/// Cuts a transfer where chunks meet: the offset of each part, and its place in the buffer.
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

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: u64 = 8 * CHUNK;

    fn blank() -> Arc<File> {
        let file = tempfile::tempfile().unwrap();
        file.set_len(SIZE).unwrap();
        file.into()
    }

    fn whole(scratch: &mut Scratch) -> Vec<u8> {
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
        assert!(whole(&mut first) == model && whole(&mut second) == original);

        let saved = blank();
        first.extents().flatten().for_each(|(at, bytes)| saved.write_all_at(&bytes, at).unwrap());
        let mut copy = Scratch::new(first.save(), saved, blank()).unwrap();
        copy.write(300_600, &[0]).unwrap();
        assert!(whole(&mut copy) == model);
    }

    #[test]
    fn traffic_runs_up_a_debt_at_the_rate() {
        let (base, started) = (blank(), Instant::now());
        let state = ScratchState::of(&base, NonZero::<u32>::MIN).unwrap();
        let mut scratch = Scratch::new(state, base, blank()).unwrap();
        (0..200).for_each(|_| drop(whole(&mut scratch)));
        (0..2560).for_each(|_| scratch.write(0, &[1]).unwrap());
        let (debt, owed) = (scratch.debt() + BURST, Duration::from_secs(110));
        assert!(debt <= owed && debt + started.elapsed() >= owed);
    }
}
