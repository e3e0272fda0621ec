//! The `--output` file, and the record beside it that lets a later run finish it.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use rankwise::runtime::LlmInferenceRuntime;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::input::Survey;
use crate::cli::exit::Usage;

const FORMAT: u32 = 1;

/// What the results were made from. It is stored as `OUTPUT.job`.
#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    input: String,
    model: String,
    /// Each adapter's digest, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    adapters: BTreeMap<String, String>,
    /// The longest sequence, which by default depends on the memory of the first run.
    max_len: Option<NonZeroUsize>,
    /// Only the options that were given, so that a new option leaves old records valid.
    options: Map<String, Value>,
}

/// The results that earlier runs have written.
#[derive(Default)]
pub struct Finished {
    /// By request index.
    pub indices: Vec<bool>,
    pub count: usize,
    pub rejected: usize,
    /// Where the last whole line ends.
    bytes: u64,
}

/// A locked output file. Nothing in it changes before `begin`.
pub struct Output {
    path: PathBuf,
    file: File,
    /// Absent unless input and output are both ordinary files.
    record: Option<Record>,
    /// Present if the record is an earlier run's.
    finished: Option<Finished>,
}

impl Output {
    /// Opens a file that is new or empty or, to `resume`, one begun with the same input and options.
    pub fn open(
        path: PathBuf,
        resume: bool,
        input: Option<&Survey>,
        options: Map<String, Value>,
    ) -> anyhow::Result<Self> {
        let name = path.display();
        ensure!(!resume || input.is_some(), "--resume needs an --input that is a file, to check that it is the same");
        let file =
            File::options().append(true).create(true).open(&path).with_context(|| format!("cannot write {name}"))?;
        // Devices, pipes and links such as /dev/stdout have no earlier contents to protect, and no place for a record.
        if !file.metadata()?.is_file()
            || path
                .parent()
                .is_some_and(|folder| folder == "/dev" || folder == "/dev/fd" || folder.starts_with("/proc"))
        {
            ensure!(!resume, "--resume needs an --output that is a file");
            return Ok(Self { path, file, record: None, finished: None });
        }
        ensure!(!matches!(file.try_lock(), Err(TryLockError::WouldBlock)), "another job is writing to {name}");
        let (model, adapters, max_len) = Default::default();
        let record = input.map(|input| Record {
            format: FORMAT,
            input: input.sha256.clone(),
            model,
            adapters,
            max_len,
            options,
        });
        if file.metadata()?.len() == 0 {
            let beside = record_path(&path);
            let is_foreign = beside.metadata().is_ok_and(|it| it.len() > 0 || !it.is_file()) && !is_record(&beside);
            ensure!(!is_foreign, "{} is in the way of this job's record; name another --output", beside.display());
            return Ok(Self { path, file, record, finished: None });
        }
        let (Some(input), Some(wanted), true) = (input, record, resume || rankwise_launcher::restart_count() > 0)
        else {
            let cure = if input.is_some() { "add --resume to finish it, or " } else { "" };
            // Unlike a failure, this brings no restart, which would resume.
            bail!(Usage(format!("{name} exists already; {cure}name another --output")));
        };
        let earlier =
            read_record(&path, &wanted).and_then(|record| Ok((record, read_finished(&path, input.summary.requests)?)));
        let (record, finished) = earlier.with_context(|| format!("cannot resume {name}"))?;
        Ok(Self { path, file, record: Some(record), finished: Some(finished) })
    }

    /// The limit that the results so far were made under.
    pub fn earlier_max_len(&self) -> Option<NonZeroUsize> {
        self.record.as_ref()?.max_len
    }

    /// Checks or records the model and its adapters, drops a torn last line, and returns the file to append to.
    pub fn begin(self, runtime: &LlmInferenceRuntime) -> anyhow::Result<(File, Finished)> {
        let (model, adapters) = (runtime.model_fingerprint()?, runtime.adapter_fingerprints()?);
        let Self { path, file, record, finished } = self;
        match (record, &finished) {
            (Some(record), Some(finished)) => {
                ensure!(record.model == model, "cannot resume {}: it was begun with another model", path.display());
                let mut names = record.adapters.keys().chain(adapters.keys());
                if let Some(name) = names.find(|name| record.adapters.get(*name) != adapters.get(*name)) {
                    bail!("cannot resume {}: it was begun with other adapters: {name:?} differs", path.display());
                }
                file.set_len(finished.bytes)?;
            }
            (Some(record), None) => {
                let record = Record { model, adapters, max_len: NonZeroUsize::new(runtime.limits().max_len), ..record };
                let (path, text) = (record_path(&path), serde_json::to_string(&record)?);
                let written =
                    File::create(&path).and_then(|mut file| writeln!(file, "{text}").and_then(|()| file.sync_all()));
                written.with_context(|| format!("cannot write {}", path.display()))?;
            }
            // A record of some earlier job must not vouch for these results.
            (None, _) if is_record(&record_path(&path)) => _ = std::fs::remove_file(record_path(&path)),
            (None, _) => {}
        }
        Ok((file, finished.unwrap_or_default()))
    }
}

fn is_record(path: &Path) -> bool {
    path.is_file() && std::fs::read(path).is_ok_and(|bytes| serde_json::from_slice::<Record>(&bytes).is_ok())
}

fn record_path(output: &Path) -> PathBuf {
    output.with_added_extension("job")
}

/// The output's record, if its input and options are those `wanted`.
fn read_record(output: &Path, wanted: &Record) -> anyhow::Result<Record> {
    let path = record_path(output);
    let context = || format!("{} should say what it was made from", path.display());
    let record: Record = serde_json::from_slice(&std::fs::read(&path).with_context(context)?).with_context(context)?;
    ensure!(record.format == FORMAT, "it was begun by a later version of Rankwise");
    ensure!(record.input == wanted.input, "it was begun with another input");
    let mut names = record.options.keys().chain(wanted.options.keys());
    if let Some(name) = names.find(|name| record.options.get(*name) != wanted.options.get(*name)) {
        bail!("it was begun with another --{}", name.replace('_', "-"));
    }
    Ok(record)
}

fn read_finished(output: &Path, requests: usize) -> anyhow::Result<Finished> {
    #[derive(Deserialize)]
    struct Line {
        index: usize,
        error: Option<String>,
    }
    let mut finished = Finished { indices: vec![false; requests], ..Finished::default() };
    let (mut reader, mut bytes) = (BufReader::new(File::open(output)?), Vec::new());
    while reader.read_until(b'\n', &mut bytes)? > 0 && bytes.ends_with(b"\n") {
        let line =
            serde_json::from_slice(&bytes).ok().filter(|line: &Line| finished.indices.get(line.index) == Some(&false));
        let line = line.with_context(|| {
            format!("its line {} is not a result of this job; remove that line", finished.count + 1)
        })?;
        finished.indices[line.index] = true;
        finished.count += 1;
        finished.rejected += usize::from(line.error.is_some());
        finished.bytes += bytes.len() as u64;
        bytes.clear();
    }
    Ok(finished)
}
