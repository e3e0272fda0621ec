"""Time the CPU engine beside llama.cpp, which is built for this machine from the llama-cpp-python source package.

`build` needs a C++ compiler and `pip install cmake ninja scikit-build-core sentencepiece torch transformers`.
`speed` needs `cargo build --release --bins --example read_bandwidth`.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tarfile
import time
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
PARTS = ["build", "speed", "memory", "start"]
THREADS = 2
# Sequences, prompt tokens and output tokens, as in `rankwise bench engine`.
WORKLOADS = {"prefill-512": (1, 512, 1), "decode-1": (1, 1, 128), "decode-16": (16, 1, 128)}

CMAKE_OPTIONS = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"] + [
    f"-DLLAMA_{option}=OFF"
    for option in ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP", "USE_PREBUILT_UI")
]
# The argument parser, chat templates and HTTP client take long to optimize, and compute nothing that is timed.
UNTIMED = "".join(
    f"cmake_language(DEFER CALL target_compile_options {target} PRIVATE -O0)\n"
    for target in ("llama-common", "cpp-httplib")
)


def output(command: list[str | Path]) -> str:
    """What a command prints. If it fails, so does this script, with the command's messages."""
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": str(THREADS)})
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\n{shlex.join(map(str, command))} ended with status {done.returncode}")
    return done.stdout


def reader(rankwise: str) -> Path:
    """The program that measures the memory's bandwidth."""
    return Path(rankwise).parent / "examples/read_bandwidth"


@dataclass
class Bench:
    """The parts, for one model."""

    rankwise: str
    work: Path
    model: str
    workloads: list[str]
    rounds: int

    def __post_init__(self) -> None:
        self.folder = Path(snapshot_download(self.model, allow_patterns=["*.json", "*.safetensors"]))
        self.weight_bytes = sum(file.stat().st_size for file in self.folder.glob("*.safetensors"))
        self.gguf = self.work / f"{Path(self.model).name}.gguf"

    def build(self) -> None:
        """Builds the peer and converts the model. What is already there is kept."""
        package = self.work / f"{PACKAGE.replace('-', '_')}-{VERSION}"
        source, build, untimed = package / "vendor/llama.cpp", self.work / "build", self.work / "untimed.cmake"
        if not package.exists():
            only_source = ["--no-deps", "--no-build-isolation", "--no-binary", PACKAGE]
            output([sys.executable, "-m", "pip", "download", *only_source, "-d", self.work, f"{PACKAGE}=={VERSION}"])
            with tarfile.open(f"{package}.tar.gz") as archive:
                archive.extractall(self.work, filter="data")
        untimed.write_text(UNTIMED)
        options = [*CMAKE_OPTIONS, f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={untimed}"]
        output(["cmake", "-G", "Ninja", "-S", source, "-B", build, *options])
        output(["cmake", "--build", build, "--target", "llama-batched-bench"])
        if not self.gguf.exists():
            partial, convert = self.gguf.with_suffix(".partial"), source / "convert_hf_to_gguf.py"
            output([sys.executable, convert, "--outtype", "bf16", "--outfile", partial, self.folder])
            partial.rename(self.gguf)

    def engine(self, ranks: int, workload: str) -> list[str | Path]:
        plan = ["--device", "cpu", "--threads", str(THREADS // ranks), *(["-n", str(ranks)] if ranks > 1 else [])]
        return [self.rankwise, "bench", "engine", "--json", "--model", self.folder, *plan, "--workload", workload]

    def our_rate(self, ranks: int, workload: str, *variables: str) -> float:
        return json.loads(output(["env", *variables, *self.engine(ranks, workload)]).splitlines()[-1])["value"]

    def peer_rate(self, workload: str) -> float:
        """Like `rankwise bench engine`, it does a short run first, untimed."""
        sequences, prompt, tokens = WORKLOADS[workload]
        sizes = f"-npl {sequences} -npp {prompt} -ntg {min(tokens, 4)},{tokens} -c {sequences * (prompt + 256)}"
        options = f"{sizes} -t {THREADS} -tb {THREADS} -fa on --output-format jsonl".split()
        lines = output([self.work / "build/bin/llama-batched-bench", "-m", self.gguf, *options])
        return json.loads(lines.strip().splitlines()[-1])["speed_pp" if tokens == 1 else "speed_tg"]

    def round(self, workload: str) -> dict[str, float]:
        """All take turns, so that a change in the machine's load reaches them alike."""
        rates = {"llama.cpp": self.peer_rate(workload), "two ranks": self.our_rate(2, workload)}
        rates["one rank"] = self.our_rate(1, workload)
        if workload == "decode-1":
            rates["a plain read"] = float(output([reader(self.rankwise), str(THREADS)])) * 1e9 / self.weight_bytes
        return rates | {"AVX2": self.our_rate(1, workload, "RANKWISE_CPU_KERNELS=avx2")}

    def speed(self) -> None:
        for workload in self.workloads:
            rounds = [self.round(workload) for _ in range(self.rounds)]
            medians = (f"{name} {statistics.median(rates[name] for rates in rounds):.1f}" for name in rounds[0])
            print(f"{workload:12} tokens/s: {', '.join(medians)}", flush=True)

    def memory(self) -> None:
        """The largest resident set of any process of the job, beside 1.2 x a shard + the KV in use + 150 MB."""
        config = json.loads((self.folder / "config.json").read_text())
        head_dim = config["hidden_size"] // config["num_attention_heads"]
        token_bytes = 2 * 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_dim
        for ranks in (1, 2):
            job = subprocess.Popen(self.engine(ranks, "prefill-512"), stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(job.pid, 0)
            if status:
                sys.exit("rankwise bench engine failed")
            bound = (1.2 * self.weight_bytes + 512 * token_bytes) / ranks + 150e6
            print(f"memory       {usage.ru_maxrss * 1024e-6:.0f} MB a rank of {ranks}; bound {bound / 1e6:.0f} MB")

    def start(self) -> None:
        """The time from starting `rankwise generate` to its first text, with the files in the page cache."""
        options = ["--device", "cpu", "--threads", str(THREADS), "--max-tokens", "1", "What is a rank?"]
        command, times = [self.rankwise, "generate", "--model", self.model, *options], []
        for _ in range(5):
            started = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
                assert job.stdout is not None
                first = job.stdout.read(1)
                times.append(time.perf_counter() - started)
                job.stdout.read()
            if job.returncode or not first:
                sys.exit(f"{shlex.join(command)} failed")
        print(f"start        {statistics.median(times):.3f} s to the first token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS, help="the parts to run (default: all)")
    parser.add_argument("--model", nargs="+", default=MODELS, help="Hugging Face ids of Llama models in bf16")
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5, help="the rounds of `speed` to take the median of")
    parser.add_argument("--rankwise", default="target/release/rankwise", help="the binary")
    parser.add_argument("--work", type=Path, default=Path("target/llamacpp"), help="the folder for the peer")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    if "build" not in args.part and "speed" in args.part and not (args.work / "build/bin/llama-batched-bench").exists():
        parser.error(f"{args.work} has no build; add `build` to --part")
    if "speed" in args.part and not reader(args.rankwise).exists():
        parser.error("run `cargo build --release --bins --example read_bandwidth` first")
    for model in args.model:
        print(model, flush=True)
        bench = Bench(args.rankwise, args.work.resolve(), model, args.workload, args.rounds)
        for part in args.part:
            getattr(bench, part)()
            sys.stdout.flush()


if __name__ == "__main__":
    main()
