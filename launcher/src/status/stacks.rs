//! The stacks of a process's threads, with no debugger: each thread unwinds itself in a signal handler.

use std::ffi::{c_int, c_void};
use std::fmt::Write;
use std::fs;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::unistd::{Pid, gettid};

use super::ANSWER_TIME;
use crate::process::{state_of, threads_of};
use crate::reporter::MAX_LOG_CHARS;

/// How long a thread gets to take the signal. It may be inside a driver.
const THREAD_TIME: Duration = Duration::from_millis(500);

/// The thread that is asked. It sets this to [`WRITING`] while it fills [`FRAMES`], and then to [`NOBODY`].
static ASKED: AtomicI32 = AtomicI32::new(NOBODY);
const NOBODY: i32 = 0;
const WRITING: i32 = -1;

/// Return addresses, up to the first zero.
static FRAMES: [AtomicUsize; 96] = [const { AtomicUsize::new(0) }; 96];

/// The stacks of this process's other threads, with equal ones shown once. Only one thread may call this.
pub fn own_stacks() -> String {
    let signal = libc::SIGRTMAX() - 3;
    // The unwinder sets itself up on first use, which must not happen in a handler.
    backtrace::trace(|_| false);
    // SAFETY: the handler allocates nothing, and touches only atomics. glibc's `signal` restarts interrupted calls.
    unsafe { libc::signal(signal, write_frames as extern "C" fn(c_int) as libc::sighandler_t) };

    let (started, mut groups) = (Instant::now(), Vec::<(Vec<usize>, Vec<String>)>::new());
    for (thread, name) in threads_of(Pid::this()).into_iter().filter(|(thread, _)| *thread != gettid()) {
        let can_answer = started.elapsed() < ANSWER_TIME / 2 && !blocks(thread, signal);
        let (frames, label) =
            (if can_answer { frames_of(thread, signal) } else { Vec::new() }, format!("{thread} ({name})"));
        match groups.iter_mut().find(|(known, _)| *known == frames) {
            Some((_, labels)) => labels.push(label),
            None => groups.push((frames, vec![label])),
        }
    }
    let mut text = String::new();
    for (frames, labels) in groups {
        let _ = writeln!(
            text,
            "thread {}:{}",
            labels.join(", "),
            if frames.is_empty() { " takes no signal, so has no stack to show" } else { "" }
        );
        let names: Vec<_> = frames.into_iter().map(name_of).collect();
        // The handler and the kernel's return stub are on top.
        let own = names.iter().rposition(|name| name.ends_with("::write_frames")).map_or(0, |handler| handler + 2);
        names.iter().skip(own).for_each(|name| _ = writeln!(text, "  {name}"));
    }
    text.chars().take(MAX_LOG_CHARS).collect()
}

fn blocks(thread: Pid, signal: c_int) -> bool {
    let status = fs::read_to_string(format!("/proc/self/task/{thread}/status")).unwrap_or_default();
    let mask = status.lines().find_map(|line| u128::from_str_radix(line.strip_prefix("SigBlk:")?.trim(), 16).ok());
    mask.is_none_or(|mask| mask >> (signal - 1) & 1 == 1)
}

fn frames_of(thread: Pid, signal: c_int) -> Vec<usize> {
    // A thread that never finished writing still owns the frames.
    if ASKED.compare_exchange(NOBODY, WRITING, Acquire, Relaxed).is_err() {
        return Vec::new();
    }
    FRAMES.iter().for_each(|frame| frame.store(0, Relaxed));
    ASKED.store(thread.as_raw(), Release);
    // SAFETY: the call takes no pointers, and the signal has a handler.
    unsafe { libc::syscall(libc::SYS_tgkill, Pid::this().as_raw(), thread.as_raw(), signal) };
    let started = Instant::now();
    while ASKED.load(Acquire) != NOBODY && started.elapsed() < THREAD_TIME {
        std::thread::sleep(Duration::from_micros(200));
    }
    let _ = ASKED.compare_exchange(thread.as_raw(), NOBODY, Relaxed, Relaxed);
    FRAMES.iter().map(|frame| frame.load(Relaxed)).take_while(|&address| address != 0).collect()
}

extern "C" fn write_frames(_signal: c_int) {
    if ASKED.compare_exchange(gettid().as_raw(), WRITING, Acquire, Relaxed).is_ok() {
        let (errno, mut slots) = (Errno::last_raw(), FRAMES.iter());
        // SAFETY: `ASKED` lets one thread in at a time.
        unsafe {
            backtrace::trace_unsynchronized(|frame| {
                slots.next().map(|it| it.store(frame.ip() as usize, Relaxed)).is_some()
            });
        }
        Errno::set_raw(errno);
        ASKED.store(NOBODY, Release);
    }
}

fn name_of(address: usize) -> String {
    let mut name = None;
    backtrace::resolve(address as *mut c_void, |symbol| name = symbol.name().map(|it| format!("{it:#}")));
    name.unwrap_or_else(|| format!("{address:#x}"))
}

/// Where another process's threads are in the kernel: the whole stack for root, else the function that they wait in.
pub fn kernel_stacks(pid: Pid) -> String {
    let mut text = String::new();
    for (thread, name) in threads_of(pid) {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/task/{thread}/{file}"));
        let _ = writeln!(text, "thread {thread} ({name}), state {}, in the kernel:", state_of(thread).unwrap_or('?'));
        for line in read("stack").or_else(|_| read("wchan")).unwrap_or_default().lines().filter(|line| *line != "0") {
            let _ = writeln!(text, "  {}", line.trim_start_matches("[<0>] "));
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    #[inline(never)]
    fn wait_for_the_test(arrived: &Barrier, leave: &mpsc::Receiver<()>) {
        arrived.wait();
        leave.recv().unwrap();
    }

    #[test]
    fn a_waiting_thread_shows_its_function_and_goes_on() {
        let (arrived, (release, leave)) = (&Barrier::new(2), mpsc::channel());
        let stacks = std::thread::scope(|scope| {
            scope.spawn(move || wait_for_the_test(arrived, &leave));
            arrived.wait();
            let stacks = own_stacks();
            release.send(()).unwrap();
            stacks
        });
        assert!(stacks.contains("::wait_for_the_test\n") && !stacks.contains("write_frames"), "{stacks}");
    }
}
