//! The host's side of `code/tally.s`.

use std::io::{Read, Write};

use crate::harness::Guest;

const PLACES: [&str; 5] = ["a register", "memory", "an MSR", "a debug register", "an SSE register"];

impl Guest {
    /// Adds to the guest's sum, and returns the new one.
    #[track_caller]
    pub(crate) fn add(&mut self, amount: u8) -> u64 {
        self.channel.write_all(&[amount]).unwrap();
        self.read_sum()
    }

    #[track_caller]
    pub(crate) fn read_sum(&mut self) -> u64 {
        let mut sums = [[0; 8]; PLACES.len()];
        if let Err(error) = self.channel.read_exact(sums.as_flattened_mut()) {
            panic!("no answer: {error}; stop: {:?}", self.vm.wait(Default::default()));
        }
        let sums = sums.map(u64::from_le_bytes);
        assert_eq!(sums, [sums[0]; PLACES.len()], "the sums in {PLACES:?} differ");
        sums[0]
    }
}
