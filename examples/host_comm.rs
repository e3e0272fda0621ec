//! Estimates π across ranks, with nothing but `HostComm`.
//!
//! ```text
//! cargo build --release --bins --example host_comm
//! target/release/rankwise launch -n 4 -- target/release/examples/host_comm
//! ```
//!
//! It runs the same under `mpirun`, `mpiexec`, `srun` and `torchrun --no-python`, and alone as one rank.

use rankwise::comm::{self, CommError, HostComm, JoinOptions, RedOp};

fn main() -> Result<(), CommError> {
    let world = match comm::join(&JoinOptions::default())? {
        Some(joined) => joined.comm,
        None => HostComm::threads(1).remove(0),
    };
    let (rank, n_ranks) = (world.rank(), world.n_ranks());

    // Rank 0 decides how finely to integrate 4 / (1 + x²) from 0 to 1.
    let mut strips = if rank == 0 { 1_000_000 } else { 0 };
    world.broadcast(&mut strips, 0)?;

    let width = 1.0 / strips as f64;
    let height = |strip: usize| 4.0 / (1.0 + ((strip as f64 + 0.5) * width).powi(2));
    let mut area = [(rank..strips).step_by(n_ranks).map(height).sum::<f64>() * width];
    world.all_reduce(&mut area, RedOp::Sum)?;

    // The even ranks form a group of their own, and exchange a serde value.
    if let Some(even) = world.split((rank % 2 == 0).then_some(0), rank)? {
        let names = even.all_gather(&format!("rank {rank}"))?;
        if even.rank() == 0 {
            println!("π ≈ {:.9} on {n_ranks} ranks; the even ones are {}", area[0], names.join(", "));
        }
    }
    Ok(())
}
