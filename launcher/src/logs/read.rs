//! Reads ranks' logs merged by time, across rotations, holding one record of each rank at a time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::JobLogs;
use crate::error::During;
use crate::{Error, process};

/// One line of a log.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    /// When it was written, in RFC 3339 form.
    pub time: String,
    /// Whose log it is in.
    pub rank: usize,
    /// Such as `out`, `err`, `log` or `job`.
    pub source: String,
    /// The bytes that were written, without a newline.
    pub text: Vec<u8>,
}

impl Record {
    fn parse(rank: usize, line: &[u8]) -> Option<Self> {
        let mut parts = line.splitn(3, |&byte| byte == b' ');
        let mut word = || str::from_utf8(parts.next()?).ok();
        let (time, source) = (word()?.into(), word()?.trim_end_matches('+').into());
        Some(Self { time, rank, source, text: parts.next().unwrap_or_default().into() })
    }
}

/// The logs of some jobs, and how far each has been read.
pub struct LogReader {
    jobs: Vec<JobLogs>,
    ranks: Vec<usize>,
    /// By job and rank.
    tails: BTreeMap<(usize, usize), Tail>,
}

impl LogReader {
    /// Reads the logs of `ranks`, or with none given, of all.
    pub fn new(jobs: Vec<JobLogs>, ranks: Vec<usize>) -> Self {
        let _ = process::raise_file_limit();
        Self { jobs, ranks, tails: BTreeMap::new() }
    }

    /// Passes on the records that have been written since the last call, in order of time.
    pub fn read<E: From<Error>>(&mut self, mut take: impl FnMut(Record) -> Result<(), E>) -> Result<(), E> {
        for (index, job) in self.jobs.iter().enumerate() {
            for rank in job.ranks().into_iter().filter(|rank| self.ranks.is_empty() || self.ranks.contains(rank)) {
                self.tails.entry((index, rank)).or_insert_with(|| Tail::new(job, rank));
            }
        }
        let mut tails: Vec<_> = self.tails.values_mut().collect();
        let n_tails = tails.len();
        let mut next = |index: usize| {
            tails[index].next().during("read a log").map(|record| record.map(|record| Reverse((record, index))))
        };
        let mut heads =
            (0..n_tails).filter_map(|index| next(index).transpose()).collect::<Result<BinaryHeap<_>, _>>()?;
        while let Some(Reverse((record, index))) = heads.pop() {
            take(record)?;
            heads.extend(next(index)?);
        }
        Ok(())
    }
}

/// The place in one rank's log.
struct Tail {
    path: PathBuf,
    rank: usize,
    /// The `job=ID` of the only job to read, and whether the records now being read are its own.
    wanted: Option<String>,
    is_wanted: bool,
    /// The file being read and those after it, with their inodes. The newest stays open, so its inode is not reused.
    files: VecDeque<(u64, BufReader<File>)>,
    /// The start of a record that is still being written.
    line: Vec<u8>,
}

impl Tail {
    fn new(job: &JobLogs, rank: usize) -> Self {
        let (path, wanted) =
            (job.folder.join(format!("rank-{rank}.log")), job.id.as_ref().map(|id| format!("job={id}")));
        Self { path, rank, is_wanted: wanted.is_none(), wanted, files: VecDeque::new(), line: Vec::new() }
    }

    fn next(&mut self) -> io::Result<Option<Record>> {
        while let Some(line) = self.next_line()? {
            let Some(record) = Record::parse(self.rank, &line) else { continue };
            if let Some(wanted) = self.wanted.as_ref().filter(|_| record.source == "head") {
                self.is_wanted = record.text.split(|&byte| byte == b' ').any(|field| field == wanted.as_bytes());
            }
            if self.is_wanted {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    fn next_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            if let Some((_, file)) = self.files.front_mut() {
                file.read_until(b'\n', &mut self.line)?;
                if self.line.pop_if(|byte| *byte == b'\n').is_some() {
                    return Ok(Some(std::mem::take(&mut self.line)));
                }
            }
            if self.files.len() > 1 {
                self.files.pop_front();
                self.line.clear();
            } else if !self.open_newer()? {
                return Ok(None);
            }
        }
    }

    /// Queues the files that follow the one being read, and returns whether there are any.
    fn open_newer(&mut self) -> io::Result<bool> {
        let (current, known) = (self.files.front().map(|(inode, _)| *inode), self.files.len());
        let mut newer = Vec::new();
        for path in [self.path.clone(), self.path.with_added_extension("1")] {
            let file = match File::open(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                opened => opened?,
            };
            let inode = file.metadata()?.ino();
            if Some(inode) == current {
                break;
            }
            newer.push((inode, BufReader::new(file)));
        }
        // A rotation between the two opens shows one file twice.
        newer.dedup_by_key(|(inode, _)| *inode);
        self.files.extend(newer.into_iter().rev());
        Ok(self.files.len() > known)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;

    fn texts(reader: &mut LogReader) -> String {
        let mut texts = Vec::new();
        let take = |record: Record| {
            texts.extend((record.source != "head").then(|| format!("{}:{}", record.rank, record.text.escape_ascii())));
            Ok::<_, Error>(())
        };
        reader.read(take).unwrap();
        texts.join(" ")
    }

    #[test]
    fn format_1_is_merged_by_time_and_followed_across_rotations() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        let append = |name, records: &[(u32, &str)]| {
            let mut file = File::options().append(true).create(true).open(path(name)).unwrap();
            records
                .iter()
                .for_each(|(second, rest)| write!(file, "2027-01-02T14:33:{second:02}.000000Z {rest}").unwrap());
        };
        let head = "head format=1 job=b ranks=2 rank=0 host=gpu01\n";
        append("rank-0.log.1", &[(0, "head format=1 job=a\n"), (1, "out old\n"), (2, head), (3, "out+ one\n")]);
        append("rank-0.log", &[(5, head), (5, "future three\n"), (7, "err fo")]);
        append("rank-1.log", &[(2, head), (4, "job two\n")]);
        let reader = |id: Option<&str>, ranks| {
            LogReader::new(vec![JobLogs { id: id.map(Into::into), folder: folder.path().into() }], ranks)
        };
        assert_eq!(texts(&mut reader(None, vec![0])), "0:old 0:one 0:three");
        let mut reader = reader(Some("b"), vec![]);
        assert_eq!(texts(&mut reader), "0:one 1:two 0:three");
        assert_eq!(texts(&mut reader), "");

        File::options().append(true).open(path("rank-0.log")).unwrap().write_all(b"ur\xff\n").unwrap();
        for text in ["out five\n", "out six\n"] {
            fs::rename(path("rank-0.log"), path("rank-0.log.1")).unwrap();
            append("rank-0.log", &[(8, head), (8, text)]);
        }
        assert_eq!(texts(&mut reader), "0:four\\xff 0:five 0:six");
    }
}
