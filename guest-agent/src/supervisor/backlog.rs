//! What a runner prints while it has no job. The next cell's output begins with it.

use std::collections::VecDeque;

/// Of each output. The oldest bytes are dropped first.
const MAX_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Backlog {
    outputs: [VecDeque<u8>; 2],
    dropped: usize,
}

impl Backlog {
    pub(super) fn push(&mut self, index: usize, bytes: &[u8]) {
        self.outputs[index].extend(bytes);
        self.keep_last(index, MAX_BYTES);
    }

    /// Gives at most half of a job's limit on output, so that it cannot use that up by itself.
    pub(super) fn into_outputs(mut self, output_bytes: u64) -> [Vec<u8>; 2] {
        let quarter = (output_bytes / 4) as usize;
        self.keep_last(0, quarter);
        self.keep_last(1, quarter);
        let mut outputs = self.outputs.map(Vec::from);
        if self.dropped > 0 {
            let bytes = self.dropped;
            let notice = format!("oncevm: dropped {bytes} bytes that were printed between cells\n");
            if notice.len() <= quarter {
                outputs[1].splice(..0, notice.bytes());
            }
        }
        outputs
    }

    fn keep_last(&mut self, index: usize, count: usize) {
        let output = &mut self.outputs[index];
        self.dropped += output.drain(..output.len().saturating_sub(count)).len();
    }
}
