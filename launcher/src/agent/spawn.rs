//! Starts a process that dies with the agent, without copying the agent's memory.
//!
//! `posix_spawn` cannot ask for a parent-death signal, and `std::process::Command` forks to do so.

use std::cell::Cell;
use std::convert::Infallible;
use std::ffi::{CString, c_char};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::sched::{CloneFlags, clone};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getppid, setpgid};

use crate::process::{raise_file_limit, set_inherited};

/// Room for the child's calls, and for `execvpe` to build a path in.
const STACK_BYTES: usize = 64 << 10;

/// A command line that can be started many times.
pub struct Program {
    argv: Vec<CString>,
    stack: Vec<u8>,
    /// The user's limits on open files, which the agent has raised for itself.
    file_limit: (u64, u64),
}

impl Program {
    /// `argv` starts with a path, or with a name to look for in the agent's `PATH`.
    pub fn new(argv: Vec<CString>, file_limit: Option<u64>) -> io::Result<Self> {
        // For a script without `#!`, `execvpe` also copies the argument list to the stack.
        let stack = vec![0; STACK_BYTES + argv.len() * size_of::<usize>()];
        let (soft, hard) = raise_file_limit()?;
        Ok(Self { argv, stack, file_limit: (file_limit.unwrap_or(soft).min(hard), hard) })
    }

    /// Starts the program in a new process group, with `stdio` as its standard streams and `kept` left open.
    pub fn spawn<'a>(
        &mut self,
        env: impl Iterator<Item = &'a CString>,
        stdio: [BorrowedFd; 3],
        kept: [BorrowedFd; 2],
    ) -> io::Result<Pid> {
        let (argv, envp) = (pointers(self.argv.iter()), pointers(env));
        let (agent, (soft, hard), failure) = (Pid::this(), self.file_limit, Cell::new(None));
        let exec = || -> nix::Result<Infallible> {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != agent {
                return Err(Errno::EPIPE);
            }
            setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
            // Rust ignores SIGPIPE, and a shell script starts its background commands with SIGINT ignored.
            for ignored in [Signal::SIGPIPE, Signal::SIGINT] {
                // SAFETY: the default action runs no code in this process.
                unsafe { signal(ignored, SigHandler::SigDfl) }?;
            }
            SigSet::empty().thread_set_mask()?;
            for (number, fd) in (0..).zip(stdio) {
                // SAFETY: the child has its own table of descriptors, and uses none of the three that it replaces.
                Errno::result(unsafe { libc::dup2(fd.as_raw_fd(), number) })?;
            }
            kept.iter().try_for_each(|fd| set_inherited(fd, true))?;
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
            // SAFETY: both lists end in a null pointer, and their strings outlive the call.
            unsafe { libc::execvpe(argv[0], argv.as_ptr(), envp.as_ptr()) };
            Err(Errno::last())
        };
        let child = Box::new(|| {
            failure.set(exec().err());
            1
        });
        let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
        // SAFETY: the child only makes system calls, which fit its stack. The agent's one thread is suspended until
        // the child has run `exec` or exited, so nothing else touches the memory that they share.
        let pid = unsafe { clone(child, &mut self.stack, flags, Some(libc::SIGCHLD)) }?;
        let Some(error) = failure.get() else { return Ok(pid) };
        waitpid(pid, None)?;
        Err(error.into())
    }
}

fn pointers<'a>(strings: impl Iterator<Item = &'a CString>) -> Vec<*const c_char> {
    strings.map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}
