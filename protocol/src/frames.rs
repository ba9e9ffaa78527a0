use std::io::{self, Read};

use serde::{Deserialize, Serialize};

use crate::{Channel, Reply, Tag};

const HEADER: usize = size_of::<u32>();
/// The minimum size of a read.
const READ_SIZE: usize = 16 << 10;

/// Why a frame cannot be made or understood. It never holds the peer's bytes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The frame is longer than the limit.
    #[error("a frame of {0} bytes is too long")]
    TooLong(usize),
    /// The frame does not hold exactly one message.
    #[error("a frame is malformed")]
    Malformed,
}

/// Appends `message` to `out` as one frame.
pub fn encode(message: &impl Serialize, out: &mut Vec<u8>) -> Result<(), Error> {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER]);
    postcard::to_io(message, &mut *out).map_err(|_| Error::Malformed)?;
    let frame = out.get_mut(start..).and_then(<[u8]>::split_first_chunk_mut::<HEADER>);
    let (header, body) = frame.ok_or(Error::Malformed)?;
    *header = u32::try_from(body.len()).map_err(|_| Error::TooLong(body.len()))?.to_le_bytes();
    Ok(())
}

/// Appends the start of a frame of [`Channel::Bytes`], which `count` bytes must follow.
pub fn encode_bytes_header(tag: Tag, count: u32, out: &mut Vec<u8>) -> Result<(), Error> {
    let empty = (tag, Reply::Data(Channel::Bytes, &[]));
    let mut body = postcard::to_io(&empty, Vec::new()).map_err(|_| Error::Malformed)?;
    // The last byte is the data's length.
    body.pop();
    let body = postcard::to_io(&count, body).map_err(|_| Error::Malformed)?;
    let length = u32::try_from(body.len()).ok().and_then(|it| it.checked_add(count));
    out.extend(length.ok_or(Error::Malformed)?.to_le_bytes());
    out.extend(body);
    Ok(())
}

/// Cuts a byte stream into messages.
///
/// If every message is taken between reads, it holds no more than one frame and one read.
#[derive(Debug)]
pub struct Decoder {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    max_frame: usize,
}

impl Decoder {
    /// A decoder that refuses frames longer than `max_frame`, as soon as it sees their length.
    pub fn new(max_frame: usize) -> Self {
        Self { buffer: Vec::new(), start: 0, end: 0, max_frame }
    }

    /// Makes room now for reads of `bytes`.
    pub fn reserve(&mut self, bytes: usize) {
        self.buffer.resize(self.buffer.len().max(self.end.saturating_add(bytes)), 0);
    }

    /// Reads once from `source`. Zero means its end.
    pub fn fill(&mut self, mut source: impl Read) -> io::Result<usize> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end.saturating_sub(self.start));
        }
        self.reserve(READ_SIZE);
        let count = source.read(self.buffer.get_mut(self.end..).unwrap_or_default())?;
        self.end = self.end.saturating_add(count).min(self.buffer.len());
        Ok(count)
    }

    /// The next message, or `None` until all of it has been read.
    pub fn message<'a, T: Deserialize<'a>>(&'a mut self) -> Result<Option<T>, Error> {
        let held = self.buffer.get(self.start..self.end).unwrap_or_default();
        let Some((header, rest)) = held.split_first_chunk::<HEADER>() else { return Ok(None) };
        let length = usize::try_from(u32::from_le_bytes(*header)).unwrap_or(usize::MAX);
        if length > self.max_frame {
            return Err(Error::TooLong(length));
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        self.start = self.start.saturating_add(HEADER).saturating_add(length);
        match postcard::take_from_bytes(body) {
            Ok((message, [])) => Ok(Some(message)),
            _ => Err(Error::Malformed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{MAX_BULK, MAX_CHUNK, MAX_FRAME_TO_HOST, ToHost};

    fn decoder_with(bytes: &[u8]) -> Decoder {
        let mut decoder = Decoder::new(MAX_FRAME_TO_HOST);
        decoder.fill(bytes).unwrap();
        decoder
    }

    #[test]
    fn messages_survive_any_split_in_bounded_memory() {
        let big = vec![7; MAX_CHUNK];
        let sent =
            [(1, Reply::Done), (2, Reply::Data(Channel::Stderr, &big)), (0, Reply::Failed(5, "é"))];
        let mut bytes = Vec::new();
        sent.iter().cycle().take(30).for_each(|message| encode(message, &mut bytes).unwrap());
        for size in [1, 3, 4, 5, 4096, 100_000] {
            let mut decoder = Decoder::new(MAX_FRAME_TO_HOST);
            let mut received = 0;
            for mut piece in bytes.chunks(size) {
                while decoder.fill(&mut piece).unwrap() > 0 {
                    while let Some(message) = decoder.message::<ToHost>().unwrap() {
                        assert_eq!(message, sent[received % 3]);
                        received += 1;
                    }
                }
            }
            assert_eq!(received, 30);
            assert!(decoder.buffer.len() <= HEADER + MAX_FRAME_TO_HOST + READ_SIZE);
        }
    }

    #[test]
    fn a_header_and_its_bytes_are_the_frame_that_encode_makes() {
        for count in [0, 127, 128, MAX_BULK] {
            let (bytes, mut whole, mut header) = (vec![7; count], vec![1], vec![1]);
            encode(&(Tag::MAX, Reply::Data(Channel::Bytes, &bytes)), &mut whole).unwrap();
            encode_bytes_header(Tag::MAX, count as u32, &mut header).unwrap();
            assert!(whole.len() <= MAX_FRAME_TO_HOST && whole == [header, bytes].concat());
        }
    }

    #[test]
    fn a_long_frame_is_refused_from_its_header_alone() {
        let length = MAX_FRAME_TO_HOST + 1;
        let mut decoder = decoder_with(&(length as u32).to_le_bytes());
        assert_eq!(decoder.message::<ToHost>(), Err(Error::TooLong(length)));
    }

    #[test]
    fn a_frame_must_hold_exactly_one_message() {
        let empty = &b"\0\0\0\0"[..];
        let (unknown, trailing, overrun) =
            (b"\x02\0\0\0\x01\x7f", b"\x03\0\0\0\x01\0\0", b"\x04\0\0\0\x01\x04\0\x09");
        for frame in [empty, unknown, trailing, overrun] {
            assert_eq!(decoder_with(frame).message::<ToHost>(), Err(Error::Malformed));
        }
    }
}
