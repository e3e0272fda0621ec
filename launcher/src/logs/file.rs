//! One rank's log file, in the format of `docs/logs.md`: `TIME SOURCE TEXT`, a record to a line.
//!
//! Users keep these files, so the format only ever gains sources and header fields.

use std::collections::VecDeque;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use jiff::Timestamp;

use crate::wire::Source;

/// A log that would outgrow this becomes `rank-N.log.1`, in place of the last one.
const MAX_BYTES: u64 = 16 << 20;

/// How much of a log a failure report quotes.
const LAST_LINES: usize = 10;
const LAST_LINE_BYTES: usize = 500;

pub struct RankLog {
    path: PathBuf,
    file: File,
    size: u64,
    max_bytes: u64,
    header: String,
    last_lines: VecDeque<String>,
}

impl RankLog {
    /// Opens a log, keeping what earlier jobs wrote to it. `fields` are the `key=value` pairs of its header.
    pub fn open(path: PathBuf, fields: &str) -> io::Result<Self> {
        let file = open_private(&path)?;
        let size = file.metadata()?.len();
        let header = format!("format=1 {fields}");
        let mut log = Self { path, file, size, max_bytes: MAX_BYTES, header, last_lines: VecDeque::new() };
        log.write(&record("head", &log.header))?;
        Ok(log)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The last lines that the rank wrote.
    pub fn last_lines(&self) -> Vec<String> {
        self.last_lines.iter().cloned().collect()
    }

    /// Records what the launcher knows of the rank.
    pub fn note(&mut self, text: &str) -> io::Result<()> {
        self.write(&record("job", text))
    }

    /// Records the rank's own output.
    pub fn output(&mut self, source: Source, text: &[u8]) -> io::Result<()> {
        let newest: Vec<_> = text.lines_with_terminator().rev().take(LAST_LINES).collect();
        for line in newest.into_iter().rev() {
            let start = &line[..line.len().min(LAST_LINE_BYTES)];
            self.last_lines.push_back(String::from_utf8_lossy(start).trim_end().into());
        }
        self.last_lines.drain(..self.last_lines.len().saturating_sub(LAST_LINES));
        let source = match source {
            Source::Stdout => "out",
            Source::Stderr => "err",
            Source::Log => "log",
        };
        self.write(&records(source, text))
    }

    fn write(&mut self, records: &[u8]) -> io::Result<()> {
        if self.size + records.len() as u64 > self.max_bytes {
            fs::rename(&self.path, self.path.with_added_extension("1"))?;
            self.file = open_private(&self.path)?;
            let header = record("head", &self.header);
            self.file.write_all(&header)?;
            self.size = header.len() as u64;
        }
        self.size += records.len() as u64;
        self.file.write_all(records)
    }
}

fn open_private(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new().append(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW).open(path)?;
    if file.metadata()?.permissions().mode() & 0o077 != 0 {
        // Some file systems have no modes to set.
        let _ = file.set_permissions(Permissions::from_mode(0o600));
    }
    Ok(file)
}

fn record(source: &str, text: &str) -> Vec<u8> {
    records(source, format!("{text}\n").as_bytes())
}

fn records(source: &str, text: &[u8]) -> Vec<u8> {
    let prefix = format!("{:.6} {source}", Timestamp::now());
    let mut records = Vec::with_capacity(2 * text.len() + prefix.len());
    for line in text.lines_with_terminator() {
        let (gap, end): (&[u8], &[u8]) = if line.ends_with(b"\n") { (b" ", b"") } else { (b"+ ", b"\n") };
        [prefix.as_bytes(), gap, line, end].iter().for_each(|part| records.extend_from_slice(part));
    }
    records
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The records of a log, without their times, which are checked here.
    fn read(path: impl AsRef<Path>) -> Vec<Vec<u8>> {
        let bytes = fs::read(path).unwrap();
        let lines = bytes.strip_suffix(b"\n").unwrap().split(|&byte| byte == b'\n');
        let checked = lines.map(|line| {
            let (time, rest) = line.split_at("2027-01-02T14:33:00.123456Z ".len());
            str::from_utf8(time).unwrap().strip_suffix(' ').unwrap().parse::<Timestamp>().unwrap();
            rest.to_vec()
        });
        checked.collect()
    }

    #[test]
    fn the_format_is_as_documented_and_earlier_jobs_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rank-0.log");
        let mut log = RankLog::open(path.clone(), "job=a").unwrap();
        log.output(Source::Stdout, b"one\n\n\xff\r\nhalf").unwrap();
        log.output(Source::Stderr, b"two\n").unwrap();
        log.output(Source::Log, b"three\n").unwrap();
        log.note("failed: a\nb").unwrap();
        assert_eq!(log.last_lines(), ["one", "", "\u{fffd}", "half", "two", "three"]);
        fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
        RankLog::open(path.clone(), "job=b").unwrap();

        let expected = b"head format=1 job=a|out one|out |out \xff\r|out+ half|err two|log three|job failed: a|job b|\
            head format=1 job=b";
        assert_eq!(read(&path).join(&b'|'), expected);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn rotation_bounds_the_size_and_keeps_the_newest_lines() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = RankLog::open(folder.path().join("rank-0.log"), "job=a").unwrap();
        log.max_bytes = 1000;
        (0..200).for_each(|number| log.output(Source::Stdout, format!("{number}\n").as_bytes()).unwrap());

        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
        let mut kept = Vec::new();
        for path in ["rank-0.log.1", "rank-0.log"].map(|name| folder.path().join(name)) {
            assert!(fs::metadata(&path).unwrap().len() <= 1000);
            let mut records = read(path);
            assert_eq!(records.remove(0), b"head format=1 job=a");
            kept.extend(records);
        }
        assert_eq!(kept, (200 - kept.len()..200).map(|it| format!("out {it}").into_bytes()).collect::<Vec<_>>());
        assert_eq!(log.last_lines().len(), LAST_LINES);
    }
}
