//! A request's images: first their place in the prompt, which their headers decide, and only then their pixels.

use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::config::VisionConfig;
use super::error::ImageError;
use super::picture;
use super::tiling::{IMAGE_TEXT, Layout};
use crate::Token;

/// The most images in one request.
pub const MAX_IMAGES: usize = 32;

/// An image file that is within the limits, and not yet decoded.
#[derive(Clone)]
pub struct Image {
    file: Arc<[u8]>,
    /// Its place in the request, from 1.
    number: usize,
    layout: Layout,
    tile_tokens: usize,
}

impl Image {
    /// The tiles that it is cut into.
    pub fn tiles(&self) -> usize {
        self.layout.tiles()
    }

    /// The image tokens that it becomes.
    pub fn tokens(&self) -> usize {
        self.tiles() * self.tile_tokens
    }

    /// Computes the file's SHA-256.
    pub fn digest(&self) -> [u8; 32] {
        Sha256::digest(&self.file).into()
    }
}

impl VisionConfig {
    /// Reads the headers of a request's files, and checks them against the limits.
    pub(crate) fn inspect(&self, files: &[Arc<[u8]>]) -> Result<Vec<Image>, ImageError> {
        if files.len() > MAX_IMAGES {
            return Err(ImageError::TooMany(files.len()));
        }
        let inspect = |(file, number): (&Arc<[u8]>, usize)| {
            let size = picture::measure(file).map_err(|problem| ImageError::Invalid { number, problem })?;
            Ok(Image { file: file.clone(), number, layout: self.tiling.layout(size), tile_tokens: self.tile_tokens() })
        };
        files.iter().zip(1..).map(inspect).collect()
    }

    /// Replaces each `<image>` in a prompt with the text of that image's tiles.
    pub(crate) fn expand(&self, prompt: &str, images: &[Image]) -> Result<String, ImageError> {
        let marks = prompt.matches(IMAGE_TEXT).count();
        if marks != images.len() {
            return Err(ImageError::Marks { images: images.len(), marks });
        }
        let texts = images.iter().map(|image| image.layout.text(image.tile_tokens)).chain([String::new()]);
        Ok(prompt.split(IMAGE_TEXT).zip(texts).map(|(before, text)| before.to_owned() + &text).collect())
    }

    /// For each image, the index in an expanded prompt of each of its tokens, in the order of the encoder's rows.
    pub(crate) fn places(&self, prompt: &[Token], images: &[Image]) -> Result<Vec<Vec<u32>>, ImageError> {
        let mut places = prompt.iter().zip(0..).filter(|&(&token, _)| token == self.image_token).map(|(_, at)| at);
        let (needed, found) = (images.iter().map(Image::tokens).sum(), places.clone().count());
        if needed != found {
            return Err(ImageError::Tokens { needed, found });
        }
        Ok(images.iter().map(|image| places.by_ref().take(image.tokens()).collect()).collect())
    }

    /// Decodes and resizes an image, and returns its tiles as the encoder takes them.
    pub(crate) fn pixels(&self, image: &Image) -> Result<Vec<u8>, ImageError> {
        let picture =
            picture::decode(&image.file).map_err(|problem| ImageError::Invalid { number: image.number, problem })?;
        let mut pixels = Vec::with_capacity(image.tiles() * self.tile_bytes());
        self.tiling.cut(picture, image.layout, |picture, corner| self.shape.gather(picture, corner, &mut pixels));
        Ok(pixels)
    }
}
