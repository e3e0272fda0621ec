//! Prints the GB/s of the fastest plain read of 1 GiB in huge pages, which limits decoding on the CPU:
//! `cargo run --release --example read_bandwidth -- THREADS`.

use std::hint::black_box;
use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut};

const BYTES: usize = 1 << 30;
const RUNS: usize = 20;

type Line = [u64; 8];

/// Follows `STREAMS` parts of `lines` at once, and returns the bytes read. One word brings in its whole cache line.
fn read<const STREAMS: usize>(lines: &[Line]) -> usize {
    // An odd length keeps the streams in different sets of the caches.
    let len = lines.len() / STREAMS - 37;
    let streams: [_; STREAMS] = std::array::from_fn(|stream| &lines[stream * len..][..len]);
    black_box((0..len).fold(0, |seen, at| streams.iter().fold(seen, |seen, stream| seen | stream[at][0])));
    STREAMS * len * size_of::<Line>()
}

fn main() -> Result<()> {
    let threads: NonZeroUsize = std::env::args().nth(1).context("usage: read_bandwidth THREADS")?.parse()?;
    let mut memory = MmapMut::map_anon(BYTES)?;
    memory.advise(Advice::HugePage)?;
    memory.fill(1);
    let lines: &[Line] = bytemuck::cast_slice(&memory);
    let rate = |read: fn(&[Line]) -> usize| {
        let started = Instant::now();
        let bytes: usize = std::thread::scope(|scope| {
            let parts = lines.chunks_exact(lines.len() / threads);
            let readers: Vec<_> = parts.map(|part| scope.spawn(move || read(part))).collect();
            readers.into_iter().map(|reader| reader.join().expect("reading does not panic")).sum()
        });
        bytes as f64 / started.elapsed().as_secs_f64() / 1e9
    };
    let ways = [read::<1>, read::<2>, read::<4>, read::<8>];
    println!("{:.2}", ways.into_iter().cycle().take(RUNS).map(rate).fold(0.0, f64::max));
    Ok(())
}
