//! PNG, JPEG and WebP files, as upright 8-bit RGB. An error is a phrase that follows the image's name.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage, RgbaImage};
use indicatif::{HumanBytes, HumanCount};

use super::tiling::Size;

/// The largest image file.
pub const MAX_IMAGE_BYTES: usize = 32 << 20;

/// The most pixels in an image.
const MAX_IMAGE_PIXELS: u64 = 1 << 26;

/// JPEG's own limit. The tables that resize a picture grow with its sides.
const MAX_SIDE: u32 = u16::MAX as u32;

/// The upright size, from the header alone.
pub(super) fn measure(file: &[u8]) -> Result<Size, String> {
    let (decoder, orientation) = open(file)?;
    let (width, height) = decoder.dimensions();
    Ok(if as_transpose(orientation).is_some() { [height, width] } else { [width, height] })
}

/// The picture, or an animation's first frame.
pub(super) fn decode(file: &[u8]) -> Result<RgbImage, String> {
    let (decoder, orientation) = open(file)?;
    // The JPEG decoder would fill in what is missing with grey.
    if image::guess_format(file).is_ok_and(|format| format == ImageFormat::Jpeg) && !is_whole_jpeg(file) {
        return Err(damaged("it is cut short"));
    }
    let mut picture = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    let flat =
        |picture: DynamicImage| if picture.has_alpha() { on_white(&picture.into_rgba8()) } else { picture.into_rgb8() };
    if let Some(reversed) = as_transpose(orientation) {
        return Ok(transpose(&flat(picture), reversed));
    }
    picture.apply_orientation(orientation);
    Ok(flat(picture))
}

/// For a picture stored on its side, whether its columns and its rows are read backwards as they swap.
fn as_transpose(orientation: Orientation) -> Option<[bool; 2]> {
    match orientation {
        Orientation::Rotate90FlipH => Some([false, false]),
        Orientation::Rotate90 => Some([false, true]),
        Orientation::Rotate270 => Some([true, false]),
        Orientation::Rotate270FlipH => Some([true, true]),
        _ => None,
    }
}

/// Works in bands of rows that stay in the cache. On a phone's photo, the `image` crate's rotation takes three times as
/// long as decoding.
fn transpose(picture: &RgbImage, [columns_reversed, rows_reversed]: [bool; 2]) -> RgbImage {
    const BAND: usize = 64;
    let (width, height) = (picture.width() as usize, picture.height() as usize);
    let mut upright = RgbImage::new(picture.height(), picture.width());
    let (from, to) = (picture.as_chunks::<3>().0, upright.as_chunks_mut().0);
    for start in (0..height).step_by(BAND) {
        for (y, line) in to.chunks_mut(height).enumerate() {
            let column = if columns_reversed { width - 1 - y } else { y };
            for (x, pixel) in line.iter_mut().enumerate().skip(start).take(BAND) {
                *pixel = from[if rows_reversed { height - 1 - x } else { x } * width + column];
            }
        }
    }
    upright
}

/// Reads the header, and checks it against the limits.
fn open(file: &[u8]) -> Result<(impl ImageDecoder, Orientation), String> {
    if file.len() > MAX_IMAGE_BYTES {
        let [size, limit] = [file.len(), MAX_IMAGE_BYTES].map(|bytes| HumanBytes(bytes as u64));
        return Err(format!("is a file of {size}, over the limit of {limit}; scale it down or save it as JPEG"));
    }
    let Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::WebP)) = image::guess_format(file) else {
        return Err("is not a PNG, JPEG or WebP file; convert it to one of those".into());
    };
    let mut decoder = ImageReader::with_format(Cursor::new(file), format).into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    if width == 0 || height == 0 {
        return Err(damaged("it has no pixels"));
    }
    if u64::from(width) * u64::from(height) > MAX_IMAGE_PIXELS || width.max(height) > MAX_SIDE {
        let [pixels, side] = [MAX_IMAGE_PIXELS, MAX_SIDE.into()].map(HumanCount);
        return Err(format!(
            "is {width} × {height} pixels, over the limit of {pixels} in all or {side} on a side; scale it down"
        ));
    }
    // As in browsers, EXIF data that can't be read leaves the picture as it is.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((decoder, orientation))
}

/// Whether an end marker follows the first scan. The segments before it may hold a thumbnail with an end of its own.
fn is_whole_jpeg(file: &[u8]) -> bool {
    const SCAN: u8 = 0xda;
    const END: u8 = 0xd9;
    let mut rest = file;
    loop {
        rest = match *rest {
            [0xff, SCAN, ..] => return rest.windows(2).rev().any(|marker| marker == [0xff, END]),
            // The markers that a length follows.
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ..] => &rest[1..],
            [] => return false,
        };
    }
}

fn damaged(cause: impl std::fmt::Display) -> String {
    format!("cannot be decoded ({}); save or send it again", cause.to_string().trim())
}

/// The picture as a white page shows it. What lies under transparent pixels is arbitrary, and often black.
fn on_white(picture: &RgbaImage) -> RgbImage {
    let mut flat = RgbImage::new(picture.width(), picture.height());
    for (to, &[red, green, blue, alpha]) in flat.as_chunks_mut().0.iter_mut().zip(picture.as_chunks().0) {
        *to = [red, green, blue].map(|value| 255 - ((u16::from(255 - value) * u16::from(alpha) + 127) / 255) as u8);
    }
    flat
}
