//! Images: from a file's bytes to rows of the decoder's residual stream.
//!
//! The runtime sees only tiles of a fixed size, each of which becomes a fixed number of tokens. How a picture is cut
//! into them is in `tiling`, and how they are encoded is in `siglip`: another family replaces those two.

mod config;
mod encoder;
mod error;
mod picture;
mod processor;
mod prune;
mod siglip;
mod tiling;

pub use config::VisionConfig;
pub(super) use config::{PROCESSOR_FILES, has_processor, is_vision_model};
pub(crate) use encoder::{Encoder, encoder_bytes};
pub(crate) use error::ImageError;
pub use picture::MAX_IMAGE_BYTES;
pub(crate) use processor::Image;
pub(crate) use prune::prune;

#[cfg(test)]
mod tests;
