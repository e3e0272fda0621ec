//! What an agent does to its own process before it starts any rank. It has one thread throughout.

use std::env;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn, sockopt};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::process;
use crate::wire::Assignment;

const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";
const THREADS: &str = "OMP_NUM_THREADS";

/// Makes this process the one that orphans come to, and returns the signals that it must read.
pub fn take_charge(is_remote: bool) -> io::Result<SigSet> {
    let watched = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    (watched | Signal::SIGUSR1 | Signal::SIGUSR2).thread_block()?;
    prctl::set_child_subreaper(true)?;
    if is_remote {
        leave_a_guardian()?;
        prctl::set_child_subreaper(true)?;
    }
    Ok(watched)
}

/// Forks, and returns in the child. If either process is killed the other cleans up, as a local agent and its
/// launcher do for each other.
fn leave_a_guardian() -> io::Result<()> {
    // SAFETY: there is no other thread.
    let ForkResult::Parent { child } = unsafe { fork() }? else { return Ok(prctl::set_pdeathsig(Signal::SIGHUP)?) };
    let status = match waitpid(child, None) {
        Ok(WaitStatus::Exited(_, status)) => status,
        Ok(WaitStatus::Signaled(_, signal, _)) => 128 + signal as i32,
        _ => 1,
    };
    process::end_descendants(&[]);
    std::process::exit(status)
}

/// Takes on the folder and the variables that all the node's ranks share, or says why that cannot be done.
pub fn enter(Assignment { surroundings, ranks, .. }: &Assignment) -> Result<(), String> {
    // SAFETY: there is no other thread.
    let set = |name: &OsStr, value: &OsStr| unsafe { env::set_var(name, value) };
    if let Some(directory) = &surroundings.directory {
        env::set_current_dir(directory).map_err(|error| {
            format!("cannot enter {}: {error}; start from a folder that every node has", directory.display())
        })?;
        set("PWD".as_ref(), directory);
    }
    surroundings.env.iter().for_each(|(name, value)| set(name, value));
    if let Some(gpus) = &surroundings.gpus {
        set(VISIBLE_GPUS.as_ref(), choose_gpus(gpus, env::var(VISIBLE_GPUS).ok().as_deref())?.as_ref());
    }
    if ranks.len() > 1 && env::var_os(THREADS).is_none() {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        set(THREADS.as_ref(), (cores / ranks.len()).max(1).to_string().as_ref());
    }
    Ok(())
}

/// Narrows the visible GPUs to those at the places `chosen`.
fn choose_gpus(chosen: &[usize], visible: Option<&str>) -> Result<String, String> {
    let name = |&gpu: &usize| match visible {
        None => Ok(gpu.to_string()),
        Some(visible) => visible.split_terminator(',').nth(gpu).map(Into::into).ok_or_else(|| {
            format!("has no GPU {gpu}: the hostfile's gpus= counts from 0 within {VISIBLE_GPUS}, which is {visible:?}")
        }),
    };
    Ok(chosen.iter().map(name).collect::<Result<Vec<String>, _>>()?.join(","))
}

/// Binds a free port without listening, so that the system gives it to nobody who asks for any port, while a rank
/// that sets `SO_REUSEADDR` can listen on it.
pub fn hold_port() -> nix::Result<(OwnedFd, u16)> {
    let held = socket::socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    socket::bind(held.as_raw_fd(), &SockaddrIn::new(0, 0, 0, 0, 0))?;
    socket::setsockopt(&held, sockopt::ReuseAddr, &true)?;
    let port = socket::getsockname::<SockaddrIn>(held.as_raw_fd())?.port();
    Ok((held, port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chosen_gpus_stay_within_the_visible_ones() {
        assert_eq!(choose_gpus(&[2, 0], None).unwrap(), "2,0");
        assert_eq!(choose_gpus(&[2, 0], Some("4,5,GPU-ab")).unwrap(), "GPU-ab,4");
        assert!(choose_gpus(&[0], Some("")).unwrap_err().starts_with("has no GPU 0"));
    }
}
