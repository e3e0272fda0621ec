//! Times the context cache and speculative decoding, each beside the same request without it:
//! `cargo run --release --example reuse_bench -- MODEL [ngram|DRAFT_MODEL [TASK...]]`.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rankwise::Token;
use rankwise::runtime::{
    DraftSource, LlmInferenceRuntime, Prompt, Request, Response, RuntimeConfig, SamplingOptions,
    SpecDecodeDraftingConfig,
};
use rankwise::text::Chat;

const RUNS: usize = 9;
const PREFIX_TOKENS: u32 = 2000;
const QUESTION_TOKENS: u32 = 20;

const EDIT: &str = "Replace the name Tom with Anna in this text, and change nothing else:\n\n\
    Tom ran the only bakery in a small town by the sea. Every morning, long before the fishing boats came back, Tom lit \
    the ovens and set out the first loaves to cool. The harbour master always bought two, and the teacher bought one \
    with seeds. In winter, storms sometimes closed the coast road for days, and flour had to come by boat. Nobody \
    complained, because Tom kept a reserve in the cellar and shared it fairly. When the town turned three hundred, the \
    mayor ordered a cake in the shape of the lighthouse, and it took a whole week to build.";
const STORY: &str = "Write a long story about a lighthouse keeper who finds a map.";

/// Each task's name, prompt, temperature and number of requests at once.
const TASKS: [(&str, &str, f32, u64); 4] =
    [("edit", EDIT, 0.0, 1), ("story", STORY, 0.0, 1), ("sampled", STORY, 1.0, 1), ("crowd", STORY, 1.0, 16)];

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn time_cache(runtime: &LlmInferenceRuntime) -> Result<()> {
    let first_token = |text: u32, question: u32| -> Result<f64> {
        let token = |place| Token(100 + (place * 7 + text + if place < PREFIX_TOKENS { 0 } else { question }) % 1000);
        let prompt = Prompt::Tokens((0..PREFIX_TOKENS + QUESTION_TOKENS).map(token).collect());
        let response = runtime.handle_request(Request { max_tokens: Some(1), ..Request::new(prompt) })?;
        Ok(response.time_to_first_token.as_secs_f64() * 1e3)
    };
    let times = (0..RUNS as u32).map(|text| Ok((first_token(text, 1)?, first_token(text, 2)?)));
    let (cold, warm) = times.collect::<Result<(Vec<_>, Vec<_>)>>()?;
    let (cold, warm) = (median(cold), median(warm));
    println!("first token: {cold:.1} ms computed, {warm:.1} ms with the prefix cached, {:.1} times", cold / warm);
    Ok(())
}

fn time_drafts(
    runtime: &LlmInferenceRuntime,
    (name, prompt, temperature, count): (&str, &str, f32, u64),
) -> Result<()> {
    let run = |disable_speculation: bool| -> Result<(f64, Vec<Response>)> {
        let request = |seed| Request {
            sampling: SamplingOptions { temperature: Some(temperature), seed: Some(seed), ..Default::default() },
            max_tokens: Some(128),
            bypass_cache: true,
            disable_speculation,
            ..Request::new(Prompt::Chat(Chat::from_prompt(None, prompt)))
        };
        let start = Instant::now();
        let streams = (0..count).map(|seed| runtime.submit(request(seed))).collect::<Result<Vec<_>, _>>()?;
        let responses = streams.into_iter().map(|stream| stream.wait()).collect::<Result<Vec<_>, _>>()?;
        let tokens: usize = responses.iter().map(|response| response.token_ids.len()).sum();
        Ok((tokens as f64 / start.elapsed().as_secs_f64(), responses))
    };
    let (mut plain, mut drafting, mut drafted, mut accepted) = (Vec::new(), Vec::new(), 0, 0);
    for turn in 0..RUNS {
        let opts_out = turn % 2 == 1;
        let mut pair = [run(opts_out)?, run(!opts_out)?];
        pair.rotate_left(opts_out.into());
        let [(with, responses), (without, _)] = pair;
        drafting.push(with);
        plain.push(without);
        drafted += responses.iter().map(|response| response.speculation.drafted_tokens).sum::<u64>();
        accepted += responses.iter().map(|response| response.speculation.accepted_tokens).sum::<u64>();
    }
    // The machine's speed drifts less within a pair than between pairs.
    let ratio = median(drafting.iter().zip(&plain).map(|(with, without)| with / without).collect());
    let (plain, drafting) = (median(plain), median(drafting));
    println!(
        "{name}: {plain:.1} tokens/s plain, {drafting:.1} drafting, {ratio:.2} times; {accepted} of {drafted} accepted"
    );
    Ok(())
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let model = arguments.next().context("usage: reuse_bench MODEL [ngram|DRAFT_MODEL [TASK...]]")?;
    let source =
        arguments.next().map(|name| if name == "ngram" { DraftSource::Ngram } else { DraftSource::Model(name) });
    let (wanted, names): (Vec<_>, _) = (arguments.collect(), TASKS.map(|(name, ..)| name));
    ensure!(wanted.iter().all(|task| names.contains(&task.as_str())), "the tasks are {}", names.join(", "));

    let drafting = source.map(SpecDecodeDraftingConfig::new);
    let runtime =
        LlmInferenceRuntime::load(&*model, RuntimeConfig { drafting: drafting.clone(), ..Default::default() })?;
    if drafting.is_none() {
        return time_cache(&runtime);
    }
    let mut tasks = TASKS.into_iter().filter(|(name, ..)| wanted.is_empty() || wanted.iter().any(|task| task == name));
    tasks.try_for_each(|task| time_drafts(&runtime, task))
}
