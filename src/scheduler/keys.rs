//! The names under which the context cache knows full pages.

use bytemuck::cast_slice;
use sha2::{Digest, Sha256};

use super::Sequence;

/// A digest of all that a page's keys and values depend on. Callers choose the input, so it must resist collisions.
pub(super) type Key = [u8; 32];

/// Extends `keys` to the sequence's first `pages` pages. Each key covers the one before it.
pub(super) fn extend(keys: &mut Vec<Key>, sequence: &Sequence, pages: usize, page_tokens: usize) {
    for page in keys.len()..pages {
        let places = page * page_tokens..(page + 1) * page_tokens;
        let mut digest = Sha256::new_with_prefix(keys.last().copied().unwrap_or_else(|| root(sequence)));
        digest.update(cast_slice(&sequence.tokens[places.clone()]));
        // The text before an image has the keys that it has with no image after it.
        let positions = sequence.positions_at(places.clone());
        if positions.iter().zip(places.clone()).any(|(&position, place)| position as usize != place) {
            digest.update(b"p");
            digest.update(cast_slice(&positions));
        }
        for media in sequence.media_at(places) {
            digest.update(b"m");
            digest.update(cast_slice(&[media.places.start, media.places.end]));
            digest.update(media.key);
        }
        keys.push(digest.finalize().into());
    }
}

fn root(Sequence { adapter, reuse, .. }: &Sequence) -> Key {
    let mut digest = Sha256::new_with_prefix(b"root");
    digest.update(adapter.map_or(u64::MAX, |adapter| adapter.0.into()).to_le_bytes());
    digest.update([u8::from(reuse.salt.is_some())]);
    digest.update(reuse.salt.as_deref().unwrap_or_default());
    // Hashed twice, so that no salt can spell the input of a page's key.
    Sha256::digest(digest.finalize()).into()
}
