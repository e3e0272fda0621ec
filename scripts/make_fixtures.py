"""Regenerate the models and expected values under tests/fixtures, with transformers in float32 as the reference."""

import argparse
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from make_checkpoint import SMOLLM2, model_class, write_json, write_tensors, write_tokenizer
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.utils import logging

Json = dict[str, Any]

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
DEVIATION = 0.2
# One token; then more than a CPU page, a GPU page or prefill chunk, and the longest window.
PROMPT_LENGTHS = [1, 17, 70, 200]
OBSERVED_TOKENS = 20
NEW_TOKENS = 12
ALTERNATIVES = 5
# Tests allow an error of 1e-3. These are the least gaps, in log-probability, that a fixture may have.
GREEDY_MARGIN = 0.02
ALTERNATIVE_MARGIN = 1e-3
ABLATION_MARGIN = 0.1


@dataclass
class Tiny:
    """A random checkpoint: its config.json, and how its tensors are stored."""

    config: Json
    # What a tied model's file holds as lm_head.weight.
    tied_head: Literal["nothing", "copy", "other"] = "nothing"
    files: int = 1


def config_of(family: str, *, hidden: int, mlp: int, heads: tuple[int, int], vocab: int, **options: Any) -> Json:
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": 2,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "max_position_embeddings": 512,
        "bos_token_id": 0,
        "eos_token_id": 2,
    } | options


def llama3(factor: float, trained: int) -> Json:
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": trained} | bands


def yarn(factor: float | None, trained: int, **options: Any) -> Json:
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained} | options


# fmt: off
TINY = {
    "llama-default": Tiny(config_of(
        "Llama", hidden=72, mlp=88, heads=(9, 3), vocab=277, head_dim=16, tie_word_embeddings=True,
        rms_norm_eps=1e-5, torch_dtype="bfloat16", rope_theta=1e5, rope_scaling=None)),
    "llama-linear": Tiny(config_of(
        "Llama", hidden=32, mlp=56, heads=(4, 4), vocab=263, head_dim=16, attention_bias=True, mlp_bias=True,
        torch_dtype="float32", rope_scaling={"type": "linear", "factor": 4.0})),
    "llama-llama3": Tiny(config_of(
        "Llama", hidden=32, mlp=128, heads=(4, 2), vocab=385, head_dim=64, tie_word_embeddings=True,
        dtype="bfloat16", rope_parameters=llama3(8.0, 64) | {"rope_theta": 5e5}), tied_head="copy", files=3),
    "mistral-window": Tiny(config_of(
        "Mistral", hidden=48, mlp=104, heads=(6, 2), vocab=301, head_dim=16, sliding_window=24,
        torch_dtype="float16", rope_theta=1e4)),
    "qwen2-window": Tiny(config_of(
        "Qwen2", hidden=64, mlp=64, heads=(4, 1), vocab=269, num_hidden_layers=3, tie_word_embeddings=True,
        use_sliding_window=True, sliding_window=100, max_window_layers=1, torch_dtype="bfloat16", rope_theta=1e6)),
    "qwen2-yarn": Tiny(config_of(
        "Qwen2", hidden=64, mlp=72, heads=(4, 2), vocab=263, tie_word_embeddings=True, use_sliding_window=False,
        sliding_window=24, max_window_layers=0, torch_dtype="bfloat16", rope_scaling=yarn(4.0, 128)),
        tied_head="other"),
    "qwen3-default": Tiny(config_of(
        "Qwen3", hidden=40, mlp=96, heads=(6, 3), vocab=331, head_dim=32, tie_word_embeddings=True,
        dtype="bfloat16", rope_parameters={"rope_type": "default", "rope_theta": 1e6})),
    "qwen3-yarn": Tiny(config_of(
        "Qwen3", hidden=32, mlp=80, heads=(8, 1), vocab=289, head_dim=32, attention_bias=True,
        use_sliding_window=True, sliding_window=24, layer_types=["sliding_attention", "full_attention"],
        dtype="float16", rope_parameters=yarn(8.0, 64, rope_theta=5e4, beta_fast=8.0, beta_slow=2.0, mscale=1.5,
                                              mscale_all_dim=0.5, truncate=False))),
}
# fmt: on

ROPES: list[Json] = [
    {"rope_theta": 1e6},
    {"rope_theta": 1e5, "factor": 3.0, "rope_type": "linear"},
    llama3(8.0, 8192) | {"rope_theta": 5e5},
    llama3(32.0, 8192) | {"rope_theta": 5e5},
    yarn(4.0, 32768, rope_theta=1e6),
    yarn(None, 8192, beta_fast=16.0, beta_slow=2.0, truncate=False),
    yarn(40.0, 4096, mscale=1.0, mscale_all_dim=0.707),
    yarn(2.5, 4096, attention_factor=1.25, mscale=0.0, beta_fast=0.0),
]

SMOLLM2_NEW_TOKENS = 15
SMOLLM2_QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    (
        "Summarize this passage in one sentence.\n\nThe lighthouse stood on a reef two miles from the harbour. Its "
        "keeper rowed out every Monday with oil, bread and letters, and stayed until the weather let him return. In "
        "the winter of 1884 a storm kept him there for 23 days. He burned the furniture to keep warm, caught rain in "
        "a barrel, and wound the clockwork of the lamp every four hours, so that the light never failed. When the "
        "sea calmed, the fishermen found him asleep on the stairs. They had counted eleven ships that passed the "
        "reef safely during the storm, and the town voted to build him a stone cottage, to hire a second keeper, and "
        "to lay a telegraph cable to the shore."
    ),
]


def write_lines(path: Path, values: list[Json]) -> None:
    path.write_text("".join(json.dumps(value, separators=(",", ":")) + "\n" for value in values))


def write_weights(folder: Path, tiny: Tiny) -> None:
    config = AutoConfig.from_pretrained(folder)
    dtype = config.dtype
    tensors = {}
    for name, tensor in model_class(config).from_config(config).state_dict().items():
        mean = 1.0 if "norm" in name and name.endswith("weight") else 0.0
        tensors[name] = torch.normal(mean, DEVIATION, tensor.shape).to(dtype)
    if config.tie_word_embeddings and tiny.tied_head == "nothing":
        del tensors["lm_head.weight"]
    elif tiny.tied_head == "copy":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    write_tensors(folder, tensors, tiny.files)


def load(model: Path | str, **changes: Any) -> Any:
    kind = model_class(AutoConfig.from_pretrained(model))
    return kind.from_pretrained(model, dtype=torch.float32, attn_implementation="eager", **changes)


def greedy(model: Any, prompt: list[int], count: int) -> torch.Tensor:
    """Return the log-probabilities, [count, vocab], at each step of greedy decoding."""
    rows = []
    tokens, cache = torch.tensor([prompt]), None
    for _ in range(count):
        output = model(tokens, past_key_values=cache, logits_to_keep=1)
        rows.append(output.logits[0, -1].log_softmax(-1))
        tokens, cache = rows[-1].argmax().view(1, 1), output.past_key_values
    return torch.stack(rows)


def has_no_near_tie(logprobs: torch.Tensor) -> bool:
    gaps = -logprobs.topk(ALTERNATIVES + 1).values.diff()
    return bool(gaps[:, 0].min() > GREEDY_MARGIN and gaps.min() > ALTERNATIVE_MARGIN)


def draw_cases(model: Any) -> list[tuple[list[int], torch.Tensor]]:
    """Return a random prompt of each length, with the log-probabilities of its greedy answer."""
    cases = []
    for length in PROMPT_LENGTHS:
        prompts = torch.randint(model.config.vocab_size, (100, length)).tolist()
        tries = ((prompt, greedy(model, prompt, NEW_TOKENS)) for prompt in prompts)
        cases.append(next(case for case in tries if has_no_near_tie(case[1])))
    return cases


def expected_answer(logprobs: torch.Tensor) -> Json:
    values, ids = logprobs.topk(ALTERNATIVES)
    top = [
        [[token, round(value, 6)] for token, value in zip(*row, strict=True)]
        for row in zip(ids.tolist(), values.tolist(), strict=True)
    ]
    return {"token_ids": ids[:, 0].tolist(), "logprobs": [row[0][1] for row in top], "top_logprobs": top}


def write_cases(folder: Path, cases: list[tuple[list[int], torch.Tensor]]) -> None:
    requests = []
    for prompt, logprobs in cases:
        assert has_no_near_tie(logprobs), f"{folder.name}: a near-tie after the prompt of {len(prompt)} tokens"
        options = {"max_tokens": len(logprobs), "temperature": 0, "ignore_eos": True, "logprobs": ALTERNATIVES}
        requests.append({"prompt": prompt} | options)
    write_lines(folder / "requests.jsonl", requests)
    write_lines(folder / "expected.jsonl", [expected_answer(logprobs) for _, logprobs in cases])


def write_prompt(folder: Path, model: Any) -> None:
    """Save a random prompt with all its hidden states, and the log-probability of each token but the first."""
    tokens = torch.randint(model.config.vocab_size, (1, OBSERVED_TOKENS))
    output = model(tokens, output_hidden_states=True)
    logprobs = output.logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])
    tensors = {"tokens": tokens.float(), "hidden_states": torch.cat(output.hidden_states), "logprobs": logprobs}
    save_file(tensors, folder / "prompt.bin")


def ablations(folder: Path) -> dict[str, Any]:
    """Return the model once without each feature that it has, as a faulty implementation would run it."""
    config = AutoConfig.from_pretrained(folder)
    faulty = {}
    if config.rope_parameters["rope_type"] != "default":
        plain = {"rope_type": "default", "rope_theta": config.rope_parameters["rope_theta"]}
        faulty["rope scaling"] = load(folder, rope_parameters=plain)
    if window := getattr(config, "sliding_window", None):
        faulty["window"] = load(folder, sliding_window=config.max_position_embeddings)
        faulty["window's exact edge"] = load(folder, sliding_window=window + 1)
    names = [name for name, _ in load(folder).named_parameters()]
    for bias in sorted({name.split(".", 3)[-1] for name in names if name.endswith(".bias")}):
        model = faulty[bias] = load(folder)
        for layer in model.model.layers:
            layer.get_parameter(bias).zero_()
    for norm in ["q_norm", "k_norm"]:
        if any(norm in name for name in names):
            model = faulty[norm] = load(folder)
            for layer in model.model.layers:
                setattr(layer.self_attn, norm, torch.nn.Identity())
    return faulty


def largest_error(model: Any, cases: list[tuple[list[int], torch.Tensor]]) -> float:
    """Return how far `model` is from the log-probabilities that a test compares."""
    errors = []
    for prompt, logprobs in cases:
        values, ids = logprobs.topk(ALTERNATIVES)
        logits = model(torch.tensor([prompt + ids[:-1, 0].tolist()]), logits_to_keep=len(ids)).logits[0]
        errors.append(float((logits.log_softmax(-1).gather(1, ids) - values).abs().max()))
    return max(errors)


def make_tiny(name: str, tiny: Tiny, seed: int) -> None:
    folder = FIXTURES / "models" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    torch.manual_seed(seed)
    write_json(folder / "config.json", tiny.config)
    write_tokenizer(folder, tiny.config["vocab_size"])
    write_weights(folder, tiny)

    model = load(folder)
    cases = draw_cases(model)
    write_cases(folder, cases)
    if model.config.num_hidden_layers > 2:
        write_prompt(folder, model)

    assert largest_error(model, cases) < 1e-4, f"{name}: decoding with and without the cache disagree"
    errors = {feature: largest_error(faulty, cases) for feature, faulty in ablations(folder).items()}
    print(name, *(f"\n  error without the {feature}: {error:.3f}" for feature, error in errors.items()))
    assert all(error > ABLATION_MARGIN for error in errors.values()), f"{name} would let a missing feature pass"


def make_models() -> None:
    for seed, (name, tiny) in enumerate(TINY.items()):
        make_tiny(name, tiny, seed)


def make_ropes() -> None:
    lines = []
    for parameters in ROPES:
        for head_dim in [64, 80, 128]:
            config: Json = {"model_type": "llama", "head_dim": head_dim, "max_position_embeddings": 131072}
            rope = LlamaRotaryEmbedding(AutoConfig.for_model(**config, rope_parameters=dict(parameters)))
            # Nine digits identify a float32.
            frequencies = [float(f"{frequency:.9g}") for frequency in rope.inv_freq.tolist()]
            config["rope_parameters"] = parameters
            lines.append({"config": config, "scale": rope.attention_scaling, "frequencies": frequencies})
    write_lines(FIXTURES / "ropes.jsonl", lines)


def make_smollm2() -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM2)
    model = load(SMOLLM2)
    chats = [[{"role": "user", "content": question}] for question in SMOLLM2_QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    prompts.append(tokenizer.encode("The capital of France is"))
    folder = FIXTURES / "smollm2"
    folder.mkdir(parents=True, exist_ok=True)
    write_cases(folder, [(prompt, greedy(model, prompt, SMOLLM2_NEW_TOKENS)) for prompt in prompts])


def prepare_torch() -> None:
    logging.disable_progress_bar()
    # Some fixtures are odd on purpose, and transformers warns of each.
    logging.set_verbosity_error()
    torch.set_grad_enabled(False)
    # One thread sums in one order, whatever the machine's core count.
    torch.set_num_threads(1)


def main() -> None:
    makers = {"models": make_models, "ropes": make_ropes, "smollm2": make_smollm2}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=makers, help="regenerate one group")
    only = parser.parse_args().only
    prepare_torch()
    for make in [makers[only]] if only else makers.values():
        make()


if __name__ == "__main__":
    main()
