//! Why a request's images are refused.

use super::processor::MAX_IMAGES;

/// Why a request's images are refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImageError {
    /// There are more than [`MAX_IMAGES`].
    #[error("the request has {0} images; send at most {MAX_IMAGES}")]
    TooMany(usize),
    /// One of them is too large, damaged, or of another format.
    #[error("image {number} {problem}")]
    Invalid {
        /// Which, counting from 1.
        number: usize,
        /// The cause and the cure.
        problem: String,
    },
    /// The text has too many or too few places for them.
    #[error(
        "the request has {images} image(s), but its prompt has {marks} <image> mark(s); give each image one part of a \
         message, or one <image> in a raw prompt, and keep <image> out of other text"
    )]
    Marks {
        /// How many images there are.
        images: usize,
        /// How many places there are.
        marks: usize,
    },
    /// The tokens have too many or too few places for their embeddings.
    #[error(
        "the request's images make {needed} image tokens, but its prompt has {found}; send the prompt as a chat, and \
         keep <image> out of its text"
    )]
    Tokens {
        /// How many embeddings the images make.
        needed: usize,
        /// How many image tokens there are.
        found: usize,
    },
}
