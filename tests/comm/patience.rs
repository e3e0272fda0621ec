//! Jobs that are slow but healthy, and so must not time out.

use std::time::Instant;

use rankwise::comm::{HostComm, Transport};

use crate::failure::{TIMEOUT, expect_outcome, impatient};
use crate::job::{Body, Job, command_of};

/// More than any transport buffers, and little enough to copy within the timeout on a loaded machine.
const LARGE: usize = 12 << 20;

fn passes(n_ranks: usize, body: Body) {
    expect_outcome(impatient(Job::of_each_kind(n_ranks)), &Vec::from_iter(0..n_ranks), Ok(()), body);
}

fn stay_busy(comm: &HostComm) {
    let _busy = comm.busy();
    std::thread::sleep(2 * TIMEOUT);
}

#[test]
fn idle_roots_and_working_ranks_never_time_out() {
    passes(6, |comm| {
        let pause = TIMEOUT * 3 / 2;
        let pair = comm.split(Some(comm.rank() / 2), 0)?.unwrap();
        match comm.rank() {
            0 | 2 => {
                let _busy = comm.busy();
                std::thread::sleep(pause);
            }
            4 => (0..30).for_each(|_| {
                std::thread::sleep(pause / 30);
                comm.progress();
            }),
            _ => {}
        }
        if comm.rank() < 2 {
            pair.broadcast(&mut 0, 0)?
        } else {
            pair.sync(false)?
        }
        // Ranks that wait only through another are excused too.
        let _busy = (comm.rank() == 0).then(|| comm.busy());
        if comm.rank() == 0 {
            std::thread::sleep(pause);
        }
        comm.broadcast(&mut 0, 0)
    });
}

/// Rank 1 has waited for longer than the timeout by then, so only rank 0's last progress excuses it.
#[test]
fn a_job_that_is_suspended_as_a_whole_resumes() {
    Job::new(Transport::Shm, 2).with_timeout(TIMEOUT).passes(|comm| {
        let pids = comm.all_gather(&std::process::id().to_string())?;
        if comm.rank() == 0 {
            for _ in 0..9 {
                comm.progress();
                std::thread::sleep(TIMEOUT / 7);
            }
            let suspend = "kill -STOP $@; sleep 2.5; kill -CONT $@";
            assert!(command_of("sh -c").args([suspend, "sh"]).args(pids).status().unwrap().success());
            std::thread::sleep(TIMEOUT / 7);
        }
        comm.sync(false)
    });
}

#[test]
fn a_device_may_wait_for_that_of_a_busy_rank() {
    passes(2, |comm| {
        let (_busy, started) = ((comm.rank() == 1).then(|| comm.busy()), Instant::now());
        if comm.rank() == 0 {
            comm.await_device(std::slice::from_ref(&comm), || Ok(started.elapsed() > 3 * TIMEOUT))?;
        }
        comm.sync(true)
    });
}

/// Rank 2 waits for rank 0, and only rank 0's courier waits for rank 2.
#[test]
fn a_buffered_message_closes_no_cycle() {
    passes(3, |comm| match comm.rank() {
        0 => {
            let line = comm.buffered();
            line.send_slice(&vec![0u8; LARGE], 2)?;
            comm.broadcast(&mut comm.recv::<u8>(1)?, 0)
        }
        1 => {
            stay_busy(&comm);
            comm.send(&0u8, 0)?;
            comm.broadcast(&mut 0u8, 0)
        }
        _ => {
            comm.broadcast(&mut 0u8, 0)?;
            comm.recv_slice(&mut vec![0u8; LARGE], 0)
        }
    });
}

#[test]
fn buffered_sends_are_progress_and_waiting_for_them_is_an_excuse() {
    const SENDS: u32 = 30;
    passes(3, |comm| match comm.rank() {
        0 => {
            let line = comm.buffered();
            for turn in 0..SENDS {
                std::thread::sleep(TIMEOUT * 3 / 2 / SENDS);
                line.send(&turn, 1)?;
            }
            line.send_slice(&vec![0u8; LARGE], 1)?;
            drop(line);
            comm.send(&0u8, 2)
        }
        1 => {
            (0..SENDS).try_for_each(|_| comm.recv::<u32>(0).map(drop))?;
            stay_busy(&comm);
            comm.recv_slice(&mut vec![0u8; LARGE], 0)
        }
        _ => comm.recv::<u8>(0).map(drop),
    });
}
