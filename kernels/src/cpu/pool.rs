//! A fork-join pool for jobs of a few microseconds.
//!
//! Each thread has a contiguous share of a job's tasks, so it streams through memory, and helps with the other shares
//! when its own is done. A job ends when its tasks have run, not when every worker has seen it, so a worker that is
//! asleep or has lost its core delays nobody. A thread that waits prefetches its share of what a later job will read.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicUsize, fence};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::disjoint::Disjoint;
use super::simd::{Lanes, prefetch};

/// Polls, about 10 µs of them, before a waiter starts to offer its core to other threads.
const SPINS: u32 = 512;
/// What a waiter prefetches between two polls, which is about what memory delivers in that time, and in all.
const POLL_BYTES: usize = 1 << 10;
const WAIT_BYTES: usize = 256 << 10;
/// How long a worker stays awake without work. It spans the gap between two steps of a model.
const AWAKE: Duration = Duration::from_millis(1);

/// Threads that run the tasks of one job at a time. The calling thread is one of them.
pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    busy: AtomicBool,
}

struct Shared {
    shares: Box<[Share]>,
    /// Valid from before any share is filled until `pending` reaches zero.
    job: AtomicPtr<Job<'static>>,
    pending: AtomicUsize,
    /// Whether the job's tasks cost about the same, so that claiming half of a share at once upsets no balance.
    is_even: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    closed: AtomicBool,
    spins: u32,
}

#[derive(Default)]
#[repr(align(128))]
struct Share {
    /// Whoever lowers this from a positive value has claimed that many tasks, or all that were left.
    unclaimed: AtomicIsize,
    asleep: AtomicBool,
    /// The address that the share's thread prefetches from while it waits, or zero.
    expected: AtomicUsize,
}

/// What the tasks of a job read, one after another. It is only ever prefetched, so the memory need not outlive this.
pub(super) struct Inputs {
    pub(super) start: usize,
    pub(super) tasks: usize,
    pub(super) task_bytes: usize,
}

struct Job<'a> {
    tasks: usize,
    /// Takes the task and the thread.
    body: &'a (dyn Fn(usize, usize) + Sync),
}

impl ThreadPool {
    /// A pool of `threads` threads, the caller included. It has fewer if the system refuses to start that many.
    pub fn new(threads: usize) -> Self {
        let threads = threads.max(1);
        let oversubscribed = thread::available_parallelism().is_ok_and(|cores| threads > cores.get());
        let shared = Arc::new(Shared {
            shares: (0..threads).map(|_| Share::default()).collect(),
            job: AtomicPtr::default(),
            pending: AtomicUsize::new(0),
            is_even: AtomicBool::new(false),
            panic: Mutex::new(None),
            closed: AtomicBool::new(false),
            spins: if oversubscribed { 0 } else { SPINS },
        });
        let spawn = |thread| {
            let shared = Arc::clone(&shared);
            let started = thread::Builder::new().name(format!("cpu-{thread}")).spawn(move || shared.work(thread));
            started.inspect_err(|error| tracing::warn!("running on {thread} of {threads} threads: {error}")).ok()
        };
        let workers = (1..threads).map_while(spawn).collect();
        Self { shared, workers, busy: AtomicBool::new(false) }
    }

    /// The number of threads, the caller included.
    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `body` for each task in `0..tasks`, and returns when all have finished. They should cost about the same.
    ///
    /// A panic in a task resumes here. While the pool has another job, the caller runs all the tasks itself.
    pub fn run(&self, tasks: usize, body: impl Fn(usize) + Sync) {
        self.dispatch(Job { tasks, body: &|task, _| body(task) }, true);
    }

    /// Like [`run`](Self::run), for tasks of any cost, and lends each thread its own element of `scratch`.
    ///
    /// # Panics
    /// If `scratch` has fewer elements than the pool has threads.
    pub fn run_with<S: Send>(&self, scratch: &mut [S], tasks: usize, body: impl Fn(usize, &mut S) + Sync) {
        let scratch = Disjoint::new(&mut scratch[..self.threads()]);
        // SAFETY: a thread runs one task at a time, and no other thread has its number.
        let body = |task, thread| body(task, unsafe { &mut scratch.slice(thread, 1)[0] });
        self.dispatch(Job { tasks, body: &body }, false);
    }

    /// Calls `body` with the index and the contents of each chunk of `len` elements. The last may be shorter.
    pub fn for_each_chunk<T: Send>(&self, data: &mut [T], len: usize, body: impl Fn(usize, &mut [T]) + Sync) {
        let total = data.len();
        let data = Disjoint::new(data);
        self.run(total.div_ceil(len), |task| {
            // SAFETY: each task runs once, and the chunks don't overlap.
            body(task, unsafe { data.slice(task * len, len.min(total - task * len)) })
        });
    }

    /// Sets what threads prefetch while they wait, from now on.
    pub(super) fn expect(&self, inputs: Option<&Inputs>) {
        for (index, share) in self.shared.shares.iter().enumerate() {
            let start = inputs.map_or(0, |all| all.start + self.shared.share_start(all.tasks, index) * all.task_bytes);
            share.expected.store(start, Relaxed);
        }
    }

    fn dispatch(&self, job: Job<'_>, is_even: bool) {
        if job.tasks <= 1 || self.workers.is_empty() || self.busy.swap(true, Acquire) {
            return (0..job.tasks).for_each(|task| (job.body)(task, 0));
        }
        let shared = &*self.shared;
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.pending.store(job.tasks, Relaxed);
        shared.is_even.store(is_even, Relaxed);
        for (index, share) in shared.shares.iter().enumerate() {
            let tasks = shared.share_start(job.tasks, index + 1) - shared.share_start(job.tasks, index);
            share.unclaimed.store(tasks as isize, Release);
        }
        // Either a worker on its way to sleep sees its share, or the loop below sees that it is asleep.
        fence(SeqCst);
        for (worker, share) in self.workers.iter().zip(&shared.shares[1..]) {
            if share.asleep.load(SeqCst) && share.unclaimed.load(Relaxed) > 0 {
                worker.thread().unpark();
            }
        }
        shared.drain(0);
        while !shared.spin_until(0, || shared.pending.load(Acquire) == 0) {
            thread::sleep(Duration::from_micros(50));
        }
        let panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.busy.store(false, Release);
        if let Some(payload) = panic {
            resume_unwind(payload);
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch the panics of their tasks, so there is no error to report.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn share_start(&self, tasks: usize, share: usize) -> usize {
        (tasks * share).div_ceil(self.shares.len())
    }

    fn work(&self, thread: usize) {
        let share = &self.shares[thread];
        let called = || share.unclaimed.load(SeqCst) > 0 || self.closed.load(SeqCst);
        while !self.closed.load(SeqCst) {
            self.drain(thread);
            if !self.spin_until(thread, called) {
                share.asleep.store(true, SeqCst);
                if !called() {
                    thread::park();
                }
                share.asleep.store(false, SeqCst);
            }
        }
    }

    /// Runs tasks until none is left to claim, starting with this thread's share.
    fn drain(&self, thread: usize) {
        let mut finished = 0;
        for index in (thread..self.shares.len()).chain(0..thread) {
            let unclaimed = &self.shares[index].unclaimed;
            while let seen @ 1.. = unclaimed.load(Relaxed) {
                // A claim is a fence, which interrupts a stream of loads.
                let wanted = if self.is_even.load(Relaxed) { (seen + 1) / 2 } else { 1 };
                let left @ 1.. = unclaimed.fetch_sub(wanted, AcqRel) else { break };
                // SAFETY: the claimed tasks count as pending until the end of this function, so `dispatch`, which
                // owns the job and stored it before filling the share, has not returned.
                let job = unsafe { &*self.job.load(Relaxed) };
                let (first, count) =
                    (self.share_start(job.tasks, index + 1) - left as usize, wanted.min(left) as usize);
                let run = || (first..first + count).for_each(|task| (job.body)(task, thread));
                if let Err(payload) = catch_unwind(AssertUnwindSafe(run)) {
                    self.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(payload);
                }
                finished += count;
            }
        }
        if finished > 0 {
            self.pending.fetch_sub(finished, Release);
        }
    }

    /// Spins, then yields, until `ready` holds. Returns false once it is time to sleep.
    fn spin_until(&self, thread: usize, ready: impl Fn() -> bool) -> bool {
        let expected = self.shares[thread].expected.load(Relaxed);
        let mut lines = (expected..expected + if expected == 0 { 0 } else { WAIT_BYTES }).step_by(size_of::<Lanes>());
        for _ in 0..self.spins {
            if ready() {
                return true;
            }
            lines.by_ref().take(POLL_BYTES / size_of::<Lanes>()).map(ptr::without_provenance).for_each(prefetch);
            std::hint::spin_loop();
        }
        let start = Instant::now();
        while !ready() {
            if start.elapsed() > AWAKE {
                return false;
            }
            thread::yield_now();
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn every_task_runs_once() {
        for threads in [1, 2, 5] {
            let pool = ThreadPool::new(threads);
            for len in 0..200 {
                let mut values = vec![0; len];
                pool.for_each_chunk(&mut values, 3, |index, chunk| chunk.iter_mut().for_each(|x| *x += index + 1));
                assert!(values.iter().enumerate().all(|(at, &value)| value == at / 3 + 1));
            }
        }
    }

    #[test]
    fn idle_workers_sleep_and_wake_for_the_next_job() {
        let pool = ThreadPool::new(3);
        while !pool.shared.shares[1..].iter().all(|share| share.asleep.load(SeqCst)) {
            thread::sleep(AWAKE);
        }
        let all_running = Barrier::new(3);
        let mut tasks_run = [0; 3];
        pool.run_with(&mut tasks_run, 3, |_, count| {
            all_running.wait();
            *count += 1;
        });
        assert_eq!(tasks_run, [1; 3]);
    }

    #[test]
    fn a_task_may_start_a_job() {
        let pool = ThreadPool::new(2);
        let count = AtomicUsize::new(0);
        pool.run(4, |_| pool.run(5, |_| _ = count.fetch_add(1, Relaxed)));
        assert_eq!(count.into_inner(), 20);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let pool = ThreadPool::new(2);
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, |task| assert_ne!(task, 7)))).is_err());
        let mut values = [0; 4];
        pool.for_each_chunk(&mut values, 1, |index, chunk| chunk[0] = index);
        assert_eq!(values, [0, 1, 2, 3]);
    }
}
