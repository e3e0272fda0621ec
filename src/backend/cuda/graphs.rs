//! Which steps replay from graphs.

use std::collections::{HashMap, HashSet};

use rankwise_kernels::cuda::Graph;

use super::SamplerPlan;
use super::batch::Shape;

/// A step with more tokens than this takes the device longer to run than the host to launch.
const GRAPH_TOKENS: usize = 512;
/// The most shapes to remember of steps with prompt tokens, and of other steps with drafts.
const MOST_SHAPES: usize = 256;

/// All that decides a step's launches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Launches {
    pub shape: Shape,
    /// How it samples, unless that is left to a later stage or waits for masks.
    pub plan: Option<SamplerPlan>,
}

/// The graphs of one backend.
#[derive(Default)]
pub(super) struct Graphs {
    pub captured: HashMap<Launches, Graph>,
    /// The steps that have run, without and with prompt tokens.
    seen: [HashSet<Launches>; 2],
}

impl Graphs {
    /// Whether a step is worth a graph: it only decodes, or it is short and has come before.
    pub fn suits(&mut self, launches: Launches) -> bool {
        if launches.shape.is_decode() {
            return true;
        }
        let seen = &mut self.seen[usize::from(launches.shape.tiles > 0)];
        let recurs = seen.contains(&launches);
        if launches.shape.tokens <= GRAPH_TOKENS && seen.len() < MOST_SHAPES {
            seen.insert(launches);
        }
        recurs
    }
}
