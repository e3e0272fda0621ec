//! Every plan answers as one rank does, by every route, but for rounding.

use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::harness::{rankwise, run};
use crate::job::{Job, Ranks, gpus};

const PLANS: [[usize; 3]; 8] = [[2, 1, 1], [1, 2, 1], [1, 1, 2], [4, 1, 1], [1, 4, 1], [1, 1, 4], [2, 2, 1], [2, 1, 2]];
const TOKENS: usize = 6;
/// What rounding to bf16 may move a log-probability by.
const ROUNDING: f64 = 0.03;

/// Samplers that exchange a shortlist, contenders and histograms, on prompts of up to two steps.
fn requests() -> Vec<Value> {
    let samplers = [json!({"temperature": 0}), json!({"top_k": 20}), json!({"top_p": 0.8}), json!({"logprobs": 2})];
    let request = |(seed, sampler): (usize, &Value)| {
        let prompt: Vec<_> = (0..1 + seed * seed * 3 / 4).map(|at| (7 * seed + at * at) % 250).collect();
        let mut request = json!({"prompt": prompt, "max_tokens": TOKENS, "ignore_eos": true, "seed": seed});
        request.as_object_mut().unwrap().extend(sampler.as_object().unwrap().clone());
        request
    };
    samplers.iter().cycle().take(8).enumerate().map(request).collect()
}

/// The results, and what the job said.
fn answers(mut job: Job) -> (Vec<Value>, String) {
    let run = run(job.command.args(["--max-model-len", "320"]), "");
    assert_eq!(run.status, 0, "{:?}: {}", job.command, run.stderr);
    (job.results(), run.stderr)
}

/// A near-tie may go either way, and all that follows it then differs. So a few answers may part from one rank's.
fn assert_agree(ranks: Ranks, way: &str) {
    static ONE_RANK: LazyLock<Vec<Value>> =
        LazyLock::new(|| answers(Job::new(Ranks::Threads("auto"), [1; 3], &requests())).0);
    for plan in PLANS {
        let (results, said) = answers(Job::new(ranks, plan, &requests()));
        if gpus() > 1 && said.contains("not linked") {
            eprintln!("SKIPPED {plan:?}: {said}");
            continue;
        }
        assert!(plan[0] == 1 || said.contains(&format!("tensor ranks exchange through {way}")), "{plan:?}: {said}");
        assert_eq!(results.len(), ONE_RANK.len());
        let mut parted = 0;
        for (got, want) in results.iter().zip(&*ONE_RANK) {
            let same = (0..TOKENS).take_while(|&at| got["token_ids"][at] == want["token_ids"][at]).count();
            parted += usize::from(same < TOKENS);
            for at in (0..same).filter(|_| want["logprobs"].is_array()) {
                let [got, want] = [got, want].map(|it| it["logprobs"][at]["logprob"].as_f64().unwrap());
                assert!((got - want).abs() < ROUNDING, "{ranks:?} {plan:?}: {got} for {want}");
            }
        }
        eprintln!("{plan:?}: {} of {} answers are those of one rank", results.len() - parted, results.len());
        assert!(parted <= 2, "{ranks:?} {plan:?}: {results:?}, but one rank gives {:?}", *ONE_RANK);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn processes_over_nccl_agree_with_one_rank() {
    assert_agree(Ranks::Hosts("nccl"), "NCCL");
}

#[test]
#[ignore = "needs a GPU"]
fn processes_over_ipc_agree_with_one_rank() {
    assert_agree(Ranks::Processes("peer"), "peer memory (CUDA IPC)");
}

#[test]
#[ignore = "needs a GPU"]
fn threads_over_direct_pointers_agree_with_one_rank() {
    assert_agree(Ranks::Threads("peer"), "peer memory (direct pointers)");
}

/// Which route that is depends on the machine.
#[test]
#[ignore = "needs a GPU"]
fn processes_by_the_default_route_agree_with_one_rank() {
    assert_agree(Ranks::Processes("auto"), "");
}

#[test]
#[ignore = "needs a GPU"]
fn processes_through_the_host_agree_with_one_rank() {
    assert_agree(Ranks::Processes("host"), "the host");
}

/// The stand-in for ssh runs each host's command here.
#[test]
#[ignore = "needs a GPU"]
fn the_doctor_times_nccl_between_nodes() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("shell"), "NCCL_HOSTID=$1 exec sh -c \"$2\"").unwrap();
    let options = ["doctor", "--ssh", "sh shell", "--host", "one.invalid,two.invalid", "--interface", "lo"];
    let ran = run(rankwise().args(options).current_dir(&folder), "");
    println!("{}", ran.stdout);
    assert!(ran.status == 0 && ran.stdout.contains("an all-reduce through NCCL via"), "{}", ran.stderr);
}

/// Four ranks pass up to 248 of these rows at once. More go to NCCL, or in pieces where that is not to be had.
#[test]
#[ignore = "needs a GPU"]
fn a_prompt_too_long_for_one_exchange_agrees_with_one_rank() {
    let request = [json!({"prompt": Vec::from_iter(0..260), "max_tokens": 2, "temperature": 0, "logprobs": 0})];
    let answer = |ranks, tensor| {
        let (results, said) = answers(Job::with_steps_of(320, ranks, [tensor, 1, 1], &request));
        ([0, 1].map(|at| results[0]["logprobs"][at]["logprob"].as_f64().unwrap()), said)
    };
    let (want, _) = answer(Ranks::Processes("auto"), 1);
    for ranks in [Ranks::Processes("peer"), Ranks::Hosts("peer")] {
        let (got, said) = answer(ranks, 4);
        assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() < ROUNDING), "{got:?} for {want:?}");
        assert!(matches!(ranks, Ranks::Processes(_)) || said.contains("NCCL"), "{said}");
    }
}
