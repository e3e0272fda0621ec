//! What ranks are given, and where their output goes.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use crate::harness::{Sandbox, finish, first_numbers, run};

#[test]
fn ranks_get_their_variables() {
    let script =
        "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $PMI_RANK $PMI_SIZE $MASTER_ADDR $A $B";
    let args = ["launch", "-np", "2", "-x", "A=x=y", "-x", "B", "-x", "RANK=9", "sh", "-c", script];
    let job = run(Sandbox::new().rankwise(&args).env("B", "b"));
    assert_eq!(job.sorted_lines(), ["[0] 0 2 0 2 0 0 2 127.0.0.1 x=y b", "[1] 1 2 1 2 0 1 2 127.0.0.1 x=y b"]);
    assert_eq!((job.status, job.stderr.as_str()), (Some(0), ""));
}

#[test]
fn arguments_arrive_unchanged_and_stay_out_of_the_logs() {
    let sandbox = Sandbox::new();
    let args = [&b"it's \"secret\" $HOME `id`\n*"[..], b"", b"\xff", b"-np", b"--"];
    let job = run(sandbox.script(2, r#"printf '%s\0' "$@" >args-$RANK"#).args(args.map(OsStr::from_bytes)));
    assert_eq!(job.status, Some(0));
    for rank in 0..2 {
        assert_eq!(fs::read(sandbox.path(&format!("args-{rank}"))).unwrap(), [args.join(&0), vec![0]].concat());
        assert!(!sandbox.read(&format!("logs/rank-{rank}.log")).contains("secret"));
    }
    assert_eq!(run(&mut sandbox.rankwise(&["launch", "echo", "-np", "3"])).stdout, "[0] -np 3\n");
}

#[test]
fn half_a_line_and_its_rest_are_one_line_with_one_tag() {
    let job = run(&mut Sandbox::new().script(2, "printf half; barrier; echo ' a line'; printf unfinished >&2"));
    assert_eq!(job.sorted_lines(), ["[0] half a line", "[1] half a line"]);
    assert_eq!(job.stderr.lines().collect::<HashSet<_>>(), HashSet::from(["[0] unfinished", "[1] unfinished"]));
}

#[test]
fn no_output_is_lost_or_mixed() {
    let job = run(&mut Sandbox::new().script(3, "seq 50000"));
    for tag in ["[0] ", "[1] ", "[2] "] {
        let numbers = job.stdout.lines().filter_map(|line| line.strip_prefix(tag)).map(|it| it.parse::<u32>().unwrap());
        assert!(numbers.eq(1..=50000));
    }
}

#[test]
fn only_rank_0_reads_the_standard_input() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("input"), "text\n").unwrap();
    let job = run(sandbox.script(2, "cat").stdin(File::open(sandbox.path("input")).unwrap()));
    assert_eq!(job.stdout, "[0] text\n");
}

#[test]
fn ranks_exchange_values_over_pmi() {
    let script = r#"
        pmi "cmd=init pmi_version=1 pmi_subversion=1"
        pmi cmd=get_my_kvsname; kvs=${reply##*kvsname=}
        pmi "cmd=put kvsname=$kvs key=k$RANK value=from $RANK"
        barrier
        pmi "cmd=get kvsname=$kvs key=k$(((RANK + 1) % 3))"; echo "${reply#*value=}"
        pmi cmd=finalize"#;
    assert_eq!(run(&mut Sandbox::new().script(3, script)).sorted_lines(), ["[0] from 1", "[1] from 2", "[2] from 0"]);
}

#[test]
fn logs_are_private_and_in_a_folder_named_for_the_job() {
    let sandbox = Sandbox::new();
    let job = run(&mut sandbox.rankwise(&["launch", "sh", "-c", "echo $RANKWISE_JOB"]));
    let id = job.stdout.trim().strip_prefix("[0] ").unwrap();
    let (folder, file) = (format!("rankwise/jobs/{id}"), format!("rankwise/jobs/{id}/rank-0.log"));
    let mode = |name| fs::metadata(sandbox.path(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&folder), mode(&file)), (0o700, 0o600));

    let log = sandbox.read(&file);
    let records: Vec<_> = log.lines().map(|line| line.split_once(' ').unwrap().1).collect();
    assert!(records[0].starts_with(&format!("head format=1 job={id} ranks=1 rank=0 host=")), "{log}");
    assert!(records[1].starts_with("job started with pid "), "{log}");
    assert_eq!(records[2..], [&format!("out {id}"), "job exited with status 0"]);
}

#[test]
fn thirty_jobs_at_once_share_no_port_or_name() {
    let sandbox = Sandbox::new();
    let args = ["launch", "sh", "-c", "echo $MASTER_PORT; cat"];
    let spawn = |_| sandbox.rankwise(&args).stdin(Stdio::piped()).spawn().unwrap();
    let mut jobs: Vec<_> = (0..30).map(spawn).collect();
    let ports: HashSet<_> = jobs.iter_mut().map(|job| first_numbers(job, 1)).collect();
    assert_eq!(ports.len(), 30);
    jobs.into_iter().for_each(|job| assert_eq!(finish(job).status, Some(0)));
    assert_eq!(fs::read_dir(sandbox.path("rankwise/jobs")).unwrap().count(), 30);
}

#[test]
fn the_master_port_can_be_listened_on() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.script(1, "echo $MASTER_PORT; cat").stdin(Stdio::piped()).spawn().unwrap();
    // The standard library sets SO_REUSEADDR, as PyTorch's store does.
    TcpListener::bind(("127.0.0.1", first_numbers(&mut job, 1)[0][0] as u16)).unwrap();
    assert_eq!(finish(job).status, Some(0));
}

#[test]
fn more_ranks_than_the_soft_limit_on_files_allows_run_under_that_limit() {
    let sandbox = Sandbox::new();
    let nested = r#"ulimit -Sn 32; "$1" launch -n 40 sh -c 'ulimit -n'"#;
    let job = run(sandbox.script(1, nested).arg(crate::support::binary()));
    assert_eq!(job.stdout.lines().filter(|line| line.ends_with("] 32")).count(), 40, "{job:?}");
}

#[test]
fn a_dry_run_prints_the_placement_and_starts_nothing() {
    let sandbox = Sandbox::new();
    let job = run(&mut sandbox.rankwise(&["launch", "-n", "2", "--dry-run", "--json", "--", "touch", "started"]));
    let host = nix::unistd::gethostname().unwrap().into_string().unwrap();
    let expected = [0, 1].map(|rank| serde_json::json!({"rank": rank, "host": host, "local_rank": rank}));
    assert_eq!(serde_json::from_str::<Vec<serde_json::Value>>(&job.stdout).unwrap(), expected);
    assert_eq!(fs::read_dir(sandbox.path("")).unwrap().count(), 0);
}

#[test]
fn bad_input_gets_one_message() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("file"), "").unwrap();
    for (args, status, words) in [
        (&["-n", "0", "true"][..], 2, "1..="),
        (&["-np", "1000000", "true"], 2, "at most 4096"),
        (&["--host", "a;b", "true"], 2, "is not a host name"),
        (&["--hostfile", "absent", "true"], 2, "cannot read the hostfile absent: No such file"),
        (&["-x", "=1", "true"], 2, "VAR=VALUE"),
        (&["-n", "2"], 2, "PROGRAM"),
        (&["-n", "4", "./absent"], 127, "cannot run \"./absent\""),
        (&["-n", "4", "./file"], 126, "cannot run \"./file\""),
        (&["--log-dir", "file/logs", "true"], 1, "cannot write logs to file/logs"),
    ] {
        let job = run(sandbox.rankwise(&["launch"]).args(args));
        assert_eq!((job.status, job.stderr.matches("error:").count()), (Some(status), 1), "{job:?}");
        assert!(job.stderr.contains(words), "{job:?}");
    }
}

#[test]
fn an_mpich_program_runs_unchanged() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("sum.c"), include_str!("mpi_sum.c")).unwrap();
    assert_eq!(run(sandbox.command("mpicc.mpich").arg("sum.c")).status, Some(0));
    assert_eq!(
        run(&mut sandbox.rankwise(&["launch", "-n", "3", "./a.out"])).sorted_lines(),
        ["[0] 3", "[1] 3", "[2] 3"]
    );
}

#[test]
fn two_hundred_and_fifty_six_ranks_meet_and_end_cleanly() {
    let job = run(Sandbox::new().script(256, "barrier; echo $OMP_NUM_THREADS").env_remove("OMP_NUM_THREADS"));
    assert_eq!((job.status, job.stdout.matches("] 1\n").count(), job.stderr.as_str()), (Some(0), 256, ""));
}
