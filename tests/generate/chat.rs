//! Conversations, piped and at a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::poll::{PollFd, PollFlags, poll};
use nix::pty::{Winsize, openpty};
use nix::sys::termios::tcgetattr;
use serde_json::{Value, json};

use crate::harness::{answer, generate, rankwise, run};
use crate::support::{copy_of, patch, tiny};

fn chat(model: impl AsRef<Path>, options: &str) -> Command {
    let mut command = rankwise();
    command.args(["chat", "--device", "cpu", "--model"]).arg(model.as_ref()).args(options.split_whitespace());
    command
}

#[test]
fn piped_lines_are_the_turns_of_one_conversation() {
    let options = "--dtype f32 --temperature 0 --max-tokens 6";
    let reply = |messages: &[Value]| {
        let results = answer(&mut generate(tiny("llama-default"), options), &[json!({"messages": messages})]).results();
        results[0]["text"].as_str().unwrap().to_owned()
    };
    let say = |role: &str, text: &str| json!({"role": role, "content": text});
    let system = "s".repeat(70);
    let first = reply(&[say("system", &system), say("user", "one")]);
    let second = reply(&[say("system", &system), say("user", "one"), say("assistant", &first), say("user", "/two")]);

    let mut command = chat(tiny("llama-default"), &format!("-n 2 {options} --system {system}"));
    let ran = run(&mut command, "\u{feff}one\r\n\r\n/two\n/clear\none\n/exit\nunread\n");
    assert_eq!((ran.status, ran.stdout), (0, format!("{first}\n{second}\n{first}\n")));
    assert_eq!(ran.stderr.matches(" cached)").count(), 2, "{}", ran.stderr);
}

struct Screen {
    terminal: File,
    shown: Vec<u8>,
}

impl Screen {
    /// Types `keys`, and reads until `expected` has been shown.
    #[track_caller]
    fn expect(&mut self, keys: &str, expected: &str) {
        self.terminal.write_all(keys.as_bytes()).unwrap();
        loop {
            if let Some(at) = self.shown.windows(expected.len()).position(|text| text == expected.as_bytes()) {
                return drop(self.shown.drain(..at + expected.len()));
            }
            let ready =
                poll(&mut [PollFd::new(std::os::fd::AsFd::as_fd(&self.terminal), PollFlags::POLLIN)], 60_000u16);
            assert_eq!(ready, Ok(1), "no {expected:?} in {:?}", String::from_utf8_lossy(&self.shown));
            let mut bytes = [0; 4096];
            let len = self.terminal.read(&mut bytes).unwrap();
            self.shown.extend(&bytes[..len]);
        }
    }
}

#[test]
fn at_a_terminal_ctrl_c_stops_only_the_answer() {
    // Its answers don't end by themselves.
    let model = copy_of("llama-default");
    patch(model.path().join("config.json"), json!({"max_position_embeddings": 100_000}));
    for ranks in ["-n 1", "-n 2"] {
        let pty = openpty(&Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
        let mode = || tcgetattr(&pty.slave).unwrap().local_flags;
        let (before, stream) = (mode(), || pty.slave.try_clone().unwrap());
        let mut command = chat(&model, &format!("{ranks} --threads 1 --ignore-eos --seed 1"));
        command.env("TERM", "xterm").env("XDG_STATE_HOME", model.path());
        let own_the_terminal = || {
            nix::unistd::setsid()?;
            // SAFETY: the request takes an integer.
            Ok(nix::errno::Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) }).map(drop)?)
        };
        // SAFETY: it only makes system calls.
        unsafe { command.stdin(stream()).stdout(stream()).stderr(stream()).pre_exec(own_the_terminal) };
        let mut child = command.spawn().unwrap();

        let mut screen = Screen { terminal: pty.master.into(), shown: Vec::new() };
        screen.expect("", "> ");
        screen.expect("abandoned\x03", "\n");
        screen.expect("", "> ");
        // The cursor keys edit the line.
        screen.expect("/imag missing\x01\x1b[C\x1b[C\x1b[C\x1b[C\x1b[Ce\r", "error: cannot read missing");
        for _ in 0..2 {
            screen.expect("", "> ");
            screen.expect("hi\r", "\u{fffd}");
            screen.expect("\x03", "[stopped]");
        }
        screen.expect("", "> ");
        screen.expect("\x04", "\n");
        assert!(child.wait().unwrap().success());
        assert_eq!(mode(), before);
    }
}
