"""Regenerate tests/fixtures/adapters, with PEFT in float32 as the reference."""

import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from make_checkpoint import write_json
from make_fixtures import (
    ABLATION_MARGIN,
    DEVIATION,
    FIXTURES,
    Json,
    draw_cases,
    largest_error,
    load,
    prepare_torch,
    write_cases,
    write_prompt,
)
from peft import LoraConfig, PeftModel, get_peft_model

BASE = FIXTURES / "models" / "llama-default"
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

ADAPTERS: dict[str, Json] = {
    "all": {"r": 4, "lora_alpha": 6, "target_modules": [*LINEAR, "lm_head"]},
    "patterns": {
        "r": 3,
        "lora_alpha": 2,
        "target_modules": ["k_proj", "v_proj", "up_proj", "down_proj"],
        # Both of the first two match layer 0's v_proj. The last of the alphas matches no whole name.
        "rank_pattern": {"^model.layers.0.self_attn.v_proj": 17, "v_proj": 5, r"1\.mlp\.(up|down)_proj": 1},
        "alpha_pattern": {"k_proj": 7, "layers.0.mlp.down_proj": 0.5, "proj": 100},
    },
    "rslora": {
        "r": 16,
        "lora_alpha": 3,
        "use_rslora": True,
        "target_modules": ["q_proj", "o_proj", "gate_proj"],
        "layers_to_transform": [1],
    },
}


def write_adapter(folder: Path, base: Path, options: Json, dtype: torch.dtype) -> None:
    """Have PEFT save an adapter whose factors are both random."""
    model = get_peft_model(load(base).to(torch.bfloat16), LoraConfig(**options))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = torch.normal(0.0, DEVIATION, parameter.shape).to(dtype)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    saved = json.loads((folder / "adapter_config.json").read_text())
    # PEFT writes this checkout's path, and its targets in any order.
    stable = {"base_model_name_or_path": base.name, "target_modules": options["target_modules"]}
    write_json(folder / "adapter_config.json", saved | stable)


def adapted(base: Path, folder: Path) -> Any:
    return PeftModel.from_pretrained(load(base), folder)


def make_adapter(name: str, options: Json) -> None:
    folder = FIXTURES / "adapters" / name
    shutil.rmtree(folder, ignore_errors=True)
    dtype = torch.bfloat16 if name == "rslora" else torch.float32
    write_adapter(folder, BASE, options | {"task_type": "CAUSAL_LM"}, dtype)
    model = adapted(BASE, folder)
    cases = draw_cases(model)
    write_cases(folder, cases)
    write_prompt(folder, model)

    for module_name, module in model.named_modules():
        if hasattr(module, "lora_A"):
            module.enable_adapters(False)
            assert largest_error(model, cases) > ABLATION_MARGIN, f"{name} would pass without {module_name}"
            module.enable_adapters(True)


def main() -> None:
    prepare_torch()
    # PEFT warns that the head is tied, and of the pattern that matches nothing.
    warnings.simplefilter("ignore")
    for seed, (name, options) in enumerate(ADAPTERS.items()):
        torch.manual_seed(seed)
        make_adapter(name, options)


if __name__ == "__main__":
    main()
