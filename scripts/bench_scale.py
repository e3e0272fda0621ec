"""Time each feature on the CPU at a usual size and at ten times that, to show whether time and memory keep in step.

The model is tiny and has a sliding window, so what is timed is everything around it. It needs GNU time.
"""

import argparse
import asyncio
import json
import random
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]
# Seconds, and the most resident bytes.
Cost = tuple[float, int]

TINY = Path(__file__).parent.parent / "tests/fixtures/models/mistral-window"
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS = 64


def short_requests(count: int) -> Iterator[Json]:
    return ({"prompt": f"line {index}", "max_tokens": 2} for index in range(count))


def distinct_prompts(count: int) -> Iterator[Json]:
    rng = random.Random(1)
    return ({"prompt": rng.choices(range(3, 200), k=100), "max_tokens": 1} for _ in range(count))


def cache_for_a_quarter(count: int) -> list[str]:
    return ["--context-cache-tokens", str(count * 100 // 4)]


def long_answer(tokens: int) -> Json:
    schema = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 999}, "minItems": tokens}
    return {
        "prompt": "Numbers:",
        "max_tokens": tokens,
        "seed": 1,
        "stop": [f", {index}, never" for index in range(100)],
        "logprobs": 5,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.01,
        "guided_json": schema,
    }


def text_of(size: int) -> str:
    rng = random.Random(1)
    return "".join(rng.choices("etaoinshrdlu   ,\n1é", k=size))


async def post(port: int, path: str, body: Json) -> bytes:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nConnection: close\r\n"
    writer.write(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
    reply = await reader.read()
    writer.close()
    if not reply.startswith(b"HTTP/1.1 200") or b'{"error"' in reply:
        raise SystemExit(f"the server answered {reply[-500:]!r}")
    return reply


async def post_all(port: int, path: str, bodies: Iterator[Json], clients: int) -> None:
    async def client() -> None:
        for body in bodies:
            await post(port, path, body)

    await asyncio.gather(*(client() for _ in range(clients)))


@dataclass
class Bench:
    rankwise: str
    work: Path

    def __post_init__(self) -> None:
        self.tiny = shutil.copytree(TINY, self.work / "model")
        config = json.loads((TINY / "config.json").read_text()) | {"max_position_embeddings": 1 << 16}
        (self.tiny / "config.json").write_text(json.dumps(config))

    def run(self, *arguments: str | Path, status: int = 0) -> Cost:
        command: list[str | Path] = ["time", "--format", "%M", self.rankwise, *arguments]
        started = time.perf_counter()
        done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        if done.returncode != status:
            raise SystemExit(f"{done.stderr}\nrankwise {arguments[0]} ended with status {done.returncode}")
        return time.perf_counter() - started, 1024 * int(done.stderr.split()[-1])

    def model(self, name: str | None) -> list[str]:
        return ["--model", name or str(self.tiny), "--device", "cpu", "--threads", "1"]

    def file(self, requests: Iterable[Json], *options: str, model: str | None = None, status: int = 0) -> Cost:
        with (path := self.work / "requests.jsonl").open("w") as file:
            file.writelines(f"{json.dumps(request)}\n" for request in requests)
        return self.run("generate", *self.model(model), "--input", path, *options, status=status)

    @contextmanager
    def server(self, *options: str) -> Iterator[tuple[int, int]]:
        """The port and the process id of a server that is ready."""
        command = [self.rankwise, "serve", "--port", "0", *options]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                ready = (re.search(r"ready at .*:(\d+)", line) for line in process.stderr or [])
                yield int(next(filter(None, ready))[1]), process.pid
            finally:
                process.terminate()

    def http(
        self, bodies: Iterable[Json], *options: str, clients: int = CLIENTS, path: str = "", model: str | None = None
    ) -> Cost:
        with self.server(*self.model(model), *options) as (port, pid):
            started = time.perf_counter()
            asyncio.run(post_all(port, path or "/v1/completions", iter(bodies), clients))
            seconds, status = time.perf_counter() - started, Path(f"/proc/{pid}/status").read_text()
        return seconds, 1024 * int(status.split("VmHWM:")[1].split()[0])

    def streams(self, count: int) -> Cost:
        bodies = (body | {"max_tokens": 200, "ignore_eos": True, "stream": True} for body in short_requests(count))
        return self.http(bodies, "--max-num-seqs", str(count), clients=count)

    def hostfile(self, hosts: int) -> Cost:
        (path := self.work / "hosts").write_text("".join(f"gpu{host}.example slots=8\n" for host in range(hosts)))
        return self.run("launch", "--dry-run", "--hostfile", path, "--", "true")

    def write_logs(self, megabytes: int) -> Cost:
        """Each rank prints 25 MB, which its two files still hold."""
        shutil.rmtree(self.work / "logs", ignore_errors=True)
        printer = ["sh", "-c", "seq --format 'step %0244.0f' 100000"]
        return self.run("launch", "-n", str(megabytes // 25), "--log-dir", self.work / "logs", "--", *printer)

    def read_logs(self, megabytes: int) -> Cost:
        self.write_logs(megabytes)
        return self.run("logs", self.work / "logs")

    def jobs(self) -> dict[str, tuple[int, Callable[[int], Cost]]]:
        """Each job's usual size, and how to run it."""
        return {
            "file-lines": (100_000, lambda n: self.file(short_requests(n))),
            "http-requests": (5_000, lambda n: self.http(short_requests(n))),
            "http-streams": (100, self.streams),
            "file-prompt-chars": (100_000, lambda n: self.file([{"prompt": text_of(n)}], model=REAL, status=3)),
            "http-prompt-chars": (100_000, lambda n: self.http([{"prompt": text_of(n)}], path="/tokenize", model=REAL)),
            "file-answer-tokens": (4_000, lambda n: self.file([long_answer(n)])),
            "http-answer-tokens": (4_000, lambda n: self.http([long_answer(n) | {"stream": True}])),
            "file-cached-prompts": (2_000, lambda n: self.file(distinct_prompts(n), *cache_for_a_quarter(n))),
            "http-cached-prompts": (2_000, lambda n: self.http(distinct_prompts(n), *cache_for_a_quarter(n))),
            "hostfile-hosts": (1_000, self.hostfile),
            "write-logs-mb": (100, self.write_logs),
            "read-logs-mb": (100, self.read_logs),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="run only the jobs whose names contain this")
    parser.add_argument("--rankwise", default="target/release/rankwise", help="the binary")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        for name, (usual, job) in Bench(args.rankwise, Path(work)).jobs().items():
            if args.match in name:
                costs = {size: job(size) for size in (usual, 10 * usual)}
                cells = (f"{size:9,}: {time:7.3f} s {peak / 1e6:4.0f} MB" for size, (time, peak) in costs.items())
                print(f"{name:20}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
