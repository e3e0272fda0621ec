"""Check that Rankwise's log-probabilities are within twice the error of transformers' own 16-bit ones.

Both are measured against transformers in float32, on the tokens that Rankwise generated.
"""

import argparse
import json
import random
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from make_checkpoint import model_class
from transformers import AutoConfig, AutoProcessor
from transformers.utils import logging

PROMPT_LENGTHS = [1, 7, 33, 64, 129, 500, 1100, 2100]
# For a vision-language model, the sizes of the pictures in each further prompt.
PICTURE_SIZES = [[(1200, 280)], [(300, 800)], [(12, 9)], [(900, 200), (150, 700)]]
ALTERNATIVES = 20
MAX_RATIO = 2.0
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(eq=False)
class Prompt:
    """One prompt, as fields of a request and as transformers takes it."""

    fields: dict[str, Any]
    tokens: list[int]
    pixels: torch.Tensor | None = None


@dataclass
class Answer:
    """What Rankwise generated for one prompt."""

    prompt: Prompt
    tokens: list[int]
    # At each position, the log-probabilities of the token picked and of the alternatives.
    reported: list[dict[int, float]]


@dataclass
class Run:
    """One call of Rankwise."""

    arguments: str
    answers: list[Answer]


def make_prompts(folder: Path, lengths: list[int], new_tokens: int) -> list[Prompt]:
    config = AutoConfig.from_pretrained(folder)
    text, image_token = config.get_text_config(), getattr(config, "image_token_id", None)
    generator = random.Random(0)
    room = text.max_position_embeddings - new_tokens
    words = [token for token in range(text.vocab_size) if token != image_token]
    drawn = (generator.choices(words, k=min(length, room)) for length in lengths)
    prompts = [Prompt({"prompt": tokens}, tokens) for tokens in drawn]
    return prompts if image_token is None else prompts + make_picture_prompts(folder, image_token)


def make_picture_prompts(folder: Path, image_token: int) -> list[Prompt]:
    # Text models are checked without Pillow.
    from pictures import chat, data_url, draw, model_inputs

    processor, question = AutoProcessor.from_pretrained(folder), "What is this?"
    prompts = []
    for seed, sizes in enumerate(PICTURE_SIZES):
        pictures = [draw(*size, seed).picture for size in sizes]
        inputs = model_inputs(processor, pictures, question)
        # Fed an image token from the answer, transformers would look for another picture.
        fields = {"messages": chat(list(map(data_url, pictures)), question), "logit_bias": {image_token: -100}}
        prompts.append(Prompt(fields, inputs.input_ids[0].tolist(), inputs.pixel_values))
    return prompts


def parse_answer(prompt: Prompt, line: dict[str, Any], new_tokens: int) -> Answer:
    if "error" in line:
        raise ValueError(f"request {line['index']} was refused: {line['error']}")
    if line["prompt_tokens"] != len(prompt.tokens):
        raise ValueError(f"request {line['index']} has {line['prompt_tokens']} tokens, not {len(prompt.tokens)}")
    positions = line["logprobs"]
    if [position["token_id"] for position in positions] != line["token_ids"] or len(positions) != new_tokens:
        raise ValueError(f"request {line['index']} lacks tokens or their log-probabilities")
    reported = [{entry["token_id"]: float(entry["logprob"]) for entry in [*at["top"], at]} for at in positions]
    if any(len(at) < ALTERNATIVES for at in reported):
        raise ValueError(f"request {line['index']} has fewer than {ALTERNATIVES} distinct alternatives")
    return Answer(prompt, line["token_ids"], reported)


def generate(folder: Path, prompts: list[Prompt], arguments: str, args: argparse.Namespace) -> Run:
    options = {"max_tokens": args.new_tokens, "temperature": 0, "ignore_eos": True, "repetition_penalty": 1}
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as requests:
        for prompt in prompts:
            is_chat = "messages" in prompt.fields
            logprobs = {"logprobs": True, "top_logprobs": ALTERNATIVES} if is_chat else {"logprobs": ALTERNATIVES}
            print(json.dumps(prompt.fields | options | logprobs), file=requests, flush=True)
        command = [args.rankwise, "generate", "--model", str(folder), "--input", requests.name, *shlex.split(arguments)]
        output = subprocess.run(command, stdout=subprocess.PIPE, timeout=args.timeout, check=True).stdout
    lines = zip(prompts, map(json.loads, output.splitlines()), strict=True)
    return Run(arguments, [parse_answer(prompt, line, args.new_tokens) for prompt, line in lines])


class Reference:
    """A model in transformers, loaded once and run in any type."""

    def __init__(self, folder: Path) -> None:
        model: Any = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder)
        self.model = model.to(DEVICE)
        self.stored = [parameter.data for parameter in self.model.parameters()]
        self.stored_dtype = self.model.dtype
        self.known: dict[tuple[torch.dtype, Prompt, tuple[int, ...]], torch.Tensor] = {}

    def logprobs(self, answer: Answer, dtype: torch.dtype) -> torch.Tensor:
        """Return the log-probabilities, [tokens, vocab], from which each token of the answer is picked."""
        fed = tuple(answer.prompt.tokens + answer.tokens[:-1])
        key = (dtype, answer.prompt, fed)
        if key not in self.known:
            if self.model.dtype != dtype:
                # Only the parameters: the rope's frequencies stay in float32, as they do in a model loaded in `dtype`.
                for parameter, stored in zip(self.model.parameters(), self.stored, strict=True):
                    parameter.data = stored.to(dtype)
            inputs = {"input_ids": torch.tensor([fed], device=DEVICE)}
            if answer.prompt.pixels is not None:
                inputs["pixel_values"] = answer.prompt.pixels.to(DEVICE)
            output = self.model(**inputs, logits_to_keep=len(answer.tokens), use_cache=False)
            self.known[key] = output.logits[0].float().log_softmax(-1).cpu()
        return self.known[key]

    def at_reported(self, run: Run, dtype: torch.dtype) -> torch.Tensor:
        """Return the log-probability of every token that the run reported, in its order."""
        rows = (zip(self.logprobs(answer, dtype), answer.reported, strict=True) for answer in run.answers)
        return torch.cat([row[list(reported)] for pairs in rows for row, reported in pairs])

    def shortfall(self, answer: Answer) -> float:
        """Return the most by which a token picked trails the float32 favourite."""
        exact = self.logprobs(answer, torch.float32)
        return float((exact.amax(-1) - exact[range(len(exact)), answer.tokens]).max())

    def narrow_dtype(self, run: Run) -> torch.dtype:
        """Return the 16-bit type to hold the run against: the one it asked for, or else the checkpoint's."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--dtype", default="auto")
        asked = parser.parse_known_args(shlex.split(run.arguments))[0].dtype
        is_f16 = asked == "f16" or (asked == "auto" and self.stored_dtype == torch.float16)
        return torch.float16 if is_f16 else torch.bfloat16


def judge(reference: Reference, run: Run) -> tuple[bool, str]:
    """Return whether the run passes, and its cells of the table."""
    exact = reference.at_reported(run, torch.float32)
    shortfall = max(map(reference.shortfall, run.answers))
    ours = torch.tensor([value for answer in run.answers for at in answer.reported for value in at.values()]) - exact
    dtype = reference.narrow_dtype(run)
    theirs = reference.at_reported(run, dtype) - exact

    rms = [error.square().mean().sqrt() for error in (ours, theirs)]
    worst = [error.abs().max() for error in (ours, theirs)]
    # Right values could belong to the wrong tokens. Two values within the limit swap places only if this close.
    picks_the_best = shortfall <= 2 * MAX_RATIO * worst[1]
    passed = bool(rms[0] <= MAX_RATIO * rms[1] and worst[0] <= MAX_RATIO * worst[1] and picks_the_best)
    cells = " ".join(f"{mine:9.5f} {other:9.5f} {mine / other:6.2f}" for mine, other in (rms, worst))
    return passed, f"{'f16' if dtype == torch.float16 else 'bf16':>5} {cells} {shortfall:9.5f}"


def agreement(first: Run, other: Run) -> str:
    """Compare two runs for as long as each pair of answers has the same tokens behind it."""
    differences = []
    same = 0
    for left, right in zip(first.answers, other.answers, strict=True):
        for position, (ours, theirs) in enumerate(zip(left.reported, right.reported, strict=True)):
            differences += [abs(ours[token] - theirs[token]) for token in ours.keys() & theirs.keys()]
            if left.tokens[position] != right.tokens[position]:
                break
            same += 1
    total = sum(len(answer.tokens) for answer in first.answers)
    largest = max(differences, default=float("nan"))
    return f"{same} of {total} tokens agree with the first run; log-probabilities differ by at most {largest:.5f}"


def report(folder: Path, runs: list[Run]) -> bool:
    reference = Reference(folder)
    print(f"\n{folder}\n{'':4}  type  rms ours    theirs  ratio  max ours    theirs  ratio shortfall  run")
    verdicts = []
    for run in runs:
        passed, cells = judge(reference, run)
        verdicts.append(passed)
        print(f"{'ok' if passed else 'FAIL':4} {cells}  {run.arguments or '(defaults)'}", flush=True)
        if run is not runs[0]:
            print(f"{'':6}{agreement(runs[0], run)}", flush=True)
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL_DIR")
    parser.add_argument("--rankwise", required=True, metavar="BINARY")
    parser.add_argument("--run", action="append", metavar="ARGS", help='a run with these options, as --run="-n 2"')
    parser.add_argument("--length", type=int, action="append", help=f"a prompt's length; by default {PROMPT_LENGTHS}")
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each run")
    args = parser.parse_args()

    # Every run comes before the first reference, so that PyTorch holds no GPU memory while Rankwise sizes its cache.
    passed = True
    runs: dict[Path, list[Run]] = {}
    for folder in args.models:
        prompts = make_prompts(folder, args.length or PROMPT_LENGTHS, args.new_tokens)
        for arguments in args.run or [""]:
            try:
                run = generate(folder, prompts, arguments, args)
            except (subprocess.SubprocessError, ValueError, TypeError) as error:
                print(f"FAIL {folder} {arguments}: {error}", flush=True)
                passed = False
            else:
                runs.setdefault(folder, []).append(run)

    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    # cuDNN's attention builds a plan for each new length, which takes longer than the check itself.
    torch.backends.cuda.enable_cudnn_sdp(False)
    for folder, finished in runs.items():
        passed &= report(folder, finished)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
