//! Cuts a file into the JSON of its requests, without reading that.
//!
//! JSON Lines stream. A file whose JSON spans lines, such as an array, is read whole.

use std::collections::VecDeque;
use std::io::{self, BufRead, ErrorKind, Read};
use std::ops::Range;

use serde_json::value::RawValue;
use serde_json::{Deserializer, Map, Value};

use super::edge::EdgeFile;

/// The longest line, far above any prompt that a model takes.
pub(super) const MOST_LINE_BYTES: usize = 32 << 20;
/// The largest file that is read whole.
const MOST_DOCUMENT_BYTES: usize = 256 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// One request's JSON.
pub(super) struct Entry<'a> {
    /// Where it starts, from 1.
    pub(super) line: usize,
    /// Absent for a line that is too long.
    text: Option<&'a [u8]>,
}

impl Entry<'_> {
    pub(super) fn object(&self) -> Result<Map<String, Value>, String> {
        let text = self.text.ok_or_else(|| format!("the line is longer than {} MiB", MOST_LINE_BYTES >> 20))?;
        let text = str::from_utf8(text).map_err(|_| "the line is not UTF-8; save the file as UTF-8")?;
        serde_json::from_str(text)
            .map_err(|error| format!("not a JSON object on one line: {error}").replace(" at line 1 ", " at "))
    }
}

pub(super) struct Entries<R> {
    /// What has been looked at before its turn, and then the rest.
    ahead: VecDeque<u8>,
    reader: R,
    /// The last line, or the file from its first line that isn't blank.
    bytes: Vec<u8>,
    lines: usize,
    has_begun: bool,
    /// Of a file that is read whole, the line and the bytes of each request that is left.
    document: Option<std::vec::IntoIter<(usize, Range<usize>)>>,
    /// Present once the first request of a TensorRT Edge-LLM file has been asked for.
    pub(super) edge: Option<EdgeFile>,
}

impl<R: BufRead> Entries<R> {
    pub(super) fn new(reader: R) -> Self {
        Self {
            ahead: VecDeque::new(),
            reader,
            bytes: Vec::new(),
            lines: 0,
            has_begun: false,
            document: None,
            edge: None,
        }
    }

    pub(super) fn next(&mut self) -> io::Result<Option<Entry<'_>>> {
        if self.document.is_none() && !self.read_line()? {
            return Ok(None);
        }
        if !std::mem::replace(&mut self.has_begun, true) && self.opens_document()? {
            // An error leaves nothing more to read.
            self.document = Some(Vec::new().into_iter());
            self.document = Some(self.read_document()?.into_iter());
        }
        if let Some(document) = &mut self.document {
            return Ok(document.next().map(|(line, range)| Entry { line, text: Some(&self.bytes[range]) }));
        }
        let is_too_long = self.bytes.len() == MOST_LINE_BYTES && !self.bytes.ends_with(b"\n");
        if is_too_long {
            (&mut self.ahead).chain(&mut self.reader).skip_until(b'\n')?;
        }
        Ok(Some(Entry { line: self.lines, text: (!is_too_long).then(|| without_mark(&self.bytes).trim_ascii_end()) }))
    }

    /// Reads the next line that isn't blank, if there is one.
    fn read_line(&mut self) -> io::Result<bool> {
        loop {
            self.bytes.clear();
            let rest = (&mut self.ahead).chain(&mut self.reader);
            if rest.take(MOST_LINE_BYTES as u64).read_until(b'\n', &mut self.bytes)? == 0 {
                return Ok(false);
            }
            self.lines += 1;
            if !without_mark(&self.bytes).trim_ascii().is_empty() {
                return Ok(true);
            }
        }
    }

    /// Whether the file, whose first line has been read, is anything but JSON Lines. A first line that is merely bad
    /// costs only itself.
    fn opens_document(&mut self) -> io::Result<bool> {
        let line = without_mark(&self.bytes).trim_ascii();
        if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{' | b'[', 0, ..] | [0, b'{' | b'[', ..] = line {
            return Err(invalid("it is in UTF-16; save it as UTF-8"));
        }
        Ok(match serde_json::from_slice::<&RawValue>(line) {
            _ if line.starts_with(b"[") => true,
            Ok(value) => !matches!(EdgeFile::read(value), Ok(None)),
            Err(error) if !error.is_eof() => false,
            Err(_) if String::from_utf8_lossy(line).contains(r#""requests""#) => true,
            Err(_) => matches!(line.last(), Some(b'{' | b'[' | b',')) && !self.has_objects_ahead()?,
        })
    }

    /// Whether the next two lines that aren't blank, or as many as there are, each hold a whole object. Inside an
    /// open value they could not.
    fn has_objects_ahead(&mut self) -> io::Result<bool> {
        let (mut rest, mut objects) = ((&mut self.reader).take(2 * MOST_LINE_BYTES as u64), 0);
        while objects < 2 {
            let mut line = Vec::new();
            if rest.read_until(b'\n', &mut line)? == 0 {
                break;
            }
            self.ahead.extend(&line);
            match line.trim_ascii() {
                [] => {}
                line if serde_json::from_slice::<Map<String, Value>>(line).is_ok() => objects += 1,
                _ => return Ok(false),
            }
        }
        Ok(objects > 0)
    }

    fn read_document(&mut self) -> io::Result<Vec<(usize, Range<usize>)>> {
        // With its blank lines back in front, the parser's messages have the file's line numbers.
        let mark = self.bytes.len() - without_mark(&self.bytes).len();
        self.bytes.splice(..mark, std::iter::repeat_n(b'\n', self.lines - 1));
        (&mut self.ahead).chain(&mut self.reader).take(MOST_DOCUMENT_BYTES as u64).read_to_end(&mut self.bytes)?;
        if self.bytes.len() > MOST_DOCUMENT_BYTES {
            let most = MOST_DOCUMENT_BYTES >> 20;
            return Err(invalid(format!("it is one piece of JSON of over {most} MiB; write one request per line")));
        }
        let text = str::from_utf8(&self.bytes).map_err(|error| {
            invalid(format!(
                "line {} is not UTF-8; save the file as UTF-8",
                1 + breaks(&self.bytes[..error.valid_up_to()])
            ))
        })?;
        let malformed = |error| invalid(format!("it starts as JSON that spans lines, but is malformed: {error}"));
        let values: Vec<&RawValue> =
            Deserializer::from_str(text).into_iter().collect::<Result<_, _>>().map_err(malformed)?;
        let mut requests = Vec::new();
        for &value in &values {
            if value.get().starts_with('[') {
                requests.extend(serde_json::from_str::<Vec<&RawValue>>(value.get())?);
            } else if let Some((edge, its)) = EdgeFile::read(value).map_err(invalid)? {
                if values.len() > 1 {
                    return Err(invalid("an object with `requests` must be the only one in its file"));
                }
                (self.edge, requests) = (Some(edge), its);
            } else {
                requests.push(value);
            }
        }
        let (mut line, mut counted) = (1, 0);
        let place = |request: &RawValue| {
            let start = request.get().as_ptr().addr() - text.as_ptr().addr();
            line += breaks(&text.as_bytes()[std::mem::replace(&mut counted, start)..start]);
            (line, start..start + request.get().len())
        };
        Ok(requests.into_iter().map(place).collect())
    }
}

fn without_mark(line: &[u8]) -> &[u8] {
    line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line)
}

fn breaks(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte == b'\n').count()
}

fn invalid(problem: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem.into())
}
