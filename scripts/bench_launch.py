#!/usr/bin/env python3
"""Times `rankwise launch` beside MPICH's and Open MPI's launchers, taking turns so that all meet the same load.

Needs `cargo build --release --bins --example host_comm`, and Debian's mpich, libmpich-dev, openmpi-bin and
libopenmpi-dev.
"""

import argparse
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

RANKS = "8"
HYDRA = ["mpiexec.hydra", "-n", RANKS]
OPEN_MPI = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", RANKS]
BARRIER = """
#include <mpi.h>
int main(void) { MPI_Init(0, 0); MPI_Barrier(MPI_COMM_WORLD); return MPI_Finalize(); }
"""

Trial = Callable[[], float]


def time_job(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def time_kill(launcher: list[str]) -> float:
    """Returns the seconds from a SIGKILL of one sleeping rank until the launcher has exited."""
    command = [*launcher, "sh", "-c", "echo $$; exec sleep 60"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        assert job.stdout
        pids = [int(job.stdout.readline().split()[-1]) for _ in range(int(RANKS))]
        time.sleep(0.1)
        start = time.perf_counter()
        os.kill(pids[-1], signal.SIGKILL)
        job.wait()
        return time.perf_counter() - start


def compare(title: str, rounds: int, trials: dict[str, Trial]) -> None:
    results = [[trial() * 1e3 for trial in trials.values()] for _ in range(rounds)]
    print(f"{title}, ms over {rounds} rounds")
    for name, times in zip(trials, zip(*results, strict=True), strict=True):
        print(f"  {name:9} median {statistics.median(times):7.1f}   least {min(times):7.1f}", flush=True)


def flood(rankwise: str) -> None:
    """One rank prints 1 GB while another prints a line every 10 ms, and then both show their launchers' memory."""
    script = """
        if ((RANK == 0)); then yes "$(printf %099d 0)" | head -c 1000000000; touch done; exit; fi
        until [[ -e done ]]; do echo "$EPOCHREALTIME" >&2; sleep 0.01; done
        grep -h VmHWM /proc/$PPID/status /proc/$(awk '/^PPid/ { print $2 }' /proc/$PPID/status)/status >&2
    """
    command = [rankwise, "launch", "-n", "2", "bash", "-c", script]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as job:
        assert job.stderr
        *ticks, (_, agent), (_, launcher) = [(time.time(), line.split()) for line in job.stderr]
    delay = max(arrived - float(words[1]) for arrived, words in ticks)
    print(f"1 GB from one rank: {time.perf_counter() - start:.1f} s; the other's lines wait up to {delay * 1e3:.0f} ms")
    print(f"  peak resident memory: launcher {launcher[2]} kB, agent {agent[2]} kB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[1] / "target/release/rankwise")
    parser.add_argument("--rounds", type=int, default=100, help="of the first comparison; the others get a tenth")
    options = parser.parse_args()
    rankwise, few = str(options.binary.resolve()), max(options.rounds // 10, 1)
    ours = [rankwise, "launch", "-n", RANKS]
    launchers = {"Rankwise": ours, "Hydra": HYDRA, "Open MPI": OPEN_MPI}

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_STATE_HOME"] = folder
        for mpi in ("mpich", "openmpi"):
            subprocess.run([f"mpicc.{mpi}", "-x", "c", "-", "-o", mpi], input=BARRIER, text=True, check=True)
        # With a full default folder, each job also prunes an old one.
        for _ in range(100):
            time_job([*ours, "true"])
        print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")

        empty: dict[str, Trial] = {name: partial(time_job, [*it, "true"]) for name, it in launchers.items()}
        empty["sh alone"] = partial(time_job, ["sh", "-c", "/bin/true & " * int(RANKS) + "wait"])
        compare(f"{RANKS} ranks of true", options.rounds, empty)
        groups: dict[str, Trial] = {
            "Rankwise": partial(time_job, [*ours, str(Path(rankwise).parent / "examples/host_comm")]),
            "Hydra": partial(time_job, [*HYDRA, "./mpich"]),
            "Open MPI": partial(time_job, [*OPEN_MPI, "./openmpi"]),
        }
        compare(f"{RANKS} ranks form a group, sync and exit", few, groups)
        compare("a rank is killed", few, {name: partial(time_kill, it) for name, it in launchers.items()})
        compare("256 ranks of true", few, {"Rankwise": partial(time_job, [rankwise, "launch", "-n", "256", "true"])})
        flood(rankwise)


if __name__ == "__main__":
    main()
