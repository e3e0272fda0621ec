"""Time the first token after a picture beside transformers, or measure what pruning does to time and answers.

A time runs from a request's PNG file to its first token. Each timed request has a text of its own before the picture,
so the context cache never serves it.
"""

import argparse
import base64
import io
import itertools
import json
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from make_checkpoint import SMOLVLM
from pictures import chat, data_url, draw
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.utils import logging

Messages = list[dict[str, Any]]
Ask = Callable[[Messages, int], dict[str, Any]]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
QUESTIONS = {
    "colour": "What colour is the shape? Answer briefly.",
    "shape": "What shape is shown? Answer briefly.",
    "word": "What word is written? Answer briefly.",
}
SERIAL = itertools.count()


@contextmanager
def rankwise(args: argparse.Namespace, *options: str) -> Iterator[Ask]:
    """Start Rankwise, and give a function that has it answer one request."""
    command = [args.rankwise, "generate", "--model", args.model, "--device", DEVICE, "--dtype", args.dtype]
    command += ["--gpu-memory-utilization", "0.2", "--input", "-", *options, *shlex.split(args.options)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(messages: Messages, tokens: int) -> dict[str, Any]:
            assert process.stdin and process.stdout
            request = {"messages": messages, "max_tokens": tokens, "temperature": 0}
            print(json.dumps(request), file=process.stdin, flush=True)
            result = json.loads(process.stdout.readline() or '{"error": "it has exited"}')
            if "error" in result:
                raise SystemExit(f"Rankwise failed: {result['error']}")
            return result

        yield ask


def transformers(args: argparse.Namespace) -> Ask:
    """Load the model with transformers' defaults, and return a function that has it answer one request."""
    processor = AutoProcessor.from_pretrained(args.model)
    model: Any = AutoModelForImageTextToText.from_pretrained(args.model, dtype=DTYPES[args.peer_dtype or args.dtype])
    model.to(DEVICE)

    def ask(messages: Messages, tokens: int) -> dict[str, Any]:
        parts = messages[0]["content"]
        files = [base64.b64decode(part["image_url"]["url"].split(",")[1]) for part in parts if "image_url" in part]
        content = [{"type": "image"} if "image_url" in part else part for part in parts]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        pictures = [Image.open(io.BytesIO(file)) for file in files] or None
        inputs = processor(text=text, images=pictures, add_special_tokens=False, return_tensors="pt").to(DEVICE)
        output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0].tolist()
        return {"prompt_tokens": inputs.input_ids.shape[1], "token_ids": output[inputs.input_ids.shape[1] :]}

    return ask


def timed_request(args: argparse.Namespace, seed: int) -> Messages:
    messages = chat([data_url(draw(args.width, args.height, seed).picture)], "What is this?")
    messages[0]["content"].insert(0, {"type": "text", "text": f"{next(SERIAL):03}"})
    return messages


def first_token(ask: Ask, messages: Messages) -> tuple[float, dict[str, Any]]:
    start = time.perf_counter()
    result = ask(messages, 1)
    return 1000 * (time.perf_counter() - start), result


def warm_up(ask: Ask, args: argparse.Namespace) -> None:
    """Have weights paged in, and on a GPU, kernels chosen for the shapes that will be timed."""
    ask(timed_request(args, -1_000) if DEVICE == "cuda" else chat([], "Hello"), 1)


def summary(times: list[float]) -> str:
    return f"{statistics.median(times):9,.1f} ms ({min(times):,.1f} to {max(times):,.1f})"


def compare(args: argparse.Namespace) -> None:
    with rankwise(args) as ours:
        engines = {"rankwise": ours, "transformers": transformers(args)}
        times: dict[str, list[float]] = {name: [] for name in engines}
        for ask in engines.values():
            warm_up(ask, args)
        for seed in range(args.pictures):
            messages = timed_request(args, seed)
            for name, ask in engines.items():
                elapsed, result = first_token(ask, messages)
                times[name].append(elapsed)
                print(f"{name:12} {elapsed:9,.1f} ms: {result['prompt_tokens']} tokens, then {result['token_ids']}")
    print(*(f"{name:12} {summary(own)}" for name, own in times.items()), sep="\n")
    print(f"ratio {statistics.median(times['rankwise']) / statistics.median(times['transformers']):.2f}")


def time_pruning(args: argparse.Namespace) -> None:
    for ratio in args.ratios:
        with rankwise(args, "--prune-visual", str(ratio)) as ask:
            warm_up(ask, args)
            # The second time, the encoder's output is cached.
            new, seen = (
                [first_token(ask, timed_request(args, seed))[0] for seed in range(args.pictures)] for _ in "12"
            )
        print(f"ratio {ratio:4}: a new picture {summary(new)}; one seen before {summary(seen)}", flush=True)


def score_pruning(args: argparse.Namespace) -> None:
    scenes = [draw(args.width, args.height, seed) for seed in range(args.pictures)]
    cases = [(scene, kind) for scene in scenes for kind in QUESTIONS]
    first: list[str] = []
    for ratio in args.ratios:
        with rankwise(args, "--prune-visual", str(ratio)) as ask:
            answers = [ask(chat([data_url(scene.picture)], QUESTIONS[kind]), 12)["text"] for scene, kind in cases]
        first = first or answers
        right = [
            kind
            for (scene, kind), answer in zip(cases, answers, strict=True)
            if getattr(scene, kind).lower() in answer.lower()
        ]
        scores = ", ".join(f"{kind} {right.count(kind)}/{len(scenes)}" for kind in QUESTIONS)
        same = sum(ours == theirs for ours, theirs in zip(answers, first, strict=True))
        print(f"ratio {ratio:4}: right: {scores}; the same as at {args.ratios[0]}: {same}/{len(cases)}", flush=True)


def main() -> None:
    modes = {"first-token": compare, "pruned-time": time_pruning, "pruned-answers": score_pruning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--rankwise", required=True, metavar="BINARY")
    parser.add_argument("--model", default=SMOLVLM, help="a folder or a Hugging Face id")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--peer-dtype", choices=DTYPES, help="another type for transformers")
    parser.add_argument("--options", default="", help='more options for Rankwise, as --options="-n 2"')
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--height", type=int, default=768)
    parser.add_argument("--pictures", type=int, default=5)
    parser.add_argument("--ratios", type=float, nargs="+", default=[0, 0.25, 0.5])
    args = parser.parse_args()
    logging.disable_progress_bar()
    modes[args.mode](args)


if __name__ == "__main__":
    main()
