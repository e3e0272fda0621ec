"""Write checkpoints for hosts that cannot download a model: random ones of any shape, or a slice of a real one."""

import argparse
import itertools
import json
import math
import shutil
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import logging

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FILE_BYTES = 2 << 30
MATRIX_DEVIATION = 0.02
NORM_DEVIATION = 0.1

SPECIAL_TOKENS = ["<|begin|>", "<|turn|>", "<|end|>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
# A vision-language model's tokens follow the special ones, so its `image_token_id` is 3.
IMAGE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
PARTS = (
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)


def model_class(config: Any) -> Any:
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_tokenizer(folder: Path, vocab: int, *, images: bool = False) -> None:
    """Write a byte-level tokenizer of exactly `vocab` tokens: the special ones, the bytes, then runs of letters."""
    special = SPECIAL_TOKENS + (IMAGE_TOKENS if images else [])
    tokens = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    runs = (run for length in itertools.count(2) for run in itertools.product(string.ascii_lowercase, repeat=length))
    merges = [("".join(run[:-1]), run[-1]) for run in itertools.islice(runs, vocab - len(tokens))]
    tokens += [first + second for first, second in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    template = CHAT_TEMPLATE.replace("{{ message.content }}", PARTS) if images else CHAT_TEMPLATE
    settings = {"bos_token": SPECIAL_TOKENS[0], "eos_token": SPECIAL_TOKENS[2], "chat_template": template}
    if images:
        settings["tokenizer_class"] = "TokenizersBackend"
        # The processor looks for the template only here.
        (folder / "chat_template.jinja").write_text(settings.pop("chat_template"))
    write_json(folder / "tokenizer_config.json", settings)


def write_tensors(folder: Path, tensors: dict[str, torch.Tensor], count: int) -> None:
    """Deal the tensors into `count` safetensors files, with an index if there are several."""
    files = [f"model-{part + 1:05}-of-{count:05}.safetensors" for part in range(count)]
    if count == 1:
        files = ["model.safetensors"]
    places = dict(zip(tensors, itertools.cycle(files)))

    def write(file: str) -> None:
        part = {name: tensor.cpu() for name, tensor in tensors.items() if places[name] == file}
        save_file(part, folder / file, {"format": "pt"})

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, files))
    if count > 1:
        size = sum(tensor.nbytes for tensor in tensors.values())
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places})


def write_checkpoint(folder: Path, config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    size = sum(tensor.nbytes for tensor in tensors.values())
    images = "vision_config" in config
    own_ids = {"image_token_id": len(SPECIAL_TOKENS)} if images else {}
    write_json(folder / "config.json", config | own_ids)
    write_tensors(folder, tensors, math.ceil(size / FILE_BYTES))
    write_tokenizer(folder, config.get("text_config", config)["vocab_size"], images=images)
    print(f"{folder}: {size / 1e6:,.1f} MB", flush=True)


def new_folder(folder: Path) -> Path:
    if folder.exists() and any(folder.iterdir()):
        raise SystemExit(f"{folder} is not empty; remove it or choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def make_random(shape: Path, folder: Path, seed: int) -> None:
    config = AutoConfig.from_pretrained(shape)
    with torch.device("meta"):
        model = model_class(config).from_config(config)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(seed)
    tensors = {}
    # A tied head is not among the parameters, so it stays out of the file.
    for name, parameter in model.named_parameters():
        is_scale = "norm" in name and name.endswith("weight")
        mean, deviation = (1.0, NORM_DEVIATION) if is_scale else (0.0, MATRIX_DEVIATION)
        tensors[name] = torch.empty_like(parameter, device=device).normal_(mean, deviation)
    write_checkpoint(folder, json.loads((shape / "config.json").read_text()), tensors)
    for processor in shape.glob("*processor_config.json"):
        shutil.copy(processor, folder)


def make_slice(source: str, folder: Path, layers: int, vocab: int) -> None:
    # Otherwise transformers lists every layer that is left out.
    logging.set_verbosity_error()
    model = AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=layers)
    tensors = {name: parameter.data for name, parameter in model.named_parameters()}
    for name in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        tensors[name] = tensors[name][:vocab].clone()
    write_checkpoint(folder, model.config.to_diff_dict() | {"vocab_size": min(vocab, model.config.vocab_size)}, tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    random = modes.add_parser("random", help="seeded random weights, made on the GPU if there is one")
    random.add_argument("shapes", type=Path, nargs="+", help="folders that hold a config.json")
    random.add_argument("--out", type=Path, required=True, help="gets a folder named after each shape")
    random.add_argument("--seed", type=int, default=0)
    cut = modes.add_parser("slice", help="a real model's first layers and tokens; under 20 MB by default")
    cut.add_argument("--model", default=SMOLLM2, help="a folder or a Hugging Face id")
    cut.add_argument("--out", type=Path, required=True, help="the checkpoint's folder")
    cut.add_argument("--layers", type=int, default=2)
    cut.add_argument("--vocab", type=int, default=4096)
    args = parser.parse_args()

    if args.mode == "slice":
        make_slice(args.model, new_folder(args.out), args.layers, args.vocab)
    else:
        for shape in args.shapes:
            make_random(shape, new_folder(args.out / shape.resolve().name), args.seed)


if __name__ == "__main__":
    main()
