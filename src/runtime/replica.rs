//! A replica's ranks, as its leader drives them.

use super::RuntimeError;
use crate::backend::{Outcome, Step};
use crate::comm::HostComm;
use crate::sampling::Mask;
use crate::scheduler::{Model, Terms};

/// One copy of the model, on however many ranks.
pub(super) trait Replica {
    /// What the ranks have settled on.
    fn terms(&self) -> Terms;

    /// The group that waits for the leader.
    fn comm(&self) -> &HostComm;

    /// Starts a step on all ranks.
    fn submit(&mut self, model: Model, step: Step) -> Result<(), RuntimeError>;

    /// Lets a masked step of the target model sample. It is the next call after that step's `submit`.
    fn constrain(&mut self, masks: Vec<Mask>) -> Result<(), RuntimeError>;

    /// Waits for the oldest step in flight, of either model, and returns what all stages made of it.
    fn collect(&mut self) -> Result<Outcome, RuntimeError>;

    /// Divides whole tiles among the ranks' encoders, and returns their embeddings in order. Steps may be in flight.
    fn encode(&mut self, pixels: &[u8]) -> Result<Vec<f32>, RuntimeError>;

    /// Has the ranks do now what their first steps would otherwise wait for.
    fn warm_up(&mut self) -> Result<(), RuntimeError>;

    /// Lets the ranks finish and leave.
    fn stop(&mut self) -> Result<(), RuntimeError>;
}
