//! The CUDA backend against the CPU's, on the same steps.

mod encoder;
mod steps;
mod toy;

use self::toy::{Sizes, Toy, VOCAB};
use super::*;
use crate::backend::cpu::CpuBackend;
use crate::backend::{Admission, PageGrant};
use crate::sampling::{Logprobs, Sampled, SamplingParams, SequenceSampling};
use crate::{Adapter, Page, Slot, Token};

const LIMITS: Limits = Limits { max_seqs: 5, max_step_tokens: 512, max_picks: 160, max_len: 768 };
const PENALTY: f32 = 2.0;

/// Between them they take Hopper's prefill kernels and the portable one, fold the norm and do not, divide an adapter's
/// columns on either side of the MLP, and have from one to ten rows in a branch of a tree.
const SIZES: [Sizes; 4] = [
    Sizes {
        dtype: DType::Bf16,
        hidden: 1096,
        head_dim: 128,
        query_groups: &[4],
        mlp: 72,
        window: None,
        has_extras: false,
    },
    Sizes {
        dtype: DType::F16,
        hidden: 72,
        head_dim: 64,
        query_groups: &[3, 1],
        mlp: 1048,
        window: None,
        has_extras: true,
    },
    Sizes {
        dtype: DType::F16,
        hidden: 40,
        head_dim: 16,
        query_groups: &[18, 2],
        mlp: 40,
        window: Some(5),
        has_extras: true,
    },
    Sizes {
        dtype: DType::F16,
        hidden: 64,
        head_dim: 144,
        query_groups: &[2],
        mlp: 64,
        window: Some(400),
        has_extras: false,
    },
];

/// A step, without the pages that depend on the backend.
#[derive(Clone, Default)]
struct Turn {
    step: Step,
    masks: Vec<Mask>,
    /// A slot admitted now, and the one whose first [`PAGE_TOKENS`] places it shares.
    shares: Option<(Slot, Slot)>,
}

fn admission(slot: u32, adapter: Option<u32>) -> Admission {
    let logprobs = Some(VOCAB as u32);
    let params = SamplingParams { temperature: 0.0, presence_penalty: PENALTY, logprobs, ..SamplingParams::default() };
    let sampling = SequenceSampling { params, stop_tokens: vec![], prompt_len: 0, history: vec![] };
    Admission { slot: Slot(slot), sampling, adapter: adapter.map(Adapter) }
}

/// Runs the turns on one rank, with as many in flight as the backend takes.
fn play<B: Backend>(backend: &mut B, sizes: Sizes, groups: &Groups, turns: &[Turn]) -> Vec<Outcome> {
    let toy = Toy::load(backend, sizes, groups);
    let (forward, table_len) = (|backend: &mut B| toy.forward(backend), LIMITS.max_len / B::PAGE_TOKENS);
    backend.allocate_pages(LIMITS.max_seqs * table_len).unwrap();
    backend.warm_up(&forward).unwrap();
    let mut outcomes = Vec::new();
    for (submitted, turn) in (1..).zip(turns) {
        let mut step = Step { masked: !turn.masks.is_empty() && groups.samples(), ..turn.step.clone() };
        for &Admission { slot, .. } in &turn.step.admitted {
            step.pages.extend((0..table_len as u32).map(|index| {
                let shared = turn.shares.filter(|it| it.0 == slot && (index as usize) < PAGE_TOKENS / B::PAGE_TOKENS);
                PageGrant { slot, index, page: Page(index * LIMITS.max_seqs as u32 + shared.map_or(slot, |it| it.1).0) }
            }));
        }
        backend.submit(&step, &forward).unwrap();
        if step.masked {
            backend.constrain(&turn.masks).unwrap();
        }
        let kept = if submitted == turns.len() { 0 } else { B::STEPS_IN_FLIGHT - 1 };
        while outcomes.len() + kept < submitted {
            outcomes.push(backend.collect().unwrap());
        }
    }
    outcomes
}

/// Runs the turns on `tensor` × `stages` ranks that share a GPU, and joins the stages' outcomes.
fn on_gpu(sizes: Sizes, [tensor, stages]: [usize; 2], turns: &[Turn]) -> Vec<Outcome> {
    let rank = |all: HostComm| {
        let split = |color| all.split(Some(color), all.rank()).unwrap().unwrap();
        let groups = Groups { tensor: split(all.rank() / tensor), pipeline: split(all.rank() % tensor), all };
        let mut backend = CudaBackend::new(sizes.geometry(&groups), LIMITS, groups.clone(), 0, 0.5).unwrap();
        let outcomes = play(&mut backend, sizes, &groups, turns);
        groups.all.sync(true).unwrap();
        outcomes
    };
    let ranks: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            HostComm::threads(tensor * stages).into_iter().map(|all| scope.spawn(|| rank(all))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let mut joined = vec![Outcome::default(); turns.len()];
    for stage in ranks.chunks(tensor) {
        for (turn, joined) in joined.iter_mut().enumerate() {
            assert!(stage.iter().all(|rank| rank[turn].sampled == stage[0][turn].sampled), "the ranks disagree");
            joined.sampled.extend(stage[0][turn].sampled.clone());
            joined.observations.extend(stage.iter().flat_map(|rank| rank[turn].observations.clone()));
        }
    }
    joined
}

/// How far a value of about 1 may be from the CPU's.
fn tolerance(dtype: DType) -> f32 {
    if dtype == DType::F16 { 0.02 } else { 0.12 }
}

#[track_caller]
fn assert_close(got: &[f32], want: &[f32], tolerance: f32, case: &str) {
    assert_eq!(got.len(), want.len(), "{case}");
    for (at, (got, want)) in got.iter().zip(want).enumerate() {
        assert!((got - want).abs() <= tolerance * want.abs().max(1.0).sqrt(), "{case}: [{at}] is {got}, not {want}");
    }
}

/// A pick's token, and the log-probability of each token.
fn distribution(sampled: &Sampled) -> (Token, Vec<f32>) {
    let Sampled::Token(token, Some(Logprobs { logprob, top })) = sampled else { panic!("{sampled:?}") };
    let mut all = vec![f32::NAN; VOCAB];
    top.iter().for_each(|(token, logprob)| all[token.index()] = *logprob);
    assert_eq!(*logprob, all[token.index()]);
    (*token, all)
}

/// Plays the turns twice on the GPU, so that graphs replay them on stale pages, and compares both with the CPU.
fn assert_matches_the_cpu(sizes: Sizes, plan: [usize; 2], turns: &[Turn]) {
    let alone = Groups::alone();
    let mut cpu = CpuBackend::new(sizes.geometry(&alone), LIMITS, alone.clone(), Some(1)).unwrap();
    let expected = play(&mut cpu, sizes, &alone, turns);
    let (outcomes, tolerance) = (on_gpu(sizes, plan, &[turns, turns].concat()), tolerance(sizes.dtype));
    for (turn, (got, want)) in outcomes.iter().zip(expected.iter().cycle()).enumerate() {
        let case = format!("{sizes:?} on {plan:?}, turn {turn}");
        assert_eq!(
            (got.sampled.len(), got.observations.len()),
            (want.sampled.len(), want.observations.len()),
            "{case}"
        );
        for (pick, (got, want)) in got.sampled.iter().zip(&want.sampled).enumerate() {
            let ((token, got), (wanted, want)) = (distribution(got), distribution(want));
            assert_close(&got, &want, tolerance, &format!("{case}, pick {pick}"));
            // Rounding may flip a near-tie, between tokens of which one may be penalized.
            let gap = (want[token.index()] - want[wanted.index()]).abs();
            assert!(gap.min((gap - PENALTY).abs()) < tolerance, "{case}, pick {pick}: {token:?}, not {wanted:?}");
        }
        for want in &want.observations {
            let got = got.observations.iter().find(|it| (it.slot, it.point) == (want.slot, want.point)).expect(&case);
            assert_close(&got.values, &want.values, tolerance, &format!("{case}, point {}", want.point));
        }
    }
}
