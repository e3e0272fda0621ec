//! What a device must do to run a model: hold weights and the KV cache, and run a few block-level operations.
//!
//! A forward pass works on three arrays that the backend owns, each with a row per token of the step:
//!
//! | Array | Width | Written by |
//! |---|---|---|
//! | the residual stream | `hidden`, whole on every rank | `embed`, `project_out` |
//! | its normed copy | `hidden` | the same two |
//! | the branch | this rank's heads or MLP columns | `project_in`, `attend` |

pub(crate) mod cpu;
pub mod cuda;
mod error;
mod geometry;
mod group;
mod step;
mod weights;

pub use error::{BackendError, Result};
pub use geometry::Limits;
#[doc(hidden)]
pub use geometry::{Geometry, Role, Rope};
#[doc(hidden)]
pub use group::Groups;
#[doc(hidden)]
pub use step::{
    Acceptance, Admission, Draft, Embedded, Feed, Input, MAX_DRAFTS, Observation, Outcome, PageGrant, Sample, Step,
};
#[doc(hidden)]
pub use weights::{Activation, Attention, Delta, LinearWeights, Norm, Patches, WeightView};

use crate::sampling::Mask;

/// One rank's device. Calls marked *collective* are made by every rank of the tensor group, in the same order.
#[doc(hidden)]
pub trait Backend: Sized {
    /// A matrix with its bias and activation, on the device.
    type Linear;
    /// A norm's weights, on the device.
    type Vector;

    /// The tokens in one KV page.
    const PAGE_TOKENS: usize;
    /// The most steps that may be submitted and not yet collected: more than one if `submit` does not wait.
    const STEPS_IN_FLIGHT: usize = 1;

    /// Another backend on the same device, for a model that this rank runs alone: a draft model or an encoder.
    fn sibling(&self, geometry: Geometry, limits: Limits) -> Result<Self>;

    /// The bytes that this rank may still claim, given the other ranks that use the same memory. Every rank of the job
    /// calls it together.
    fn spare_memory(&mut self) -> Result<u64>;

    /// Copies a matrix to the device, converting it to the geometry's type.
    fn load_linear(&mut self, weights: &LinearWeights<'_>) -> Result<Self::Linear>;

    /// Copies a vector to the device.
    fn load_vector(&mut self, values: &[f32]) -> Result<Self::Vector>;

    /// Makes the KV cache. Called once, after the weights are loaded and before the first step.
    fn allocate_pages(&mut self, pages: usize) -> Result<()>;

    /// Does now what the first steps would otherwise wait for, such as capturing graphs. *Collective.*
    fn warm_up(&mut self, _forward: &Forward<'_, Self>) -> Result<()> {
        Ok(())
    }

    /// Starts a step: applies its changes, runs `forward` (or replays it) and samples. *Collective.*
    fn submit(&mut self, step: &Step, forward: &Forward<'_, Self>) -> Result<()>;

    /// Lets a masked step sample. It is the next call after that step's `submit`. *Collective.*
    fn constrain(&mut self, masks: &[Mask]) -> Result<()>;

    /// Waits for the oldest step in flight, and returns its outcome.
    fn collect(&mut self) -> Result<Outcome>;

    /// Lets go of the other ranks' memory, after the last step and before any rank frees its own.
    fn disconnect(&mut self) {}

    /// Runs an encoder's `forward` on some tiles, and returns the rows that it projects last.
    fn encode(&mut self, patches: &Patches<'_>, forward: &Forward<'_, Self>) -> Result<Vec<f32>>;

    /// Starts the residual stream from the step's tokens, and norms it. `table` holds this rank's vocabulary.
    fn embed(&mut self, table: &Self::Linear, norm: &Norm<Self::Vector>) -> Result<()>;

    /// In a later stage, takes the residual stream that the stage before has sent, and norms it.
    fn receive(&mut self, norm: &Norm<Self::Vector>) -> Result<()>;

    /// In an encoder: residual = patches × weightsᵀ + bias + `positions`, a row for each patch of a tile; then norms it.
    fn embed_patches(
        &mut self,
        linear: &Self::Linear,
        positions: &Self::Vector,
        norm: &Norm<Self::Vector>,
    ) -> Result<()>;

    /// Reports the residual stream to the feeds that observe `point`.
    fn observe(&mut self, point: u32) -> Result<()>;

    /// branch = activation(normed × weightsᵀ + bias).
    fn project_in(&mut self, linear: &Self::Linear) -> Result<()>;

    /// Reads the branch as queries, keys and values; norms and rotates queries and keys; stores keys and values in
    /// the cache; and replaces the branch with each query's causal attention, scaled by 1 / √`head_dim`.
    fn attend(&mut self, attention: &Attention<Self::Vector>) -> Result<()>;

    /// residual += the sum over ranks of (branch × weightsᵀ + bias); then norms the residual.
    fn project_out(&mut self, linear: &Self::Linear, norm: &Norm<Self::Vector>) -> Result<()>;

    /// Computes the logits of this rank's vocabulary, from the normed row of each pick. Unless the step observes,
    /// a backend may drop the other rows as soon as the last layer has attended.
    fn project_logits(&mut self, head: &Self::Linear) -> Result<()>;

    /// In an earlier stage, passes the residual stream on to the next.
    fn send(&mut self) -> Result<()>;

    /// In an encoder: joins consecutive normed rows into rows as wide as the matrix, and multiplies those.
    fn project_features(&mut self, linear: &Self::Linear) -> Result<()>;
}

/// A model's forward pass: the same calls on the backend every time.
#[doc(hidden)]
pub type Forward<'a, B> = dyn Fn(&mut B) -> Result<()> + 'a;
