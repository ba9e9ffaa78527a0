//! What a sandbox's interpreter prints between cells. The next cell's output begins with it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;

use super::tracked::Tracked;

/// Of each output. The oldest bytes are dropped first.
const MAX_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Backlog {
    outputs: [VecDeque<u8>; 2],
    dropped: usize,
}

impl Backlog {
    pub(super) fn read(&mut self, index: usize, mut pipe: &File, buffer: &mut [u8]) {
        let count = pipe.read(buffer).unwrap_or(0);
        self.outputs[index].extend(&buffer[..count]);
        self.keep_last(index, MAX_BYTES);
    }

    /// Takes at most half of the cell's limit on output, so that it cannot end the cell by itself.
    pub(super) fn move_to(mut self, cell: &mut Tracked) {
        let share = cell.room.map_or(MAX_BYTES, |room| (room[0] / 2) as usize);
        self.keep_last(0, share / 2);
        self.keep_last(1, share / 2);
        if self.dropped > 0 {
            let bytes = self.dropped;
            let notice = format!("oncevm: dropped {bytes} bytes that were printed between cells\n");
            if notice.len() <= share / 2 {
                self.outputs[1] = notice.bytes().chain(self.outputs[1].drain(..)).collect();
            }
        }
        for (index, output) in self.outputs.into_iter().enumerate() {
            if let Some(room) = &mut cell.room {
                room[index] -= output.len() as u64;
            }
            cell.outputs[index].push(&Vec::from(output));
        }
    }

    fn keep_last(&mut self, index: usize, count: usize) {
        let output = &mut self.outputs[index];
        self.dropped += output.drain(..output.len().saturating_sub(count)).len();
    }
}
