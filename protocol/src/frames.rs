use std::io::{self, Read};

use serde::{Deserialize, Serialize};

use crate::{Channel, Reply, Request, Tag};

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
    encode_header(&(tag, Reply::Data(Channel::Bytes, &[])), count, out)
}

/// `empty` is a message whose last field is bytes, and has none.
pub(crate) fn encode_header(
    empty: &impl Serialize,
    count: u32,
    out: &mut Vec<u8>,
) -> Result<(), Error> {
    let mut body = postcard::to_io(empty, Vec::new()).map_err(|_| Error::Malformed)?;
    // The last byte is the data's length.
    body.pop();
    let body = postcard::to_io(&count, body).map_err(|_| Error::Malformed)?;
    let length = u32::try_from(body.len()).ok().and_then(|it| it.checked_add(count));
    out.extend(length.ok_or(Error::Malformed)?.to_le_bytes());
    out.extend(body);
    Ok(())
}

/// A [`Request::Send`] of which only the start has been read.
#[derive(Debug, PartialEq, Eq)]
pub struct SendStart<'a> {
    /// The request's.
    pub tag: Tag,
    /// The connection that the bytes are for.
    pub connection: Tag,
    /// Those that have been read.
    pub bytes: &'a [u8],
    /// How many more follow in the stream.
    pub missing: usize,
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

    /// Takes what it holds, if that is the start of a [`Request::Send`] that lacks at least `min`
    /// bytes. The caller must then take those from the stream itself.
    pub fn start_of_send(&mut self, min: usize) -> Option<SendStart<'_>> {
        let (header, body) =
            self.buffer.get(self.start..self.end)?.split_first_chunk::<HEADER>()?;
        let missing = usize::try_from(u32::from_le_bytes(*header)).ok()?.checked_sub(body.len())?;
        let ((tag, variant, connection, _), bytes) =
            postcard::take_from_bytes::<(Tag, u8, Tag, u32)>(body).ok()?;
        let send = *postcard::to_slice(&Request::Send(0, &[]), &mut [0; 3]).ok()?.first()?;
        if variant != send || missing < min {
            return None;
        }
        self.start = self.end;
        Some(SendStart { tag, connection, bytes, missing })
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
    fn only_the_start_of_a_send_that_lacks_enough_is_taken() {
        let (mut send, mut input, bytes) = (Vec::new(), Vec::new(), [7; 300]);
        encode(&(200_u32, Request::Send(1000, &bytes)), &mut send).unwrap();
        encode(&(200_u32, Request::Input(1000, &bytes)), &mut input).unwrap();
        for (held, min) in [(&send[..10], 1), (&send[..], 1), (&send[..20], 292), (&input[..20], 1)]
        {
            assert_eq!(decoder_with(held).start_of_send(min), None);
        }
        let mut decoder = decoder_with(&send[..20]);
        let expected = SendStart { tag: 200, connection: 1000, bytes: &[7; 9], missing: 291 };
        assert_eq!(decoder.start_of_send(291), Some(expected));
        decoder.fill(&input[..]).unwrap();
        assert_eq!(decoder.message(), Ok(Some((200_u32, Request::Input(1000, &bytes)))));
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
