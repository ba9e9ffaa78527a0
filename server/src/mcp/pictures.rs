//! Fits a picture within what clients and models take.

use std::io::Cursor;

use imagesize::ImageType;
use png::{BitDepth, ColorType, Decoder, Encoder, Limits, Transformations};

/// For all pictures of one result. As Base64 they stay under a megabyte.
pub(super) const MAX_BYTES: usize = 700_000;
const MAX_SIDE: usize = 8000;
/// A guest made the file, so what it unpacks to is bounded.
const MAX_DECODED_BYTES: usize = 256 << 20;

pub(super) enum Picture {
    /// Its bytes and its media type.
    Fits(Vec<u8>, &'static str),
    /// What to tell the model in its place.
    TooLarge(String),
}

/// `None` if it is no picture. Model APIs reject a wrong media type, so the bytes decide that.
pub(super) fn fit(bytes: &[u8], max_bytes: usize) -> Option<Picture> {
    let mime = media_type(bytes)?;
    let size = imagesize::blob_size(bytes).ok()?;
    if bytes.len() <= max_bytes && size.width.max(size.height) <= MAX_SIDE {
        return Some(Picture::Fits(bytes.into(), mime));
    }
    Some(match shrink_png(bytes, max_bytes) {
        Some(smaller) => Picture::Fits(smaller, mime),
        None => Picture::TooLarge(format!(
            "[A picture of {} by {} pixels and {} bytes is left out. Show it as a smaller PNG.]",
            size.width,
            size.height,
            bytes.len()
        )),
    })
}

pub(super) fn media_type(bytes: &[u8]) -> Option<&'static str> {
    match imagesize::image_type(bytes).ok()? {
        ImageType::Png => Some("image/png"),
        ImageType::Jpeg => Some("image/jpeg"),
        ImageType::Gif => Some("image/gif"),
        _ => None,
    }
}

fn shrink_png(bytes: &[u8], max_bytes: usize) -> Option<Vec<u8>> {
    let mut decoder = Decoder::new_with_limits(Cursor::new(bytes), Limits::default());
    decoder.set_transformations(Transformations::normalize_to_color8());
    let mut reader = decoder.read_info().ok()?;
    let mut pixels = vec![0; reader.output_buffer_size().filter(|it| *it <= MAX_DECODED_BYTES)?];
    let frame = reader.next_frame(&mut pixels).ok()?;
    let image = Pixels {
        bytes: pixels,
        color: frame.color_type,
        width: frame.width as usize,
        height: frame.height as usize,
    };
    let mut factor = image.width.max(image.height).div_ceil(MAX_SIDE).max(2);
    loop {
        let smaller = image.reduced(factor);
        match smaller.encode()? {
            encoded if encoded.len() <= max_bytes => return Some(encoded),
            _ if smaller.width * smaller.height == 1 => return None,
            _ => factor += factor.div_ceil(2),
        }
    }
}

struct Pixels {
    bytes: Vec<u8>,
    color: ColorType,
    width: usize,
    height: usize,
}

impl Pixels {
    /// Each new pixel is the mean of a square of old ones, so that thin lines stay visible.
    fn reduced(&self, factor: usize) -> Self {
        let (channels, line) = (self.color.samples(), self.width * self.color.samples());
        let (width, height) = (self.width.div_ceil(factor), self.height.div_ceil(factor));
        let mut bytes = Vec::with_capacity(width * height * channels);
        for band in self.bytes[..line * self.height].chunks(line * factor) {
            let mut sums = vec![(0_u64, 0_u64); width * channels];
            for row in band.chunks(line) {
                for (index, value) in row.iter().enumerate() {
                    let sum = &mut sums[index / channels / factor * channels + index % channels];
                    *sum = (sum.0 + u64::from(*value), sum.1 + 1);
                }
            }
            bytes.extend(sums.iter().map(|(sum, count)| (sum / count) as u8));
        }
        Self { bytes, color: self.color, width, height }
    }

    fn encode(&self) -> Option<Vec<u8>> {
        let mut file = Vec::new();
        let mut encoder = Encoder::new(&mut file, self.width as u32, self.height as u32);
        encoder.set_color(self.color);
        encoder.set_depth(BitDepth::Eight);
        let mut writer = encoder.write_header().ok()?;
        writer.write_image_data(&self.bytes).and_then(|()| writer.finish()).ok()?;
        Some(file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn png(width: usize, height: usize, bytes: Vec<u8>) -> Vec<u8> {
        Pixels { bytes, color: ColorType::Rgb, width, height }.encode().unwrap()
    }

    fn fitted(file: &[u8]) -> (Vec<u8>, [usize; 2]) {
        let Some(Picture::Fits(bytes, "image/png")) = fit(file, MAX_BYTES) else { panic!() };
        let size = imagesize::blob_size(&bytes).unwrap();
        (bytes, [size.width, size.height])
    }

    #[test]
    fn a_wide_or_heavy_picture_is_scaled_down_and_another_is_left_alone() {
        let small = png(3, 2, vec![9; 18]);
        assert_eq!(fitted(&small).0, small);
        let stripes = [[0; 3], [200; 3], [100; 3]].concat().repeat(7000 * 4);
        assert_eq!(fitted(&png(21_000, 4, stripes)), (png(7000, 2, vec![100; 42_000]), [7000, 2]));

        let mut noise = vec![0; 1500 * 1000 * 3];
        blake3::Hasher::new().finalize_xof().fill(&mut noise);
        let (bytes, size) = fitted(&png(1500, 1000, noise));
        assert!(bytes.len() <= MAX_BYTES && size == [500, 334], "{size:?}");
    }

    #[test]
    fn what_cannot_be_scaled_is_described() {
        let cut = &png(9000, 1, vec![0; 27_000])[..40];
        for file in [cut, b"GIF89a\x28\x23\x01\0\0\0\0"] {
            let Some(Picture::TooLarge(note)) = fit(file, MAX_BYTES) else { panic!() };
            assert!(note.contains("9000 by 1 pixels"), "{note}");
        }
        assert!(fit(b"plain text of some length", MAX_BYTES).is_none());
    }
}
