//! What a build without the `mpi` feature does when asked for MPI.

use super::error::{CommError, Result};
use super::world::Network;

fn missing() -> CommError {
    let cure = "build with `--features mpi`, or use --comm auto, which also runs under mpirun";
    CommError::Invalid(format!("this build has no MPI transport; {cure}"))
}

pub(super) fn require() -> Result<()> {
    Err(missing())
}

pub(super) fn share(_n_ranks: usize, _rank: usize, _id: Option<String>) -> Result<String> {
    Err(missing())
}

pub(super) fn network(_n_ranks: usize, _rank: usize) -> Result<Box<dyn Network>> {
    Err(missing())
}
