//! The request file of a job, and which of its lines are this job's.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::Context;
use rankwise::runtime::RequestFileSummary;
use serde::Serialize;
use sha2::{Digest, Sha256};

/// Every `count`-th request, from the one with index `first`.
#[derive(Clone, Copy, Serialize)]
pub struct FileShard {
    first: usize,
    count: usize,
}

impl FileShard {
    pub const WHOLE: Self = Self { first: 0, count: 1 };

    pub fn holds(self, index: usize) -> bool {
        index % self.count == self.first
    }

    /// How many of `requests` it holds.
    pub fn share_of(self, requests: usize) -> usize {
        requests.saturating_sub(self.first).div_ceil(self.count)
    }
}

impl FromStr for FileShard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('/').and_then(|(first, count)| first.parse().ok().zip(count.parse().ok()));
        let shard = parts.map(|(first, count)| Self { first, count });
        shard.filter(|shard| shard.first < shard.count).ok_or("expected I/N with I from 0 to N - 1, such as 0/4")
    }
}

/// What a first reading tells of an input that can be read twice.
pub struct Survey {
    pub summary: RequestFileSummary,
    pub sha256: String,
}

/// An open request file.
pub struct Input {
    pub name: PathBuf,
    pub reader: Box<dyn Read + Send>,
    pub survey: Option<Survey>,
}

impl Input {
    pub fn open(path: PathBuf) -> anyhow::Result<Self> {
        if path.as_os_str() == "-" {
            return Ok(Self { name: "standard input".into(), reader: Box::new(io::stdin()), survey: None });
        }
        let opened = File::open(&path).and_then(|file| Ok((file, path.is_file().then(|| survey(&path)).transpose()?)));
        let (file, survey) = opened.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { name: path, reader: Box::new(file), survey })
    }
}

fn survey(path: &Path) -> io::Result<Survey> {
    let mut file = Digesting { file: File::open(path)?, digest: Sha256::new() };
    let summary = RequestFileSummary::of(BufReader::with_capacity(1 << 20, &mut file))?;
    Ok(Survey { summary, sha256: hex::encode(file.digest.finalize()) })
}

struct Digesting {
    file: File,
    digest: Sha256,
}

impl Read for Digesting {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.file.read(bytes).inspect(|&len| self.digest.update(&bytes[..len]))
    }
}
