//! Compiles a new grammar in a process of its own first, where the kernel limits what that may cost.
//!
//! llguidance counts only some of its work. A schema of 2 KB can make it copy subschemas until memory runs out, and
//! nothing can stop a thread that does so.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use llguidance::toktrie::{ApproximateTokEnv, TokEnv};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;

use super::compiler::{self, refusal};
use crate::text::TextError;

/// The program name by which a process knows that it is a trial.
const NAME: &str = "rankwise-grammar";
const MOST_SECONDS: u64 = 2;
const MOST_HEAP_BYTES: u64 = 256 << 20;
const STACK_BYTES: usize = 32 << 20;

static IS_ENABLED: AtomicBool = AtomicBool::new(false);

/// Has each new grammar compiled first by a copy of this program, with limited time and memory, so that no request
/// can exhaust either. Call it at the very start of `main`: in such a copy it does not return.
pub fn isolate_grammars() {
    if std::env::args_os().next().is_some_and(|name| name == NAME) {
        std::process::exit(stand_trial().is_err().into());
    }
    IS_ENABLED.store(true, Ordering::Relaxed);
}

/// Refuses a grammar, given as JSON, that is invalid or costs too much.
pub(super) fn run(source: &str) -> Result<(), TextError> {
    if !IS_ENABLED.load(Ordering::Relaxed) {
        return Ok(());
    }
    let mut command = Command::new("/proc/self/exe");
    // In a group of its own it misses a terminal's Ctrl-C, after which open requests are still answered.
    command.arg0(NAME).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().map_err(|error| refusal(format!("cannot start its compiler: {error}")))?;
    // A child that fails leaves no verdict. Its status is lost where SIGCHLD is ignored.
    let _ = child.stdin.take().map(|mut input| input.write_all(source.as_bytes()));
    let verdict = child.stdout.take().and_then(|output| serde_json::from_reader(BufReader::new(output)).ok());
    // A batch system signals every process of a job, which says nothing of the grammar.
    if child.wait().is_ok_and(|status| status.signal() == Some(libc::SIGTERM)) {
        return run(source);
    }
    let limits =
        || format!("compiling it takes more than {MOST_SECONDS} s or {} MiB; simplify it", MOST_HEAP_BYTES >> 20);
    verdict.unwrap_or_else(|| Some(limits())).map_or(Ok(()), |reason: String| Err(TextError::Grammar(reason)))
}

/// Compiles standard input, and prints what is wrong with it, or null. The vocabulary has little bearing on the cost.
fn stand_trial() -> anyhow::Result<()> {
    nix::sys::prctl::set_dumpable(false)?;
    for (resource, most) in [(Resource::RLIMIT_CPU, MOST_SECONDS), (Resource::RLIMIT_DATA, MOST_HEAP_BYTES)] {
        let most = most.min(getrlimit(resource)?.1);
        setrlimit(resource, most, most)?;
    }
    let mut source = String::new();
    io::stdin().read_to_string(&mut source)?;
    // Unlike the ready-made one, and like the model's, this makes the parser write no forced text ahead.
    let bytes: TokEnv = Arc::new(ApproximateTokEnv::new(ApproximateTokEnv::single_byte_env().tok_trie().clone()));
    let factory = compiler::factory(&bytes)?;
    let source = serde_json::from_str(&source).map_err(refusal);
    let reason = match source.and_then(|source| compiler::compile(&factory, source, STACK_BYTES)) {
        Err(TextError::Grammar(reason)) => Some(reason),
        outcome => outcome.map(|_| None)?,
    };
    Ok(writeln!(io::stdout(), "{}", json!(reason))?)
}
