//! Finds a stop string in text that arrives piece by piece.

/// A Knuth-Morris-Pratt matcher, so that no byte of the answer is read twice however long the stop string is.
pub(super) struct StopMatcher {
    stop: Box<[u8]>,
    /// `fallback[n]` is how much stays matched when a match of `n` bytes can't go on.
    fallback: Vec<usize>,
    matched: usize,
}

impl StopMatcher {
    /// A matcher for `stop`, unless that is empty.
    pub(super) fn new(stop: &str) -> Option<Self> {
        let rest = stop.as_bytes().get(1..)?;
        let mut matcher = Self { stop: stop.as_bytes().into(), fallback: vec![0, 0], matched: 0 };
        for &byte in rest {
            matcher.advance(byte);
            matcher.fallback.push(matcher.matched);
        }
        matcher.matched = 0;
        Some(matcher)
    }

    /// Reads `text` from `from` on, and returns where the first match that ends in that part starts.
    pub(super) fn scan(&mut self, text: &str, from: usize) -> Option<usize> {
        let mut first = None;
        for (end, &byte) in (from + 1..).zip(&text.as_bytes()[from..]) {
            self.advance(byte);
            if self.matched == self.stop.len() {
                first.get_or_insert(end - self.matched);
                self.matched = self.fallback[self.matched];
            }
        }
        first
    }

    /// How many bytes at the end of the text could be the start of the stop string.
    pub(super) fn matched(&self) -> usize {
        self.matched
    }

    fn advance(&mut self, byte: u8) {
        while self.matched > 0 && self.stop[self.matched] != byte {
            self.matched = self.fallback[self.matched];
        }
        self.matched += usize::from(self.stop[self.matched] == byte);
    }
}
