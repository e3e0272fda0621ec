//! What every transport must do when all goes well.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rankwise::comm::{CommError, HostComm, HostGroupId, RedOp, Transport};

use crate::job::{Job, Outcome, Start};
use crate::program;

fn suite(comm: HostComm) -> Outcome {
    let n = comm.n_ranks();
    program::run(&comm, &(0..n).collect::<Vec<_>>(), n as u64, 48)?;
    sync_waits_for_the_last_rank(&comm)?;
    float_sums_have_one_order(&comm)?;
    special_floats_agree(&comm)?;
    messages_keep_their_order_apart_from_collectives(&comm)?;
    buffered_sends_need_no_receiver_yet(&comm)?;
    bad_arguments_cost_nothing(&comm)
}

/// Round a ring, each rank sends more than any transport buffers before it receives.
fn buffered_sends_need_no_receiver_yet(comm: &HostComm) -> Outcome {
    let (line, rank, n) = (comm.buffered(), comm.rank(), comm.n_ranks());
    if n == 1 {
        return Ok(());
    }
    let (next, previous) = ((rank + 1) % n, (rank + n - 1) % n);
    let mut data = vec![rank as u8; 5 << 20];
    line.send_slice(&data, next)?;
    line.send(&rank, next)?;
    comm.sync(true)?;
    line.recv_slice(&mut data, previous)?;
    assert!(data == vec![previous as u8; 5 << 20] && line.recv::<usize>(previous)? == previous);
    Ok(())
}

fn clock(id: libc::clockid_t) -> Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is valid for the write.
    assert_eq!(unsafe { libc::clock_gettime(id, &raw mut now) }, 0);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

fn sync_waits_for_the_last_rank(comm: &HostComm) -> Outcome {
    if comm.rank() + 1 == comm.n_ranks() {
        std::thread::sleep(Duration::from_millis(5));
    }
    let entered = clock(libc::CLOCK_MONOTONIC);
    comm.sync(false)?;
    let left = clock(libc::CLOCK_MONOTONIC);
    assert!(comm.all_gather(&entered)?.iter().all(|&entered| entered <= left));
    Ok(())
}

fn float_sums_have_one_order(comm: &HostComm) -> Outcome {
    let term = |rank: usize, at: usize| (-7i32).pow(((rank * 5 + at) % 11) as u32) as f32 / 3.0;
    let mut sums = Vec::new();
    for len in [11, 11 * 400] {
        let mut data: Vec<_> = (0..len).map(|at| term(comm.rank(), at)).collect();
        comm.all_reduce(&mut data, RedOp::Sum)?;
        sums.extend(data.iter().map(|sum| sum.to_bits()));
    }
    assert!(sums.chunks(11).all(|chunk| chunk == &sums[..11]));
    assert!(comm.all_gather(&sums[..11].to_vec())?.iter().all(|theirs| theirs == &sums[..11]));
    if [1, comm.n_ranks()].contains(&comm.n_nodes()) {
        let in_rank_order = |at| (0..comm.n_ranks()).map(|rank| term(rank, at)).reduce(|a, b| a + b).unwrap();
        assert!((0..11).all(|at| sums[at] == in_rank_order(at).to_bits()));
    }
    Ok(())
}

fn special_floats_agree(comm: &HostComm) -> Outcome {
    let (rank, nan) = (comm.rank(), f64::NAN);
    for (op, zero) in [(RedOp::Sum, 0.0), (RedOp::Min, -0.0), (RedOp::Max, 0.0)] {
        let own_nan = f64::from_bits(nan.to_bits() + rank as u64);
        let mut data = [own_nan, if rank == 1 { nan } else { 1.0 }, if rank == 1 { -0.0 } else { 0.0 }];
        comm.all_reduce(&mut data, op)?;
        assert!(comm.n_ranks() == 1 || data.map(f64::to_bits) == [nan, nan, zero].map(f64::to_bits));
    }
    Ok(())
}

fn messages_keep_their_order_apart_from_collectives(comm: &HostComm) -> Outcome {
    let (rank, n) = (comm.rank(), comm.n_ranks());
    if n > 1 {
        (0..3u8).try_for_each(|number| comm.send(&(rank, number), (rank + 1) % n))?;
        comm.sync(false)?;
        let from = (rank + n - 1) % n;
        for number in 0..3u8 {
            assert_eq!(comm.recv::<(usize, u8)>(from)?, (from, number));
        }
    }
    Ok(())
}

fn bad_arguments_cost_nothing(comm: &HostComm) -> Outcome {
    let n = comm.n_ranks();
    let refused =
        [comm.broadcast(&mut 0, n), comm.send(&0, comm.rank()), comm.send(&0, n), comm.all_gather_slice(&[0], &mut [])];
    assert!(refused.iter().all(|result| matches!(result, Err(CommError::Invalid(_)))));
    comm.sync(true)
}

#[test]
fn threads() {
    (1..=8).for_each(|n| Job::new(Transport::Thread, n).passes(suite));
}

#[test]
fn shared_memory() {
    (1..=8).for_each(|n| Job::new(Transport::Shm, n).passes(suite));
}

#[test]
fn tcp() {
    (1..=8).for_each(|n| Job::new(Transport::Tcp, n).passes(suite));
}

#[test]
fn across_nodes() {
    for (n, nodes) in [(2, 2), (3, 2), (5, 3), (8, 2), (8, 3)] {
        Job::on_nodes(n, nodes).passes(suite);
    }
}

#[cfg(feature = "mpi")]
#[test]
fn mpi() {
    (1..=8).for_each(|n| Job::new(Transport::Mpi, n).passes(suite));
}

#[cfg(feature = "mpi")]
#[test]
fn mpi_between_the_leaders_of_nodes() {
    Job::new(Transport::Mpi, 5).passes(|world| {
        let node_rank = world.rank() % 3;
        let comm = crate::job::regroup(world, Transport::Mpi, Duration::from_secs(120), node_rank)?;
        assert_eq!(comm.n_nodes(), 3);
        suite(comm)
    });
}

#[test]
fn under_every_starter() {
    for start in [Start::Ours, Start::Mpirun, Start::Hydra, Start::Srun] {
        Job { start, ..Job::new(Transport::Auto, 3) }.passes(suite);
    }
}

#[test]
fn across_network_namespaces_with_one_host_name_and_one_bridge_address() {
    Job::in_namespaces(4).passes(|comm| {
        assert_eq!(comm.n_nodes(), 2);
        suite(comm)
    });
}

#[test]
fn auto_follows_the_placement() {
    Job::on_nodes(5, 2).passes(|comm| {
        assert_eq!((comm.n_nodes(), comm.is_same_process()), (2, false));
        let node = comm.split(Some(comm.rank() % 2), 0)?.unwrap();
        assert_eq!(node.n_nodes(), 1);
        Ok(())
    });
}

#[test]
fn a_value_of_200_megabytes_beside_an_empty_one() {
    for transport in [Transport::Shm, Transport::Tcp] {
        Job::new(transport, 2).passes(|comm| {
            let text = |rank| "0123456789abcdefghi".repeat(rank * (200 << 20) / 19);
            let all = comm.all_gather(&text(comm.rank()))?;
            assert!(all[0].is_empty() && all[1] == text(1));
            Ok(())
        });
    }
}

#[test]
fn a_root_can_run_far_ahead_and_leave() {
    for job in Job::of_each_kind(3) {
        job.passes(|comm| {
            for step in 0..1000 {
                let mut value = [if comm.rank() == 0 { step } else { -1 }];
                comm.broadcast_slice(&mut value, 0)?;
                assert_eq!(value, [step]);
            }
            Ok(())
        });
    }
}

#[test]
fn sixty_four_ranks_form_a_group() {
    for job in [Job::new(Transport::Shm, 64), Job::on_nodes(64, 8)] {
        job.passes(|comm| {
            comm.sync(false)?;
            assert!(comm.all_gather(&comm.rank())?.into_iter().eq(0..64));
            Ok(())
        });
    }
}

#[test]
fn thirty_jobs_start_at_once() {
    let jobs = Job::of_processes(2).into_iter().cycle().take(30);
    let running: Vec<_> = jobs.map(|job| job.start(|comm| comm.sync(false))).collect();
    for mut job in running {
        assert_eq!(job.results(0..2), [Ok(()), Ok(())]);
    }
}

/// This process's descriptors, threads, mappings and megabytes of shared memory.
fn holdings() -> [usize; 4] {
    let list = |folder| std::fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path());
    let is_arena = |fd: &std::path::PathBuf| fd.read_link().is_ok_and(|to| to.starts_with("/memfd:rankwise (deleted)"));
    let blocks: u64 = list("/proc/self/fd").filter(is_arena).map(|fd| fd.metadata().unwrap().blocks()).sum();
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().matches("/memfd:rankwise").count();
    [list("/proc/self/fd").count(), list("/proc/self/task").count(), mappings, (blocks >> 11) as usize]
}

#[test]
fn dropped_groups_leave_nothing_behind() {
    for job in Job::of_processes(3) {
        job.passes(|comm| {
            let before = holdings();
            for _ in 0..60 {
                let part = comm.split(Some(0), 0)?.unwrap();
                part.broadcast_slice(&mut vec![0u8; 512 << 10], 0)?;
                part.send(&0, (part.rank() + 1) % 3)?;
                part.recv::<i32>((part.rank() + 2) % 3)?;
            }
            comm.sync(false)?;
            // A long wait may have opened a link to each other rank, and the last calls' threads may still be ending.
            let after = holdings();
            assert!(before.iter().zip(after).all(|(before, after)| after < before + 16), "{before:?} to {after:?}");
            Ok(())
        });
    }
}

#[test]
fn shared_memory_has_no_name_to_leak_or_fill_dev_shm() {
    Job::new(Transport::Shm, 2).passes(|comm| {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(maps.contains("/memfd:rankwise") && !maps.contains("/dev/shm"));
        comm.sync(false)
    });
}

#[test]
fn a_thread_can_join_after_rank_0_has_dropped_its_id() -> Outcome {
    let [mut first, mut second, mut unrelated] = ["thread"; 3].map(|backend| HostGroupId::new(backend).unwrap());
    first.initialize()?;
    let exported = first.export()?;
    first.create_communicator(2, 0, 0)?.send(&7, 1)?;
    drop(first);
    unrelated.initialize()?;
    second.import(&exported)?;
    assert_eq!(second.create_communicator(2, 1, 0)?.recv::<i32>(0)?, 7);
    Ok(())
}

#[test]
fn threads_pass_values_by_clone() {
    #[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
    struct Unserialized(#[serde(skip)] usize);

    Job::new(Transport::Thread, 3).passes(|comm| {
        assert!(comm.is_same_process());
        assert!(comm.all_gather(&Unserialized(comm.rank()))?.iter().map(|value| value.0).eq(0..3));
        Ok(())
    });
}

/// The limit is on CPU time, which the machine's load doesn't stretch; it only has to tell sleeping from spinning.
#[test]
fn a_waiting_rank_sleeps() {
    let body = |comm: HostComm| {
        let before = clock(libc::CLOCK_THREAD_CPUTIME_ID);
        if comm.rank() == 0 {
            std::thread::sleep(Duration::from_secs(1));
        }
        comm.broadcast(&mut 0, 0)?;
        assert!(clock(libc::CLOCK_THREAD_CPUTIME_ID) - before < Duration::from_millis(100));
        Ok(())
    };
    for mut job in Job::of_all_transports(2).iter().map(|job| job.start(body)).collect::<Vec<_>>() {
        assert_eq!(job.results(0..2), [Ok(()), Ok(())]);
    }
}
