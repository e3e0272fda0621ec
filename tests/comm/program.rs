//! Seeded random programs of collectives, messages and splits, checked against a sequential model.
//!
//! Every rank draws the same program. A rank's input to a step depends only on the step and its world rank, so each
//! rank can work out alone, from the list of its group's members, what the step must give.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rankwise::comm::{HostComm, RedOp};

use crate::job::Outcome;

/// Around a slot, the switch to reducing in parts, a chunk and a whole ring.
const BYTES: [usize; 12] = [0, 8, 8, 40, 48, 200, 4096, 4104, 32_768, 70_000, 262_152, 1_100_000];

fn mix(step: u64, rank: usize) -> u64 {
    let x = (step ^ (rank as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x ^ x >> 29
}

/// Long inputs repeat with this period, which no buffer's size is a multiple of.
const PERIOD: usize = 61;

fn repeated<T: Copy>(len: usize, element: impl Fn(u64) -> T) -> Vec<T> {
    let mut all = (0..PERIOD as u64).map(element).collect::<Vec<_>>().repeat(len.div_ceil(PERIOD));
    all.truncate(len);
    all
}

fn words(step: u64, rank: usize, len: usize) -> Vec<i64> {
    repeated(len, |at| mix(step.wrapping_add(at), rank) as i64)
}

/// A value whose size depends on the rank.
fn letter(step: u64, rank: usize, most: usize) -> (usize, Option<String>) {
    let len = [0, most / 3, most][mix(step, rank) as usize % 3];
    (rank, (len > 0).then(|| format!("{:x}", mix(step, rank)).repeat(len.div_ceil(16))))
}

/// `members` are the world ranks of `comm`.
pub fn run(comm: &HostComm, members: &[usize], seed: u64, steps: usize) -> Outcome {
    let (me, n) = (members[comm.rank()], members.len());
    assert_eq!((comm.world_rank(), comm.n_ranks()), (me, n));
    let mut rng = StdRng::seed_from_u64(seed);
    for _ in 0..steps {
        let (step, root, other) = (rng.random::<u64>(), rng.random_range(0..n), rng.random_range(0..n));
        let bytes = BYTES[rng.random_range(0..BYTES.len())];
        let len = bytes / 8;
        match rng.random_range(0..9) {
            0 => comm.sync(step % 2 == 0)?,
            1 => {
                let mut data = words(step, me, len);
                comm.broadcast_slice(&mut data, root)?;
                assert!(data == words(step, members[root], len));
            }
            2 => {
                let mut value = letter(step, me, bytes);
                comm.broadcast(&mut value, root)?;
                assert!(value == letter(step, members[root], bytes));
            }
            3 => {
                let mut all = vec![0; n * len];
                comm.all_gather_slice(&words(step, me, len), &mut all)?;
                assert!(all == members.iter().map(|&rank| words(step, rank, len)).collect::<Vec<_>>().concat());
            }
            4 => {
                let all = comm.all_gather(&letter(step, me, bytes))?;
                assert!(all.into_iter().eq(members.iter().map(|&rank| letter(step, rank, bytes))));
            }
            5 | 6 => {
                let models =
                    [(RedOp::Sum, i64::wrapping_add as fn(_, _) -> _), (RedOp::Min, i64::min), (RedOp::Max, i64::max)];
                let ((op, model), mut data) = (models[step as usize % 3], words(step, me, len));
                comm.all_reduce(&mut data, op)?;
                let column = |at| members.iter().map(move |&rank| mix(step.wrapping_add(at), rank) as i64);
                assert!(data == repeated(len, |at| column(at).reduce(model).unwrap()));
            }
            7 if root != other && comm.rank() == root => {
                comm.send(&letter(step, me, bytes), other)?;
                comm.send_slice(&words(step, me, len), other)?;
            }
            7 if root != other && comm.rank() == other => {
                assert!(comm.recv::<(usize, Option<String>)>(root)? == letter(step, members[root], bytes));
                let mut data = vec![0; len];
                comm.recv_slice(&mut data, root)?;
                assert!(data == words(step, members[root], len));
            }
            7 => {}
            _ => {
                let color = |rank| [None, Some(0), Some(0), Some(0), Some(usize::MAX)][mix(step, rank) as usize % 5];
                let key = |rank| mix(!step, rank) as usize % 3;
                let part = comm.split(color(me), key(me))?;
                assert_eq!(part.is_some(), color(me).is_some());
                let mut expected: Vec<_> = members.iter().copied().filter(|&rank| color(rank) == color(me)).collect();
                expected.sort_by_key(|&rank| key(rank));
                part.map_or(Ok(()), |part| run(&part, &expected, step, steps / 4))?;
            }
        }
    }
    Ok(())
}
