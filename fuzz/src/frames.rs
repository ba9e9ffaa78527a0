//! Any bytes in any pieces: the decoder finds what one pass over the whole stream finds.

use std::io::{self, Read};

use oncevm_protocol::{
    Decoder, Entry, Error, MAX_FRAME_TO_HOST, Settings, ToGuest, ToHost, encode,
};
use oncevm_test_driver::model::Choices;

/// How far beyond one frame the decoder may read.
const READ_SIZE: usize = 16 << 10;

// A macro, because each message borrows from the decoder for a lifetime of its own.
macro_rules! check {
    ($message:ty) => {
        |choices| {
            let limit = choices.pick(&[MAX_FRAME_TO_HOST, 1, 40]);
            let pieces = [(); 3].map(|()| choices.pick(&[usize::MAX, 1, 3, 4, 5, 100]));
            let stream = stream(limit, choices);
            let mut source = Source { rest: &stream, piece: 0, limit };
            let (mut decoder, mut unparsed) = (Decoder::new(limit), &stream[..]);
            for piece in pieces.into_iter().cycle() {
                // Long streams in small pieces would only be slow.
                source.piece = piece.max(stream.len() / 256);
                if decoder.fill(&mut source).unwrap() == 0 {
                    return assert!(source.rest.is_empty());
                }
                loop {
                    let held = &unparsed[..unparsed.len() - source.rest.len()];
                    let found = decoder.message::<$message>();
                    let body = match first_frame(held, limit) {
                        Ok(Some(body)) => body,
                        Ok(None) => break assert_eq!(found, Ok(None)),
                        Err(error) => return assert_eq!(found, Err(error)),
                    };
                    unparsed = &unparsed[4 + body.len()..];
                    let Ok((message, [])) = postcard::take_from_bytes::<$message>(body) else {
                        assert_eq!(found, Err(Error::Malformed));
                        continue;
                    };
                    let mut again = Vec::new();
                    encode(&message, &mut again).unwrap();
                    assert_eq!(first_frame(&again, body.len()), Ok(Some(&again[4..])));
                    assert_eq!(postcard::from_bytes::<$message>(&again[4..]).unwrap(), message);
                    assert_eq!(found, Ok(Some(message)));
                }
            }
        }
    };
}

pub(crate) const CHECKS: [fn(&mut Choices<'_>); 4] =
    [check!(ToHost<'_>), check!(Entry<'_>), check!(ToGuest<'_>), check!(Settings)];

/// Frames whose lengths are mostly true, some of them as long as the limit.
fn stream(limit: usize, choices: &mut Choices<'_>) -> Vec<u8> {
    let mut stream = Vec::new();
    while choices.remain() && stream.len() < 3 * MAX_FRAME_TO_HOST {
        let len = choices.below(256);
        let mut body = choices.bytes(len).to_vec();
        body.resize(choices.mostly(body.len(), &[limit - 1, limit, limit + 1]), 0);
        let len = if choices.one_in(24) { choices.number(4) as u32 } else { body.len() as u32 };
        stream.extend(len.to_le_bytes());
        stream.extend(&body);
    }
    stream
}

fn first_frame(bytes: &[u8], limit: usize) -> Result<Option<&[u8]>, Error> {
    let Some((header, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let len = u32::from_le_bytes(*header) as usize;
    if len > limit { Err(Error::TooLong(len)) } else { Ok(rest.get(..len)) }
}

struct Source<'a> {
    rest: &'a [u8],
    piece: usize,
    limit: usize,
}

impl Read for Source<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        assert!((1..=4 + self.limit + READ_SIZE).contains(&into.len()), "the peer sized a buffer");
        let len = into.len().min(self.piece);
        self.rest.read(&mut into[..len])
    }
}
