//! Where a chat's messages come from: a terminal with line editing, or plain lines.
//!
//! Under a launcher, Ctrl-C would signal the launcher and end the job. So for as long as the chat lasts the terminal
//! makes no signals, and Ctrl-C is read as a key.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use anyhow::Context;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::termios::{LocalFlags, SetArg, Termios, tcgetattr, tcsetattr};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

const CTRL_C: u8 = 3;

pub struct Console {
    /// Present if both input and output are a terminal.
    terminal: Option<(DefaultEditor, TerminalMode)>,
    /// Keys pressed during the last answer, which start the next line.
    typed_ahead: Vec<u8>,
}

impl Console {
    pub fn open() -> anyhow::Result<Self> {
        let is_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
        let open = || anyhow::Ok((DefaultEditor::new()?, TerminalMode::without(LocalFlags::ISIG)?));
        Ok(Self { terminal: is_terminal.then(open).transpose()?, typed_ahead: Vec::new() })
    }

    pub fn is_interactive(&self) -> bool {
        self.terminal.is_some()
    }

    /// The next line, or `None` at the end. A line that Ctrl-C abandons is empty.
    pub fn read_line(&mut self) -> anyhow::Result<Option<String>> {
        let Some((editor, _)) = &mut self.terminal else {
            let line = io::stdin().lines().next().transpose().context("cannot read standard input")?;
            return Ok(line.map(|line| line.trim_start_matches('\u{feff}').into()));
        };
        match editor.readline_with_initial("> ", (&typed_text(&std::mem::take(&mut self.typed_ahead)), "")) {
            Ok(line) => Ok(editor.add_history_entry(&line).map(|_| Some(line))?),
            Err(ReadlineError::Interrupted) => Ok(Some(String::new())),
            Err(ReadlineError::Eof) => Ok(None),
            Err(error) => Err(error).context("cannot read from the terminal"),
        }
    }

    /// Takes keys as they are pressed, without showing them, until the result is dropped.
    pub fn watch_keys(&mut self) -> anyhow::Result<Keys<'_>> {
        let mode = self.is_interactive().then(|| TerminalMode::without(LocalFlags::ICANON | LocalFlags::ECHO));
        Ok(Keys { mode: mode.transpose()?, typed: &mut self.typed_ahead })
    }
}

pub struct Keys<'a> {
    mode: Option<TerminalMode>,
    typed: &'a mut Vec<u8>,
}

impl Keys<'_> {
    /// Whether Ctrl-C has been pressed since the last call. It doesn't wait.
    pub fn has_interrupt(&mut self) -> bool {
        let (stdin, mut keys) = (io::stdin(), [0; 4096]);
        let mut input = [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)];
        if self.mode.is_none() || poll(&mut input, PollTimeout::ZERO) != Ok(1) {
            return false;
        }
        let len = nix::unistd::read(&stdin, &mut keys).unwrap_or(0);
        self.typed.extend(&keys[..len]);
        keys[..len].contains(&CTRL_C)
    }
}

/// The text that `keys` leave on a line, with no other editing than Backspace and Ctrl-C.
fn typed_text(keys: &[u8]) -> String {
    let (keys, mut text) = (String::from_utf8_lossy(keys), String::new());
    let mut keys = keys.chars();
    while let Some(key) = keys.next() {
        match key {
            '\x03' => text.clear(),
            '\x08' | '\x7f' => _ = text.pop(),
            // An arrow or the like: its sequence ends with a letter or a tilde.
            '\x1b' => _ = keys.next().and_then(|_| keys.find(|key| ('@'..='~').contains(key))),
            '\n' | '\t' => text.push(key),
            _ => text.extend(Some(key).filter(|key| !key.is_control())),
        }
    }
    text.trim_matches('\n').into()
}

/// The terminal's earlier mode, which it gets back when this is dropped.
struct TerminalMode(Termios);

impl TerminalMode {
    fn without(flags: LocalFlags) -> anyhow::Result<Self> {
        let change = |earlier: Termios| {
            let mut mode = earlier.clone();
            mode.local_flags.remove(flags);
            tcsetattr(io::stdin(), SetArg::TCSANOW, &mode).map(|()| Self(earlier))
        };
        tcgetattr(io::stdin()).and_then(change).context("cannot set up the terminal")
    }
}

impl Drop for TerminalMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}
