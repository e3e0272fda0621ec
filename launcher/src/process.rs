//! The process and descriptor handling that the launcher and the agent share.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::Pid;

use crate::Error;
use crate::error::During;

/// The children of this process, zombies included.
pub fn children() -> Vec<Pid> {
    // There are usually none, which spares the walk through /proc.
    if waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT) == Err(Errno::ECHILD) {
        return Vec::new();
    }
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw);
    pids.filter(|&pid| parent_of(pid) == Some(Pid::this())).collect()
}

fn parent_of(pid: Pid) -> Option<Pid> {
    stat_field(pid, 1)?.parse().ok().map(Pid::from_raw)
}

/// The letter that `ps` shows for the state of a process or a thread.
pub fn state_of(pid: Pid) -> Option<char> {
    stat_field(pid, 0)?.chars().next()
}

fn stat_field(pid: Pid, index: usize) -> Option<String> {
    // The file reads "pid (name) state parent ...", and a name may hold any byte.
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    fields.split_whitespace().nth(index).map(Into::into)
}

/// The ids and names of a process's threads.
pub fn threads_of(pid: Pid) -> Vec<(Pid, String)> {
    let describe = |task: fs::DirEntry| {
        let name = fs::read(task.path().join("comm")).ok()?;
        Some((Pid::from_raw(task.file_name().to_str()?.parse().ok()?), String::from_utf8_lossy(&name).trim().into()))
    };
    fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten().filter_map(describe).collect()
}

/// Starts a thread that nobody waits for.
pub fn start_thread(run: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    std::thread::Builder::new().spawn(run).map(drop).during("start a thread")
}

/// Kills and reaps everything below this subreaper, but for the children in `spared`.
///
/// A killed child's own children become ours, and go in the next round. Only unreaped children are signalled, so no
/// pid can have been reused. A child that runs as another user cannot be killed, and is not waited for.
pub fn end_descendants(spared: &[Pid]) {
    loop {
        let mut killed = children();
        killed.retain(|pid| !spared.contains(pid) && kill(*pid, Signal::SIGKILL).is_ok());
        if killed.is_empty() {
            return;
        }
        for pid in killed {
            let _ = waitpid(pid, None);
        }
    }
}

/// Allows as many open files as the system does, and returns the soft and hard limits that held before.
pub fn raise_file_limit() -> nix::Result<(u64, u64)> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok((soft, hard))
}

/// Chooses whether programs that this process starts inherit `fd`.
pub fn set_inherited(fd: impl AsFd, inherited: bool) -> nix::Result<()> {
    fcntl(fd, FcntlArg::F_SETFD(if inherited { FdFlag::empty() } else { FdFlag::FD_CLOEXEC })).map(drop)
}

/// Appends one read to `bytes`, and returns its length: 0 at the end of the stream, `None` if nothing is ready.
pub fn read_once(stream: &mut impl Read, bytes: &mut Vec<u8>) -> io::Result<Option<usize>> {
    let mut block = [0; 64 << 10];
    match stream.read(&mut block) {
        Ok(length) => {
            bytes.extend_from_slice(&block[..length]);
            Ok(Some(length))
        }
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Takes from `bytes` as many as a non-blocking stream has room for.
pub fn write_once(stream: &mut impl Write, bytes: &mut Vec<u8>) -> io::Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    match stream.write(bytes) {
        Ok(length) => drop(bytes.drain(..length)),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

/// Writes all of `bytes`, waiting for room even if `stream` is non-blocking.
pub fn write_fully(stream: &mut (impl Write + AsFd), mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match stream.write(bytes) {
            Ok(length) => bytes = &bytes[length..],
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                poll(&mut [PollFd::new(stream.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE)?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
