//! `rankwise generate`: one prompt, or a file of requests.

mod file;
mod input;
mod interrupt;
pub(super) mod options;
mod output;
pub(super) mod print;
mod progress;
mod result;
mod results;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::{ArgGroup, Args};
use rankwise::runtime::{Event, LlmInferenceRuntime, Prompt, Request};
use rankwise::text::{Chat, Grammar};
use serde_json::{Map, Value, json};

use self::file::FileJob;
use self::input::{FileShard, Input};
use self::options::AnswerOptions;
use self::output::Output;
use self::print::Printer;
use self::result::Asked;
use super::exit::Status;
use super::model::{Amendments, ModelOptions};

/// Answer a prompt, or a file of requests
#[derive(Args)]
#[command(allow_negative_numbers = true, group(ArgGroup::new("as_json").args(["json", "input"]).multiple(true)))]
pub struct Generate {
    /// What to ask
    #[arg(required_unless_present = "input", conflicts_with = "input")]
    prompt: Option<String>,

    /// A system message to put before the prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with_all = ["raw", "input"])]
    system: Option<String>,

    /// A PNG, JPEG or WebP file to put before the prompt; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with = "input")]
    image: Vec<PathBuf>,

    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with = "input")]
    raw: bool,

    /// Print the result as a line of JSON instead of streaming the text
    #[arg(long)]
    json: bool,

    /// Add log-probabilities, with this many alternatives, to JSON results
    #[arg(long, value_name = "N", requires = "as_json")]
    logprobs: Option<u32>,

    /// A JSON Lines file of OpenAI request bodies, or a TensorRT Edge-LLM request file; - for standard input
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,

    /// A new or empty file for the results, each written as it finishes [default: standard output, in input order]
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    output: Option<PathBuf>,

    /// Finish an --output file that an earlier run began, with the same input, model and options
    #[arg(long, requires = "output")]
    resume: bool,

    /// Run only every Nth request of the file, from the one with index I
    #[arg(long, value_name = "I/N", conflicts_with = "prompt")]
    shard: Option<FileShard>,

    #[command(flatten)]
    answer: AnswerOptions,

    #[command(flatten)]
    model: ModelOptions,
}

impl Generate {
    pub fn run(mut self) -> anyhow::Result<Status> {
        let mut request = self.answer.request()?;
        request.sampling.logprobs = self.logprobs;
        let request = options::check(request)?;
        match self.input.take() {
            Some(input) => self.answer_file(input, request),
            None => self.answer_prompt(request),
        }
    }

    fn answer_file(&self, input: PathBuf, defaults: Request) -> anyhow::Result<Status> {
        let open = |amendments: &mut Amendments| {
            interrupt::exit_at_once();
            let defaults = Request { grammar: self.answer.grammar()?, ..defaults };
            let input = Input::open(input)?;
            amendments.lora.extend(input.survey.iter().flat_map(|survey| survey.summary.adapters.clone()));
            let output = self.output.clone().filter(|path| path.as_os_str() != "-");
            ensure!(!self.resume || output.is_some(), "--resume needs an --output that is a file");
            let options = self.options_that_shape_results(&defaults)?;
            let output =
                output.map(|path| Output::open(path, self.resume, input.survey.as_ref(), options)).transpose()?;
            amendments.max_model_len = output.as_ref().and_then(Output::earlier_max_len);
            // With a bound, submitting never waits for the image encoder, and so holds back no result.
            amendments.max_queued_requests = Some(NonZeroUsize::MAX);
            Ok(FileJob { input, defaults, shard: self.shard.unwrap_or(FileShard::WHOLE), output })
        };
        self.model.run_amended(open, interrupt::catch, |runtime, job| {
            self.answer.check_against(runtime)?;
            job.run(runtime, self.model.name())
        })
    }

    /// Those that were given, by name.
    fn options_that_shape_results(&self, defaults: &Request) -> serde_json::Result<Map<String, Value>> {
        // Through text, so that an f32 is its few digits, which read back exactly.
        let mut options: Map<String, Value> = serde_json::from_str(&serde_json::to_string(&self.answer)?)?;
        options.extend(self.model.options_that_shape_results());
        options.extend([("logprobs".into(), json!(self.logprobs)), ("shard".into(), json!(self.shard))]);
        if let Some(Grammar::JsonSchema(schema)) = &defaults.grammar {
            // As text, since the order of its properties is that of the answer's.
            options.insert("json_schema".into(), schema.to_string().into());
        }
        options.retain(|name, value| match name.as_str() {
            "dtype" => value != "auto",
            _ => ![json!(null), json!(false), json!([])].contains(value),
        });
        Ok(options)
    }

    fn answer_prompt(mut self, mut request: Request) -> anyhow::Result<Status> {
        self.model.for_one_request();
        let text = self.prompt.take().unwrap_or_default();
        let system = self.system.as_deref().map(options::system_message).into_iter();
        let chat = Chat::new(system.chain([options::user_message(self.image.len(), &text)]).collect());
        request.prompt = if self.raw { Prompt::Text(text) } else { Prompt::Chat(chat) };
        let prepare = || {
            request.grammar = self.answer.grammar()?;
            for path in &self.image {
                let image = options::read_image(path).with_context(|| format!("cannot read {}", path.display()))?;
                request.images.push(image.into());
            }
            Ok((request, Instant::now()))
        };
        self.model.run(prepare, || (), |runtime, (request, started)| self.stream(runtime, request, started.elapsed()))
    }

    fn stream(&self, runtime: &LlmInferenceRuntime, request: Request, loading: Duration) -> anyhow::Result<Status> {
        self.answer.check_against(runtime)?;
        let asked = Asked::of(runtime, &request);
        // Under a schema, standard output is only the JSON.
        let parser = request.grammar.as_ref().and_then(|_| print::reply_parser(runtime, &request));
        let mut printer = (!self.json).then(|| Printer::new(parser));
        for event in runtime.submit(request)? {
            match event {
                Event::Token { text, .. } => printer.as_mut().map_or(Ok(()), |printer| printer.push(text))?,
                Event::Done(outcome) => {
                    let response = outcome?;
                    match printer.take() {
                        Some(printer) => drop(printer.finish()?),
                        None => print::print(&result::line(0, None, asked.clone(), Ok(&response))?)?,
                    }
                    let timings = print::timings(&response, runtime.speculative_decoding_strategy_name());
                    let _ = writeln!(std::io::stderr(), "loaded in {:.2} s; {timings}", loading.as_secs_f64());
                }
            }
        }
        Ok(Status::SUCCESS)
    }
}
