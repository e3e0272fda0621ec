//! `rankwise chat`: a conversation in the terminal.

mod console;

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use rankwise::SessionId;
use rankwise::runtime::{Event, LlmInferenceRuntime, Prompt, Request, RequestError};
use rankwise::sampling::derive_seed;
use rankwise::text;
use serde_json::{Value, json};

use self::console::Console;
use super::exit::Status;
use super::generate::options::{self, AnswerOptions};
use super::generate::print::{self, Printer};
use super::model::ModelOptions;

/// How long Ctrl-C may go unseen while no token comes.
const KEY_CHECK: Duration = Duration::from_millis(30);
const HELP: &str = "Ctrl-C stops an answer. /clear starts over, /image FILE adds an image to your next message, and \
                    /exit or Ctrl-D leaves.";

/// Talk with a model; piped input is one message a line
#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Chat {
    /// A system message to start with
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    #[command(flatten)]
    answer: AnswerOptions,

    #[command(flatten)]
    model: ModelOptions,
}

/// What has been said.
#[derive(Clone, Default)]
struct History {
    messages: Vec<Value>,
    /// Those of the messages, then those for the next.
    images: Vec<Arc<[u8]>>,
    new_images: usize,
}

impl Chat {
    pub fn run(mut self) -> anyhow::Result<Status> {
        self.model.max_num_seqs = NonZeroUsize::new(1);
        let request = Request { session_id: Some(SessionId("chat".into())), ..self.answer.request()? };
        let prepare = || Ok(Request { grammar: self.answer.grammar()?, ..request });
        self.model.run(prepare, || (), |runtime, request| self.converse(runtime, &request))
    }

    fn converse(&self, runtime: &LlmInferenceRuntime, defaults: &Request) -> anyhow::Result<Status> {
        self.answer.check_against(runtime)?;
        // A model that can't chat says so before anything is typed.
        runtime.count_prompt_tokens(&Prompt::Chat(text::Chat::from_prompt(self.system.as_deref(), "Hello")))?;
        let system = self.system.as_deref().map(options::system_message);
        let start = History { messages: Vec::from_iter(system), ..History::default() };
        let (mut console, mut history) = (Console::open()?, start.clone());
        if console.is_interactive() {
            tell(HELP);
        }
        while let Some(line) = console.read_line()? {
            let (command, argument) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
            let outcome = match (command, argument.trim()) {
                ("", _) => Ok(()),
                ("/exit" | "/quit", "") => break,
                ("/clear", "") => {
                    history = start.clone();
                    Ok(())
                }
                ("/help" | "/image", "") => {
                    tell(HELP);
                    Ok(())
                }
                ("/image", path) => history.attach(path),
                _ => history.answer(&line, runtime, defaults, &mut console),
            };
            match outcome {
                Err(error) if console.is_interactive() && !runtime.has_stopped() => {
                    let is_full = matches!(error.downcast_ref(), Some(RequestError::PromptTooLong { .. }));
                    tell(&format!("error: {error:#}{}", if is_full { ", or start over with /clear" } else { "" }));
                }
                outcome => outcome?,
            }
        }
        Ok(Status::SUCCESS)
    }
}

impl History {
    fn attach(&mut self, path: &str) -> anyhow::Result<()> {
        self.images.push(options::read_image(path.as_ref()).with_context(|| format!("cannot read {path}"))?.into());
        self.new_images += 1;
        Ok(())
    }

    /// Adds a message and as much of its answer as the user lets come. A message that is refused leaves no trace.
    fn answer(
        &mut self,
        text: &str,
        runtime: &LlmInferenceRuntime,
        defaults: &Request,
        console: &mut Console,
    ) -> anyhow::Result<()> {
        let mut next = self.clone();
        self.images.truncate(self.images.len() - std::mem::take(&mut self.new_images));
        next.messages.push(options::user_message(std::mem::take(&mut next.new_images), text));
        let prompt = Prompt::Chat(text::Chat::new(next.messages.clone()));
        let mut request = Request { prompt, images: next.images.clone(), ..defaults.clone() };
        // The first answer is the one that `generate` gives with this seed.
        if let turn @ 1.. = self.messages.len() as u64 / 2 {
            request.sampling.seed = request.sampling.seed.map(|seed| derive_seed(seed, turn));
        }
        let answer = stream(runtime, request, console)?;
        next.messages.push(json!({"role": "assistant", "content": answer}));
        *self = next;
        Ok(())
    }
}

/// Prints an answer until it ends or the user stops it, and returns it.
fn stream(runtime: &LlmInferenceRuntime, request: Request, console: &mut Console) -> anyhow::Result<String> {
    let mut printer = Printer::new(print::reply_parser(runtime, &request));
    let mut keys = console.watch_keys()?;
    let (sender, events) = mpsc::channel();
    let id = runtime.submit_with(request, move |event| drop(sender.send(event)))?;
    let outcome = loop {
        if keys.has_interrupt() {
            runtime.cancel(id);
            break Ok(None);
        }
        match events.recv_timeout(KEY_CHECK) {
            Ok(Event::Token { text, .. }) => printer.push(text)?,
            Ok(Event::Done(outcome)) => break outcome.map(Some),
            // A rank that hangs gives its requests no last event.
            Err(RecvTimeoutError::Timeout) if !runtime.has_stopped() => {}
            Err(_) => break Err(RequestError::Stopped),
        }
    };
    let answer = printer.finish()?;
    let timings = |response| print::timings(response, runtime.speculative_decoding_strategy_name());
    tell(&format!("[{}]", outcome?.as_ref().map_or("stopped".into(), timings)));
    Ok(answer)
}

fn tell(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}
