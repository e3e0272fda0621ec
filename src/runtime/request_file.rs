//! Reads a JSON Lines file of requests, a line at a time.

use std::io::{self, BufRead, Read};

use serde_json::{Map, Value};

use super::{Request, RequestError};
use crate::sampling::derive_seed;

/// The longest line, far above any prompt that a model takes.
const MOST_LINE_BYTES: usize = 32 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// One line of a request file.
#[derive(Debug)]
pub struct RequestLine {
    /// Its place among the requests, from 0. Blank lines do not count.
    pub index: usize,
    /// Its line number, from 1.
    pub line: usize,
    /// The caller's own name for it.
    pub custom_id: Option<Value>,
    /// The request, or what is wrong with the line.
    pub request: Result<Request, RequestError>,
}

/// The requests in a file: each line is an OpenAI body, or an OpenAI Batch line that wraps one in `body`.
pub struct RequestFile<R> {
    reader: R,
    defaults: Request,
    lines: usize,
    requests: usize,
}

impl<R: BufRead> RequestFile<R> {
    /// Lines take what they leave unset from `defaults`. Each derives a seed of its own from the default seed.
    pub fn new(reader: R, defaults: Request) -> Self {
        Self { reader, defaults, lines: 0, requests: 0 }
    }

    fn read(&mut self) -> io::Result<Option<RequestLine>> {
        let mut bytes = Vec::new();
        while bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes).trim_ascii().is_empty() {
            bytes.clear();
            if (&mut self.reader).take(MOST_LINE_BYTES as u64).read_until(b'\n', &mut bytes)? == 0 {
                return Ok(None);
            }
            self.lines += 1;
        }
        let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes).trim_ascii_end();
        if let Some(cure) = wrong_kind_of_file(text).filter(|_| self.requests == 0) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, cure));
        }
        let mut body = if bytes.len() == MOST_LINE_BYTES && !bytes.ends_with(b"\n") {
            self.reader.skip_until(b'\n')?;
            Err(format!("the line is longer than {} MiB", MOST_LINE_BYTES >> 20))
        } else {
            parse_object(text)
        };
        let (index, line) = (self.requests, self.lines);
        self.requests += 1;
        let custom_id = body.as_mut().ok().and_then(|body| body.remove("custom_id"));
        let mut defaults = self.defaults.clone();
        defaults.sampling.seed = defaults.sampling.seed.map(|seed| derive_seed(seed, index as u64));
        let request = body.and_then(unwrap_batch_line).map_err(RequestError::Invalid);
        let request = request.and_then(|body| Request::from_openai(body, &defaults));
        Ok(Some(RequestLine { index, line, custom_id, request }))
    }
}

impl<R: BufRead> Iterator for RequestFile<R> {
    type Item = io::Result<RequestLine>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

fn parse_object(line: &[u8]) -> Result<Map<String, Value>, String> {
    let text = str::from_utf8(line).map_err(|_| "the line is not UTF-8; save the file as UTF-8")?;
    serde_json::from_str(text)
        .map_err(|error| format!("not a JSON object on one line: {error}").replace(" at line 1 ", " at "))
}

fn unwrap_batch_line(mut line: Map<String, Value>) -> Result<Map<String, Value>, String> {
    let Some(body) = line.remove("body") else { return Ok(line) };
    let generates = |url: &Value| url.as_str().is_some_and(|url| url.ends_with("/completions"));
    match (line.iter().find(|(name, value)| *name != "method" && !(*name == "url" && generates(value))), body) {
        (Some((name, _)), _) if name == "url" => Err("`url` must be /v1/chat/completions or /v1/completions".into()),
        (Some((name, _)), _) => Err(format!("the field {name:?} is not supported beside `body`")),
        (None, Value::Object(body)) => Ok(body),
        (None, _) => Err("`body` must be a JSON object".into()),
    }
}

/// What is wrong with the whole of a file that starts with `line`.
fn wrong_kind_of_file(line: &[u8]) -> Option<&'static str> {
    match line.trim_ascii_start() {
        [b'[', ..] => Some("it is a JSON array; write one request per line, for example with `jq -c '.[]'`"),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Some("it is in UTF-16; save it as UTF-8"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::Prompt;

    fn read(file: &[u8]) -> io::Result<Vec<RequestLine>> {
        let mut defaults = Request::new(Prompt::Tokens(vec![]));
        defaults.sampling.seed = Some(1);
        RequestFile::new(file, defaults).collect()
    }

    fn requests(file: &str) -> Vec<Request> {
        read(file.as_bytes()).unwrap().into_iter().map(|line| line.request.unwrap()).collect()
    }

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let clean = requests("{\"prompt\":\"a\"}\n{\"prompt\":\"b\"}\n");
        assert_eq!(clean[1].prompt, Prompt::Text("b".into()));
        assert_ne!(clean[0].sampling.seed, clean[1].sampling.seed);
        assert_eq!(requests("\u{feff}{\"prompt\":\"a\"}\r\n\r\n \t\n  {\"prompt\":\"b\"}"), clean);
        assert_eq!(
            requests("\u{feff}\n{\"prompt\":\"a\"}\n{\"url\":\"/v1/completions\",\"body\":{\"prompt\":\"b\"}}\n\n"),
            clean
        );
    }

    #[test]
    fn a_bad_line_costs_only_itself() {
        let long = vec![b'x'; MOST_LINE_BYTES + 5];
        let file =
            [b"{\"prompt\n\n\xff\n{\"custom_id\":\"c\",\"body\":1}\n", &long[..], b"\n{\"prompt\":\"a\"}"].concat();
        let lines = read(&file).unwrap();
        let found: Vec<_> = lines.iter().map(|line| (line.index, line.line, line.request.is_ok())).collect();
        assert_eq!(found, [(0, 1, false), (1, 3, false), (2, 4, false), (3, 5, false), (4, 6, true)]);
        assert_eq!(lines[2].custom_id, Some("c".into()));
    }

    #[test]
    fn a_file_of_the_wrong_kind_is_refused_once_with_the_cure() {
        assert!(read(b"[\n{\"prompt\":\"a\"}\n]\n").unwrap_err().to_string().contains("one request per line"));
        assert!(read(b"\xff\xfe{\0}\0\n\0").unwrap_err().to_string().contains("UTF-8"));
    }

    #[test]
    fn nothing_beside_a_body_is_dropped_silently() {
        for (beside, named) in [(r#""max_tokens":1"#, "max_tokens"), (r#""url":"/v1/embeddings""#, "`url`")] {
            let mut lines =
                read(format!(r#"{{"method":"POST",{beside},"body":{{"prompt":"a"}}}}"#).as_bytes()).unwrap();
            assert!(lines.remove(0).request.unwrap_err().to_string().contains(named));
        }
    }
}
