//! The requests that are timed, as OpenAI bodies.

use rand::prelude::*;
use serde_json::{Value, json};

const PROMPT_TOKENS: usize = 100;

/// What is done with a body.
#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    Answer,
    Stream,
    /// With a real model's tokenizer.
    Tokenize,
}

pub struct Load {
    pub task: Task,
    pub bodies: Box<dyn Iterator<Item = Value>>,
    /// The requests that a client keeps open.
    pub at_once: usize,
    pub max_num_seqs: Option<usize>,
    pub cache_tokens: Option<usize>,
}

/// A load's name, its usual size, and the load of a given size.
pub type Kind = (&'static str, usize, fn(usize) -> Load);

pub const KINDS: [Kind; 5] = [
    ("requests", 100_000, short_requests),
    ("streams", 100, open_streams),
    ("prompt-chars", 100_000, long_prompt),
    ("answer-tokens", 4_000, long_answer),
    ("cached-prompts", 2_000, distinct_prompts),
];

impl Load {
    fn new(task: Task, bodies: impl IntoIterator<Item = Value> + 'static) -> Self {
        Self { task, bodies: Box::new(bodies.into_iter()), at_once: 64, max_num_seqs: None, cache_tokens: None }
    }
}

fn short_requests(count: usize) -> Load {
    Load::new(Task::Answer, (0..count).map(|index| json!({"prompt": format!("line {index}"), "max_tokens": 2})))
}

fn open_streams(count: usize) -> Load {
    let body = |index| json!({"prompt": format!("line {index}"), "max_tokens": 200, "ignore_eos": true});
    Load { at_once: count, max_num_seqs: Some(count), ..Load::new(Task::Stream, (0..count).map(body)) }
}

fn long_prompt(chars: usize) -> Load {
    let (letters, random) = (Vec::from_iter("etaoinshrdlu   ,\n1é".chars()), &mut StdRng::seed_from_u64(1));
    let prompt: String = (0..chars).filter_map(|_| letters.choose(random)).collect();
    Load::new(Task::Tokenize, [json!({"prompt": prompt})])
}

fn long_answer(tokens: usize) -> Load {
    let body = json!({
        "prompt": "Numbers:",
        "max_tokens": tokens,
        "seed": 1,
        "stop": Vec::from_iter((0..100).map(|index| format!(", {index}, never"))),
        "logprobs": 5,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.01,
        "guided_json": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 999}, "minItems": tokens},
    });
    Load::new(Task::Stream, [body])
}

/// The context cache holds a quarter of them.
fn distinct_prompts(count: usize) -> Load {
    let mut random = StdRng::seed_from_u64(1);
    let mut prompt = move || Vec::from_iter((0..PROMPT_TOKENS).map(|_| random.random_range(3..200)));
    let bodies = (0..count).map(move |_| json!({"prompt": prompt(), "max_tokens": 1}));
    Load { cache_tokens: Some(count * PROMPT_TOKENS / 4), ..Load::new(Task::Answer, bodies) }
}
