//! Times the host sampler, and the device's if there is a GPU: `cargo run --release --example sampler_bench`.

use std::time::{Duration, Instant};

use anyhow::Result;
use rand::prelude::*;
use rankwise::backend::cuda::{DeviceSampler, HostStaged, SampleRow};
use rankwise::comm::HostComm;
use rankwise::sampling::{HostSampler, Pick, Picking, SamplingParams, SequenceSampling, derive_seed};
use rankwise::{Slot, Token};
use rankwise_kernels::cpu::KernelSet;
use rankwise_kernels::cuda::{Buffer, Device, Stopwatch, Stream};

const VOCAB: usize = 151_936;
const HOST_ROWS: [usize; 2] = [1, 16];
const DEVICE_ROWS: [usize; 4] = [1, 8, 64, 256];
/// Calls that are timed together, each at its own position.
const CALLS: u32 = 16;

fn cases() -> [(&'static str, SamplingParams); 7] {
    let plain = SamplingParams { temperature: 0.8, ..SamplingParams::default() };
    let top_k = SamplingParams { top_k: 50, top_p: 0.9, ..plain.clone() };
    [
        ("greedy", SamplingParams { temperature: 0.0, ..plain.clone() }),
        ("top-k 50, top-p 0.9", top_k.clone()),
        ("the same, penalties", SamplingParams { repetition_penalty: 1.1, ..top_k.clone() }),
        ("the same, logprobs 20", SamplingParams { logprobs: Some(20), ..top_k.clone() }),
        ("temperature alone", plain.clone()),
        ("top-p 0.9 alone", SamplingParams { top_p: 0.9, ..plain }),
        ("top-k 1000, top-p 0.9", SamplingParams { top_k: 1000, ..top_k }),
    ]
}

fn sequence(params: &SamplingParams, slot: Slot) -> SequenceSampling {
    let params = SamplingParams { seed: derive_seed(1, slot.0.into()), ..params.clone() };
    let history = (0..if params.has_penalties() { 512 } else { 0 }).map(|at| Token(at * 293)).collect();
    SequenceSampling { params, stop_tokens: Vec::new(), prompt_len: 512, history }
}

fn slots(rows: usize) -> impl Iterator<Item = Slot> {
    (0..rows as u32).map(Slot)
}

/// The least time per call over a few runs of [`CALLS`] calls.
fn best_of(mut run: impl FnMut() -> Result<Duration>) -> Result<Duration> {
    (0..5).try_fold(Duration::MAX, |best, _| Ok(best.min(run()? / CALLS)))
}

fn time_host(params: &SamplingParams, rows: usize, logits: &[f32]) -> Result<Duration> {
    let mut sampler = HostSampler::new(HostComm::threads(1).remove(0), 0..VOCAB, rows, KernelSet::from_env()?);
    slots(rows).for_each(|slot| sampler.admit(slot, &sequence(params, slot)));
    best_of(|| {
        let start = Instant::now();
        for position in 512..512 + CALLS {
            let picks: Vec<_> = slots(rows).map(|slot| Pick { slot, position, picking: Picking::Next }).collect();
            sampler.sample(&picks, &[], &logits[..rows * VOCAB])?;
        }
        Ok(start.elapsed())
    })
}

struct Gpu {
    sampler: DeviceSampler,
    logits: Buffer<f32>,
    stream: Stream,
}

impl Gpu {
    fn new() -> Result<Self> {
        let (stream, rows) = (Stream::new(&Device::open(0)?)?, DEVICE_ROWS[3]);
        let sampler = DeviceSampler::new(&stream, 0..VOCAB, 1, rows, rows)?;
        Ok(Self { sampler, logits: Buffer::uninitialized(stream.device(), rows * VOCAB)?, stream })
    }

    /// Admits a sequence to every slot while the device is busy, and returns the host's time for each.
    fn prepare(&mut self, params: &SamplingParams, logits: &[f32]) -> Result<Duration> {
        let sequences: Vec<_> = slots(DEVICE_ROWS[3]).map(|slot| (slot, sequence(params, slot))).collect();
        (0..200).try_for_each(|_| self.logits.fill_bytes(&self.stream, 0))?;
        let start = Instant::now();
        sequences.iter().try_for_each(|(slot, sequence)| self.sampler.admit(&self.stream, *slot, sequence))?;
        let each = start.elapsed() / sequences.len() as u32;
        for offset in (0..self.logits.len()).step_by(logits.len()) {
            self.logits.write(&self.stream, offset, logits)?;
        }
        Ok(each)
    }

    fn time(&self, rows: usize) -> Result<Duration> {
        let Self { sampler, logits, stream } = self;
        let call = |position| slots(rows).map(move |Slot(slot)| SampleRow { slot, position, outcome: slot });
        let table = Buffer::from_slice(stream, &(512..512 + CALLS).flat_map(call).collect::<Vec<_>>())?;
        let (plan, alone) = (sampler.plan(slots(rows)), HostStaged(HostComm::threads(1).remove(0)));
        let graph = stream.capture(|| {
            (0..CALLS as usize).try_for_each(|call| {
                // SAFETY: the table has this call's rows, whose slots are admitted, and there are logits for each.
                unsafe { sampler.enqueue(stream, plan, table.ptr().at(call * rows), rows, logits.ptr(), VOCAB, &alone) }
            })
        })?;
        let stopwatch = Stopwatch::new(stream)?;
        best_of(|| {
            // The first replay keeps the device busy while the second is queued.
            // SAFETY: the buffers outlive the stopwatch's wait.
            unsafe {
                graph.launch(stream)?;
                Ok(stopwatch.time(|| graph.launch(stream))?)
            }
        })
    }
}

fn main() -> Result<()> {
    let mut gpu = if Device::count()? > 0 { Some(Gpu::new()?) } else { None };
    let rng = &mut StdRng::seed_from_u64(0);
    let mut normal =
        || (-2.0 * rng.random_range(1e-9..1f32).ln()).sqrt() * rng.random_range(0.0..std::f32::consts::TAU).cos();
    let flat: Vec<_> = (0..HOST_ROWS[1] * VOCAB).map(|_| normal()).collect();
    let peaked: Vec<_> = flat.iter().map(|logit| logit * 4.0).collect();
    let print = |time: Duration| print!("{:8.1}", time.as_secs_f64() * 1e6);

    println!(
        "µs per call on {VOCAB} logits: host for {HOST_ROWS:?} rows, then a GPU's admission and {DEVICE_ROWS:?} rows"
    );
    for (deviation, logits) in [(1, flat), (4, peaked)] {
        println!("normal logits with deviation {deviation}");
        for (name, params) in cases() {
            print!("  {name:22}");
            HOST_ROWS.iter().try_for_each(|&rows| time_host(&params, rows, &logits).map(print))?;
            if let Some(gpu) = &mut gpu {
                print!("  |");
                print(gpu.prepare(&params, &logits)?);
                DEVICE_ROWS.iter().try_for_each(|&rows| gpu.time(rows).map(print))?;
            }
            println!();
        }
    }
    Ok(())
}
