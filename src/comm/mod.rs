//! Groups of ranks on the host, and the collectives among them.
//!
//! ```
//! use rankwise::comm::{HostComm, RedOp};
//!
//! std::thread::scope(|scope| {
//!     for comm in HostComm::threads(3) {
//!         scope.spawn(move || {
//!             let mut sum = [comm.rank() as f32];
//!             comm.all_reduce(&mut sum, RedOp::Sum).unwrap();
//!             assert_eq!(sum, [3.0]);
//!         });
//!     }
//! });
//! ```

mod call;
mod device;
mod error;
mod group;
mod health;
mod host_comm;
mod id;
mod join;
mod level;
#[cfg_attr(not(feature = "mpi"), path = "no_mpi.rs")]
mod mpi;
mod net;
mod outbox;
mod reduce;
mod shm;
mod tiers;
mod value;
mod wait;
mod wire;
mod world;

use std::time::Duration;

pub use device::OnDevice;
pub use error::{Cause, CommError, Stall};
pub use health::Busy;
#[doc(hidden)]
pub use health::CallWatch;
pub use host_comm::HostComm;
pub use id::{HostGroupId, Transport};
pub use join::{JoinOptions, Joined, Starter, StarterKind, join};
pub use reduce::{RedOp, Reducible};
pub(crate) use tiers::Placement;
pub use value::Value;

/// How long a rank may keep others waiting, unless the caller chooses.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// Repeats a system call that a signal has interrupted.
fn retry<T>(mut call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    loop {
        match call() {
            Err(nix::Error::EINTR) => {}
            done => return done,
        }
    }
}
