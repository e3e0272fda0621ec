//! What a leader and the ranks say to each other.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::backend::{Outcome, Step};
use crate::sampling::Mask;
use crate::scheduler::Model;

/// What a leader tells the head of a stage.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::runtime) enum Command {
    /// Starts a step. Numbers rise over the steps of both models.
    Step {
        number: u64,
        model: Model,
        step: Step,
    },
    /// Lets the last step sample.
    Constrain(Vec<Mask>),
    /// Finishes the steps up to this number.
    Collect(u64),
    /// Divides these tiles among the stage's ranks.
    Encode(Vec<u8>),
    WarmUp,
    Stop,
}

impl Command {
    /// Whether the head passes it on to the rest of its tensor group.
    pub fn is_for_group(&self) -> bool {
        !matches!(self, Self::Step { model: Model::Draft, .. } | Self::Collect(_))
    }

    /// Whether the next command must be `Constrain`.
    pub fn awaits_masks(&self) -> bool {
        matches!(self, Self::Step { step, .. } if step.masked)
    }
}

/// What the head of a stage tells its leader.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::runtime) enum Reply {
    Outcome(Outcome),
    Embeddings(Vec<f32>),
}

/// The stages that reply to a step: the one that samples, and all if it observes.
pub(in crate::runtime) fn reporting_stages(model: Model, step: &Step, stages: usize) -> Range<usize> {
    match model {
        Model::Draft => 0..1,
        Model::Target if step.feeds.iter().any(|feed| !feed.observed.is_empty()) => 0..stages,
        Model::Target => stages - 1..stages,
    }
}

/// An encoder's input.
#[derive(Clone, Copy)]
pub(in crate::runtime) struct Tiles<'a> {
    pub pixels: &'a [u8],
    pub tile_bytes: usize,
}

impl<'a> Tiles<'a> {
    /// One of `parts` runs of whole tiles, which are as even as can be.
    pub fn share(self, part: usize, parts: usize) -> &'a [u8] {
        let start = |part: usize| (self.pixels.len() / self.tile_bytes * part).div_ceil(parts) * self.tile_bytes;
        &self.pixels[start(part)..start(part + 1)]
    }
}
