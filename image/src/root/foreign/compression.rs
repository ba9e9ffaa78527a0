//! Decompresses a tar file. The format is detected from its first bytes, not its name or media
//! type.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use super::input::invalid;

pub(crate) fn decoded<'a>(file: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut source = BufReader::with_capacity(64 << 10, file);
    let unsupported = |name| invalid(format!("it is compressed with {name}; use gzip or zstd"));
    Ok(match source.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(source)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(Zstd::new(source)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => return Err(unsupported("xz")),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => return Err(unsupported("bzip2")),
        _ => Box::new(source),
    })
}

/// A sequence of zstd frames. Layers made for partial pulls have many, some of them skippable.
struct Zstd<R> {
    source: BufReader<R>,
    frame: FrameDecoder,
    is_in_frame: bool,
}

impl<R: Read> Zstd<R> {
    fn new(source: BufReader<R>) -> io::Result<Self> {
        // The decoder caps the window, and so its memory, only from its second frame on.
        let (mut frame, empty_header) = (FrameDecoder::new(), [0x28, 0xb5, 0x2f, 0xfd, 0, 0]);
        frame.reset(&empty_header[..]).map_err(damaged)?;
        Ok(Zstd { source, frame, is_in_frame: false })
    }

    /// Whether there is another frame with data.
    fn start_frame(&mut self) -> io::Result<bool> {
        while !self.source.fill_buf()?.is_empty() {
            match self.frame.reset(&mut self.source) {
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                    length,
                    ..
                })) => {
                    _ = io::copy(&mut self.source.by_ref().take(length.into()), &mut io::sink())?
                }
                started => return started.map(|()| true).map_err(damaged),
            }
        }
        Ok(false)
    }
}

impl<R: Read> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !buffer.is_empty() && (self.is_in_frame || self.start_frame()?) {
            self.is_in_frame = true;
            while self.frame.can_collect() == 0 && !self.frame.is_finished() {
                let one_block = BlockDecodingStrategy::UptoBlocks(1);
                self.frame.decode_blocks(&mut self.source, one_block).map_err(damaged)?;
            }
            match self.frame.read(buffer)? {
                0 => self.is_in_frame = false,
                count => return Ok(count),
            }
            let stated = self.frame.get_checksum_from_data();
            if stated.is_some() && stated != self.frame.get_calculated_checksum() {
                return Err(invalid("its zstd data does not match its checksum"));
            }
        }
        Ok(0)
    }
}

fn damaged(cause: FrameDecoderError) -> io::Error {
    invalid(match cause {
        FrameDecoderError::WindowSizeTooBig { .. } => {
            "its zstd window is over 100 MiB; compress it without --long or --ultra".into()
        }
        cause => format!("its zstd data is damaged ({cause})"),
    })
}
