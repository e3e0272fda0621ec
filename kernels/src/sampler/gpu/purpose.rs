//! What rows of logits are for, and its way to the device.

use std::ops::Range;

use crate::cuda::{Buffer, Device, DevicePtr, Event, Pinned, Result, Stream};

/// The words of a `Purpose` of `types.cuh`.
const HEADER: usize = 5;

/// The uses of a row of logits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Use<'a> {
    /// Samples a token, which the slot remembers and counts.
    #[default]
    Next,
    /// Samples the token that would come if these had joined the answer.
    Trial(&'a [u32]),
    /// Reports this token's log-probabilities.
    Score(u32),
}

/// What one row is for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Purpose<'a> {
    /// What is wanted.
    pub kind: Use<'a>,
    /// A bit for each token of the whole vocabulary that may be picked. Tokens past the end may not.
    pub allowed: Option<&'a [u32]>,
}

/// One call's purposes on the device. The host fills one buffer while the other waits for its copy.
pub(super) struct Purposes {
    words: Buffer<u32>,
    stages: [(Pinned<u32>, Event); 2],
    /// The words of a mask that hold this rank's tokens.
    mask_words: Range<usize>,
}

impl Purposes {
    pub fn new(device: &Device, vocab: Range<usize>, rows: usize, longest_path: usize) -> Result<Self> {
        let mask_words = vocab.start / 32..vocab.end.div_ceil(32);
        let capacity = rows * (HEADER + longest_path + mask_words.len());
        let stage = || -> Result<_> { Ok((Pinned::zeroed(device, capacity)?, Event::new(device)?)) };
        Ok(Self { words: Buffer::uninitialized(device, capacity)?, stages: [stage()?, stage()?], mask_words })
    }

    pub fn ptr(&self) -> DevicePtr<u32> {
        self.words.ptr()
    }

    pub fn write(&mut self, stream: &Stream, purposes: &[Purpose<'_>]) -> Result<()> {
        self.stages.reverse();
        let (stage, copied) = &mut self.stages[0];
        copied.synchronize()?;
        let mut end = purposes.len() * HEADER;
        for (row, purpose) in purposes.iter().enumerate() {
            // Adds a list of `len` words that starts with `list` and goes on with zeros.
            let mut append = |list: &[u32], len: usize| {
                let (start, given) = (end, list.len().min(len));
                end += len;
                stage[start..start + given].copy_from_slice(&list[..given]);
                stage[start + given..end].fill(0);
                start as u32
            };
            let (kind, scored, path) = match purpose.kind {
                Use::Next => (0, 0, &[][..]),
                Use::Trial(path) => (1, 0, path),
                Use::Score(token) => (2, token, &[][..]),
            };
            let mask = purpose.allowed.map_or(0, |allowed| {
                append(allowed.get(self.mask_words.start..).unwrap_or_default(), self.mask_words.len())
            });
            let header: [u32; HEADER] = [kind, scored, append(path, path.len()), path.len() as u32, mask];
            stage[row * HEADER..][..HEADER].copy_from_slice(&header);
        }
        self.words.write(stream, 0, &stage[..end])?;
        copied.record(stream)
    }
}
