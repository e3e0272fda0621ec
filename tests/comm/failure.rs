//! What every transport must do when a rank fails, stalls or disagrees.

use std::time::Duration;

use nix::sys::signal::{Signal, raise};
use rankwise::comm::{Cause, CommError, HostComm, HostGroupId, RedOp, Stall, Transport};

#[cfg(feature = "mpi")]
use crate::job::Start;
use crate::job::{Body, Job, Outcome, command_of};

/// Long enough that a loaded machine doesn't silence a healthy rank.
pub const TIMEOUT: Duration = Duration::from_secs(2);

fn expect(jobs: Vec<Job>, ranks: &[usize], error: CommError, body: Body) {
    expect_outcome(jobs, ranks, Err(error), body);
}

/// Runs the jobs side by side, and expects `outcome` on each of `ranks`.
pub fn expect_outcome(jobs: Vec<Job>, ranks: &[usize], outcome: Outcome, body: Body) {
    for (job, mut running) in jobs.iter().map(|job| (job, job.start(body))).collect::<Vec<_>>() {
        assert_eq!(running.results(ranks.to_vec()), vec![outcome.clone(); ranks.len()], "{job:?}");
    }
}

pub fn impatient(jobs: Vec<Job>) -> Vec<Job> {
    jobs.into_iter().map(|job| job.with_timeout(TIMEOUT)).collect()
}

fn failed(rank: usize, cause: Cause) -> CommError {
    CommError::PeerFailed { rank, cause }
}

fn timed_out(rank: usize, stall: Stall) -> CommError {
    CommError::Timeout { rank, stall, after: TIMEOUT }
}

fn signal_if(comm: &HostComm, rank: usize, signal: Signal) {
    if comm.world_rank() == rank {
        raise(signal).unwrap();
    }
}

/// Waits as a thread that watches a GPU would.
fn poll(comm: &HostComm) -> Outcome {
    loop {
        comm.check()?;
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_death_is_named_in_every_kind_of_wait() {
    expect(Job::of_processes(5), &[0, 1, 2, 4], failed(3, Cause::Died), |comm| {
        let part = comm.split(Some(comm.rank() / 2), 0)?.unwrap();
        signal_if(&comm, 3, Signal::SIGKILL);
        match comm.rank() {
            0 => part.recv(1),
            1 => poll(&comm),
            2 => comm.send_slice(&vec![0u8; 64 << 20], 3),
            _ => comm.all_reduce(&mut [0.0f32; 8], RedOp::Sum),
        }
    });
}

#[test]
fn a_rank_stalled_on_its_device_is_named_whatever_its_other_threads_do() {
    expect(impatient(Job::of_each_kind(3)), &[0, 1, 2], timed_out(1, Stall::Device), |comm| match comm.rank() {
        1 => std::thread::scope(|scope| {
            let aside = comm.aside();
            scope.spawn(move || (aside.busy(), aside.recv::<u8>(2)).1);
            let _on_device = comm.on_device();
            assert!(comm.watch_calls().awaited().unwrap().starts_with("its device for "));
            poll(&comm)
        }),
        rank => comm.recv(if rank == 0 { 2 } else { 1 }),
    });
}

/// Rank 2's device waits for rank 1's, and rank 0 for rank 2. Rank 1 does `fault` first, when they have begun to.
fn wait_on_linked_devices(comm: HostComm, fault: fn(&HostComm) -> Result<(), CommError>) -> Result<(), CommError> {
    let Some(linked) = comm.split((comm.rank() > 0).then_some(0), 0)? else { return comm.recv(2) };
    let _on_device = comm.on_device();
    if comm.rank() == 1 {
        std::thread::sleep(Duration::from_millis(100));
        fault(&comm)?;
    }
    comm.await_device(&[linked], || {
        std::thread::sleep(Duration::from_millis(1));
        Ok(false)
    })
}

#[test]
fn a_stopped_rank_is_named_rather_than_one_whose_device_waits_for_it() {
    expect(impatient(Job::of_processes(3)), &[0, 2], timed_out(1, Stall::Silent), |comm| {
        wait_on_linked_devices(comm, |comm| {
            signal_if(comm, 1, Signal::SIGSTOP);
            Ok(())
        })
    });
}

#[test]
fn a_stuck_rank_is_named_rather_than_one_whose_device_waits_for_it() {
    expect(impatient(Job::of_each_kind(3)), &[0, 1, 2], timed_out(1, Stall::Device), |comm| {
        wait_on_linked_devices(comm, poll)
    });
}

#[test]
fn a_rank_that_sticks_after_long_work_is_named_rather_than_one_whose_device_waits_for_it() {
    expect(impatient(Job::of_each_kind(3)), &[0, 1, 2], timed_out(1, Stall::Device), |comm| {
        wait_on_linked_devices(comm, |comm| {
            let busy = comm.busy();
            std::thread::sleep(TIMEOUT * 3 / 2);
            drop(busy);
            poll(comm)
        })
    });
}

#[test]
fn linked_devices_that_all_hang_time_out() {
    std::thread::scope(|scope| {
        for comm in HostComm::try_threads(2, TIMEOUT).unwrap() {
            scope.spawn(move || {
                let _on_device = comm.on_device();
                let ended = comm.await_device(std::slice::from_ref(&comm), || Ok(false));
                assert!(matches!(ended, Err(CommError::Timeout { stall: Stall::Linked, .. })), "{ended:?}");
            });
        }
    });
}

#[test]
fn the_death_of_rank_0_is_named() {
    expect(Job::of_processes(4), &[1, 2, 3], failed(0, Cause::Died), |comm| {
        signal_if(&comm, 0, Signal::SIGKILL);
        comm.broadcast(&mut 0, 0)
    });
}

#[test]
fn a_death_after_rank_0_has_left_is_still_named() {
    for job in Job::of_processes(4) {
        let mut running = job.start(|comm| {
            let Some(rest) = comm.split((comm.rank() > 0).then_some(0), 0)? else { return Ok(()) };
            std::thread::sleep(Duration::from_millis(100));
            signal_if(&comm, 3, Signal::SIGKILL);
            rest.broadcast(&mut 0, 2)
        });
        let named: Vec<_> =
            running.results([1, 2]).into_iter().map(|result| result.unwrap_err().failed_rank()).collect();
        assert_eq!(named, [Some(3); 2], "{job:?}");
    }
}

#[test]
fn an_abort_after_rank_0_has_left_still_reaches_everyone() {
    expect(Job::of_processes(4), &[1, 2], failed(3, Cause::Aborted("late".into())), |comm| {
        match comm.rank() {
            0 => return Ok(()),
            3 => {
                std::thread::sleep(Duration::from_millis(100));
                comm.abort("late");
            }
            _ => {}
        }
        poll(&comm)
    });
}

#[test]
fn a_panic_is_named() {
    expect(Job::of_each_kind(4), &[0, 1, 2], failed(3, Cause::Panicked), |comm| {
        assert_ne!(comm.rank(), 3, "this panic is the test");
        comm.sync(false)
    });
}

#[test]
fn an_abort_carries_its_reason() {
    expect(Job::of_all_transports(4), &[0, 1, 2], failed(3, Cause::Aborted("no such file".into())), |comm| {
        if comm.rank() == 3 {
            assert!(comm.abort("no such file"));
        }
        comm.all_gather(&0).map(drop)
    });
}

#[test]
fn of_ranks_that_all_abort_exactly_one_is_first() {
    for job in Job::of_each_kind(4) {
        let results = job.run(|comm| {
            let first = comm.abort("no such file");
            assert_eq!(first, !comm.check().unwrap_err().is_peer_failure());
            comm.check()
        });
        let own = results.iter().filter(|result| matches!(result, Err(CommError::Aborted(_))));
        assert_eq!(own.count(), 1, "{job:?}: {results:?}");
    }
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    expect(Job::of_all_transports(4), &[0, 1, 2], failed(3, Cause::Left), |comm| {
        if comm.rank() == 3 { Ok(()) } else { comm.broadcast(&mut 0, 3) }
    });
}

#[test]
fn a_rank_that_exits_with_0_has_left_and_not_died() {
    expect(Job::of_processes(3), &[0, 1], failed(2, Cause::Left), |comm| {
        if comm.rank() == 2 {
            std::process::exit(0);
        }
        comm.recv(2)
    });
}

#[test]
fn a_stopped_rank_is_named_even_while_it_is_busy() {
    expect(impatient(Job::of_processes(4)), &[0, 1, 2], timed_out(3, Stall::Silent), |comm| {
        let _busy = comm.busy();
        signal_if(&comm, 3, Signal::SIGSTOP);
        comm.broadcast(&mut 0, 3)
    });
}

#[test]
fn a_stopped_rank_0_is_named() {
    expect(impatient(Job::of_processes(3)), &[1, 2], timed_out(0, Stall::Silent), |comm| {
        signal_if(&comm, 0, Signal::SIGSTOP);
        comm.broadcast(&mut 0, 0)
    });
}

#[test]
fn a_cut_link_between_namespaces_is_a_timeout_that_names_a_rank_beyond_it() {
    let results = Job::in_namespaces(4).with_timeout(TIMEOUT).run(|comm| {
        comm.sync(false)?;
        if comm.rank() == 3 {
            assert!(command_of("ip link set cable down").status().unwrap().success());
        }
        loop {
            comm.sync(false)?;
        }
    });
    for (rank, result) in results.into_iter().enumerate() {
        assert!(matches!(result, Err(CommError::Timeout { rank: named, .. }) if named / 2 != rank / 2), "{result:?}");
    }
}

/// Across two nodes, rank 3 is on the second and does not lead it.
#[test]
fn a_timeout_names_the_rank_that_holds_up_the_others() {
    expect(impatient(Job::of_all_transports(4)), &[0, 1, 2, 3], timed_out(3, Stall::Absent), |comm| {
        match comm.rank() {
            3 => poll(&comm),
            2 => comm.recv(3),
            _ => comm.sync(false),
        }
    });
}

#[test]
fn a_sender_that_hangs_is_named() {
    expect(impatient(Job::of_all_transports(4)), &[0, 1, 2, 3], timed_out(0, Stall::Absent), |comm| {
        if comm.rank() == 0 { poll(&comm) } else { comm.broadcast(&mut 0, 0) }
    });
}

#[test]
fn a_cycle_of_waits_times_out() {
    let body = |comm: HostComm| comm.recv(1 - comm.rank());
    for mut running in impatient(Job::of_each_kind(2)).iter().map(|job| job.start(body)).collect::<Vec<_>>() {
        let results = running.results(0..2);
        assert!((0..2).any(|rank| results == vec![Err(timed_out(rank, Stall::Deadlocked)); 2]), "{results:?}");
    }
}

fn expect_mismatch(words: &str, body: Body) {
    for mut running in Job::of_each_kind(3).iter().map(|job| job.start(body)).collect::<Vec<_>>() {
        for result in running.results(0..3) {
            assert!(matches!(&result, Err(CommError::Mismatch(text)) if text.contains(words)), "{result:?}");
        }
    }
}

#[test]
fn different_collectives_are_an_error() {
    expect_mismatch("all_reduce", |comm| {
        if comm.rank() == 2 { comm.all_reduce(&mut [1], RedOp::Sum) } else { comm.sync(false) }
    });
}

#[test]
fn different_lengths_are_an_error() {
    expect_mismatch("bytes", |comm| comm.all_reduce(&mut vec![1; 1 + 5000 * (comm.rank() / 2)], RedOp::Sum));
}

#[test]
fn different_reductions_are_an_error() {
    expect_mismatch("reductions", |comm| comm.all_reduce(&mut [1], [RedOp::Min, RedOp::Max][comm.rank() / 2]));
}

#[test]
fn different_types_are_an_error() {
    expect_mismatch("types", |comm| {
        if comm.rank() == 2 { comm.all_gather(&1u32).map(drop) } else { comm.all_gather(&1i32).map(drop) }
    });
}

#[test]
fn slices_of_different_types_of_one_size_are_an_error() {
    expect_mismatch("types", |comm| match comm.rank() {
        2 => comm.all_gather_slice(&[1u32], &mut [0; 3]),
        _ => comm.all_gather_slice(&[1f32], &mut [0.0; 3]),
    });
}

#[test]
fn ranks_that_each_await_another_root_get_an_error() {
    expect_mismatch("from root", |comm| comm.broadcast(&mut 0, (comm.rank() + 1) % 3));
}

#[test]
fn shared_memory_refuses_several_nodes() {
    let job = Job { transport: Transport::Shm, ..Job::on_nodes(2, 2) };
    assert!(job.run(|_| Ok(())).into_iter().all(|result| result.unwrap_err().to_string().contains("2 nodes")));
}

fn exported(backend: &str, timeout: Duration) -> (HostGroupId, String) {
    let mut id = HostGroupId::new(backend).unwrap().on_one_node().with_timeout(timeout);
    id.initialize().unwrap();
    let text = id.export().unwrap();
    (id, text)
}

#[test]
fn a_wrong_id_is_refused_without_showing_it() {
    assert!(HostGroupId::new("smoke").unwrap_err().to_string().contains("auto, thread, shm, tcp or mpi"));
    let (first, text) = exported("shm", TIMEOUT);
    let secret = &text[text.find(':').unwrap()..][8..40];
    assert!(text.len() < 1024 && !format!("{first:?}").contains(secret));
    for (backend, text, words) in [
        ("shm", &text.replacen(env!("CARGO_PKG_VERSION"), "0.0.1", 1)[..], "rank 0 runs rankwise-0.0.1"),
        ("tcp", &text, "rank 0 uses the transport shm"),
        ("shm", &text[..text.len() - 2], "not an exported group id"),
        ("shm", "", "not an exported group id"),
    ] {
        let message = HostGroupId::new(backend).unwrap().import(text).unwrap_err().to_string();
        assert!(message.contains(words) && !message.contains(secret), "{message}");
    }
}

/// Each `(n_ranks, rank)` joins from a thread, as a process would.
fn join_as(places: &[(usize, usize)], timeout: Duration) -> Vec<CommError> {
    let (first, text) = exported("tcp", timeout);
    let mut other = HostGroupId::new("tcp").unwrap();
    other.import(&text).unwrap();
    std::thread::scope(|scope| {
        let join = |&(n_ranks, rank)| {
            let id = if rank == 0 { &first } else { &other };
            scope.spawn(move || id.create_communicator(n_ranks, rank, 0).unwrap_err())
        };
        places.iter().map(join).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn a_rank_that_never_joins_is_named() {
    assert_eq!(join_as(&[(3, 0), (3, 2)], TIMEOUT), vec![timed_out(1, Stall::NotJoined); 2]);
}

#[test]
fn ranks_that_disagree_on_the_group_get_an_error() {
    let never = Duration::from_secs(120);
    assert!(join_as(&[(2, 0), (3, 1)], never).iter().all(|error| error.to_string().contains("expects 3")));
    assert!(join_as(&[(3, 0), (3, 1), (3, 1)], never).iter().all(|error| error.to_string().contains("two processes")));
}

#[cfg(feature = "mpi")]
#[test]
fn on_mpi_a_panic_aborts_the_job() {
    let mut running = Job::new(Transport::Mpi, 2).start(|comm| {
        if comm.rank() == 1 {
            let _ = std::thread::spawn(move || panic!("this panic is the test, holding {comm:?}")).join();
        }
        loop {
            std::thread::park();
        }
    });
    let status = running.failure().expect("the job fails");
    // Hydra's status also depends on how it ended the other rank.
    assert!(status.code() == Some(101) || Start::linked_mpi() == Start::Hydra, "{status}");
}

#[cfg(feature = "mpi")]
#[test]
fn an_mpi_library_of_another_starter_is_an_error() {
    let start = if Start::linked_mpi() == Start::Mpirun { Start::Hydra } else { Start::Mpirun };
    for result in (Job { start, ..Job::new(Transport::Mpi, 2) }).run(|_| Ok(())) {
        assert!(result.unwrap_err().to_string().contains("rank 0 of 1"));
    }
}
