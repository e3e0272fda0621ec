"""Time LMDeploy's TurboMind engine on the GPU workloads of `rankwise bench engine`, with token ids in and out."""

import argparse
import asyncio
import itertools
import logging
import os
import random
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

MAX_SEQUENCES = 256
SAMPLED = {"top_k": 50, "top_p": 0.9, "temperature": 0.8, "random_seed": 1}


@dataclass
class Workload:
    """Requests of one size. With one output token the figure is a latency, and otherwise a rate."""

    requests: int
    prompt: int
    output: int
    runs: int
    sampling: dict[str, Any] = field(default_factory=lambda: {"top_k": 1})


WORKLOADS = {
    "single": Workload(1, 128, 512, 3),
    "single-sampled": Workload(1, 128, 512, 3, SAMPLED),
    "single-long": Workload(1, 8192, 256, 1),
    "batch-8": Workload(8, 128, 256, 3, SAMPLED),
    "batch-64": Workload(64, 128, 256, 3, SAMPLED),
    "short": Workload(1024, 128, 128, 1, SAMPLED),
    "long": Workload(256, 1000, 500, 1, SAMPLED),
} | {f"first-token-{length}": Workload(1, length, 1, 5) for length in (128, 2048, 8192)}


class Peer:
    """The engine. Its imports count towards `ready`, so they happen here."""

    def __init__(self, checkpoint: str) -> None:
        # Otherwise it logs several lines for each request, which slows it.
        os.environ["TM_LOG_LEVEL"] = "ERROR"
        logging.disable(logging.INFO)
        from lmdeploy import messages, turbomind

        config = messages.TurbomindEngineConfig(dtype="bfloat16", max_batch_size=MAX_SEQUENCES, session_len=32768)
        self.engine = turbomind.TurboMind(checkpoint, engine_config=config)
        self.options = messages.GenerationConfig
        self.sessions = itertools.count()

    async def serve(self, queue: list[list[int]], workload: Workload) -> None:
        """Answer prompts one after another until none is left."""
        client = self.engine.create_instance()
        while queue:
            options = self.options(max_new_tokens=workload.output, ignore_eos=True, **workload.sampling)
            missing = workload.output
            async for piece in client.async_stream_infer(next(self.sessions), queue.pop(), gen_config=options):
                missing -= len(piece.token_ids)
            if missing:
                raise RuntimeError(f"an answer lacks {missing} tokens")

    async def seconds(self, workload: Workload) -> float:
        queue = [random.choices(range(3, 30000), k=workload.prompt) for _ in range(workload.requests)]
        started = time.perf_counter()
        await asyncio.gather(*[self.serve(queue, workload) for _ in range(min(workload.requests, MAX_SEQUENCES))])
        return time.perf_counter() - started


async def measure(peer: Peer) -> None:
    await peer.seconds(Workload(MAX_SEQUENCES, 128, 8, 1, SAMPLED))
    for name, workload in WORKLOADS.items():
        seconds = statistics.median([await peer.seconds(workload) for _ in range(workload.runs)])
        if workload.output == 1:
            print(f"{name:17} {seconds * 1e3:10.3f} ms", flush=True)
        else:
            print(f"{name:17} {workload.requests * workload.output / seconds:10.3f} tokens/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a model's folder")
    checkpoint = parser.parse_args().checkpoint
    started = time.perf_counter()
    peer = Peer(checkpoint)
    print(f"{'ready':17} {time.perf_counter() - started:10.3f} s", flush=True)
    asyncio.run(measure(peer))
    peer.engine.close()


if __name__ == "__main__":
    main()
