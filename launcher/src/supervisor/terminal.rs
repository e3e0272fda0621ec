//! The user's terminal, which a killed rank cannot take out of raw mode.

use std::io::stdin;

use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, tcgetpgrp};

/// The modes of the terminal on the standard input. Dropping it puts them back.
pub struct Modes(Termios);

impl Modes {
    pub fn save() -> Option<Self> {
        tcgetattr(stdin()).ok().filter(|_| is_in_foreground()).map(Self)
    }
}

impl Drop for Modes {
    fn drop(&mut self) {
        if is_in_foreground() && tcgetattr(stdin()).is_ok_and(|now| now != self.0) {
            let _ = tcsetattr(stdin(), SetArg::TCSANOW, &self.0);
        }
    }
}

/// In the background, the terminal's modes are another program's.
fn is_in_foreground() -> bool {
    tcgetpgrp(stdin()) == Ok(getpgrp())
}
