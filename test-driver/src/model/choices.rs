//! Decisions drawn from bytes. Past the end of the bytes, each takes its first option.

pub struct Choices<'a>(&'a [u8]);

impl<'a> Choices<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn remain(&self) -> bool {
        !self.0.is_empty()
    }

    /// At most `len` of the bytes themselves.
    pub fn bytes(&mut self, len: usize) -> &'a [u8] {
        self.0.split_off(..len.min(self.0.len())).unwrap()
    }

    pub fn number(&mut self, bytes: usize) -> u64 {
        self.bytes(bytes).iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        let bits = limit.next_power_of_two().ilog2() as usize;
        self.number(bits.div_ceil(8)) as usize % limit
    }

    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// Mostly `default`, or else one of the others.
    pub fn mostly<T: Copy>(&mut self, default: T, others: &[T]) -> T {
        if self.one_in(24) { self.pick(others) } else { default }
    }

    /// One of `edges`, a neighbour of one, or any number.
    pub fn near(&mut self, edges: &[u64]) -> u64 {
        match self.below(16) {
            0..13 => self.pick(edges),
            13 => self.pick(edges).wrapping_add(1),
            14 => self.pick(edges).wrapping_sub(1),
            _ => self.number(8),
        }
    }

    /// Up to two places at which to cut `len` bytes, in order.
    pub fn cuts(&mut self, len: usize) -> Vec<usize> {
        let count = self.below(3);
        let mut cut = || {
            let limit = self.pick(&[len.min(48), len]);
            self.below(limit + 1)
        };
        let mut cuts: Vec<usize> = (0..count).map(|_| cut()).collect();
        cuts.sort_unstable();
        cuts
    }
}
