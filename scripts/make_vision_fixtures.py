"""Regenerate tests/fixtures/vision, with Pillow, and transformers in float32, as the references."""

import argparse
import math
import shutil
from pathlib import Path
from typing import Any

import torch
from make_adapter_fixtures import adapted, write_adapter
from make_checkpoint import SMOLVLM, write_json, write_tokenizer
from make_fixtures import (
    ALTERNATIVES,
    FIXTURES,
    GREEDY_MARGIN,
    NEW_TOKENS,
    Json,
    Tiny,
    config_of,
    expected_answer,
    load,
    prepare_torch,
    write_lines,
    write_weights,
)
from pictures import chat, draw, model_inputs
from PIL import Image, ImageOps
from transformers import AutoProcessor

VISION = FIXTURES / "vision"
PICTURES = {"wide.png": (640, 240), "tall.webp": (200, 520), "tiny.png": (12, 9)}
SHOWN = [["wide.png"], ["tall.webp"], ["tiny.png"], ["tall.webp", "wide.png"]]
QUESTIONS = ["Describe the picture.", "What is this?", "What do you see?", "What is written here?", "Name the colours."]

# fmt: off
CONFIG: Json = {
    "architectures": ["Idefics3ForConditionalGeneration"], "model_type": "idefics3", "dtype": "bfloat16",
    "image_token_id": 3, "pad_token_id": 2, "scale_factor": 2,
    "text_config": config_of("Llama", hidden=48, mlp=72, heads=(6, 2), vocab=283, head_dim=16, num_hidden_layers=3,
                             max_position_embeddings=1024),
    "vision_config": {"hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 3,
                      "image_size": 34, "patch_size": 4},
}
# As in SmolVLM-Instruct, the patches leave the edge of a tile unseen. Every torchvision has the bicubic filter.
PROCESSOR: Json = {
    "image_processor_type": "Idefics3ImageProcessor", "processor_class": "Idefics3Processor", "resample": 3,
    "max_image_size": {"longest_edge": 34}, "size": {"longest_edge": 100},
    "image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4],
}
SIZES = [(1, 1), (2, 1), (1, 3), (4032, 3024), (3024, 4032), (1920, 1080), (2048, 512), (2048, 513), (2048, 514),
         (511, 2048), (999, 333), (1025, 4096), (6000, 1), (1, 6000), (3000, 2), (2047, 1535), (1001, 751), (49, 98)]
# fmt: on


def fresh(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def dart(image: torch.Tensor, text: torch.Tensor, ratio: float) -> list[int]:
    """Return the rows of one image that pruning keeps."""
    quota = min(len(image), max(16, math.ceil(len(image) * (1 - ratio))))
    kept, text_pivots = (rows.abs().sum(1).argsort(descending=True, stable=True)[:4].tolist() for rows in (image, text))
    pivots = torch.cat([image[kept], text[text_pivots]])
    for turn, pivot in enumerate(pivots):
        order = torch.cosine_similarity(image, pivot[None]).argsort(stable=True).tolist()
        kept += [row for row in order if row not in kept][: math.ceil((quota - len(kept)) / (len(pivots) - turn))]
    return kept


def greedy(model: Any, inputs: Any, counts: list[int], ratio: float) -> torch.Tensor:
    """Return the log-probabilities at each step of greedy decoding, after pruning images of these token counts."""
    output = model(**inputs, output_hidden_states=True, logits_to_keep=1)
    length = inputs.input_ids.shape[1]
    if ratio:
        rows, keep = output.hidden_states[0][0], inputs.input_ids[0] != model.config.image_token_id
        text = rows[keep].double()
        for places in (~keep).nonzero()[:, 0].split(counts):
            keep[places[dart(rows[places].double(), text, ratio)]] = True
        # Without a mask, transformers would take each gap in the positions for the start of another sequence.
        mask = torch.ones(1, int(keep.sum()))
        output = model(inputs_embeds=rows[None, keep], position_ids=keep.nonzero().T, attention_mask=mask)
    steps = []
    for position in range(length, length + NEW_TOKENS):
        steps.append(output.logits[0, -1].log_softmax(-1))
        token, positions = steps[-1].argmax().view(1, 1), torch.tensor([[position]])
        output = model(token, position_ids=positions, past_key_values=output.past_key_values)
    return torch.stack(steps)


def write_cases(folder: Path, model: Any, processor: Any, ratio: float = 0.0) -> None:
    """Ask of each set of pictures the first question whose answer has no near-tie. A URL is a picture's file name."""
    requests, expected = [], []
    for names in SHOWN:
        pictures: list[Image.Image] = [Image.open(VISION / "pictures" / name) for name in names]
        tiles = [processor.image_processor([picture])["pixel_values"][0].shape[0] for picture in pictures]
        for question in QUESTIONS:
            inputs = model_inputs(processor, pictures, question)
            logprobs = greedy(model, inputs, [count * processor.image_seq_len for count in tiles], ratio)
            if -logprobs.topk(2).values.diff().max() > GREEDY_MARGIN:
                break
        else:
            raise AssertionError(f"{folder.name}: every answer about {names} has a near-tie")
        options = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        requests.append({"messages": chat(names, question), "logprobs": True, "top_logprobs": ALTERNATIVES} | options)
        expected.append({"prompt_tokens": inputs.input_ids.shape[1]} | expected_answer(logprobs))
        print(folder.name, names, repr(processor.decode(expected[-1]["token_ids"])), flush=True)
    write_lines(folder / "requests.jsonl", requests)
    write_lines(folder / "expected.jsonl", expected)


def make_pictures() -> None:
    folder = fresh(VISION / "pictures")
    for seed, (name, size) in enumerate(PICTURES.items()):
        draw(*size, seed).picture.save(folder / name, lossless=True)


def make_formats() -> None:
    """Save one picture in many ways, each beside a plain PNG of what a browser would show on a white page."""
    folder = fresh(VISION / "formats")
    picture = draw(40, 24, 0).picture
    translucent = picture.copy()
    translucent.putalpha(Image.linear_gradient("L").resize(picture.size))
    grey16 = picture.convert("L").convert("I").point(lambda level: level * 257).convert("I;16")

    def turned(orientation: int) -> Json:
        exif = Image.Exif()
        exif[0x0112] = orientation
        return {"exif": exif}

    files: dict[str, tuple[Image.Image, Json]] = {
        "grey.png": (picture.convert("L"), {}),
        "grey16.png": (grey16, {}),
        "bilevel.png": (picture.convert("1"), {}),
        "palette.png": (picture.quantize(16), {}),
        "palette-transparent.png": (picture.quantize(16), {"transparency": 0}),
        "alpha.png": (translucent, {}),
        "grey-alpha.png": (translucent.convert("LA"), {}),
        "animated.png": (picture, {"save_all": True, "append_images": [ImageOps.flip(picture)]}),
        "alpha.webp": (translucent, {"lossless": True}),
        "lossy.webp": (picture, {}),
        "turned.webp": (picture, {"lossless": True} | turned(8)),
        "turned.jpg": (picture, turned(6)),
        "progressive.jpg": (picture, {"progressive": True}),
        "grey.jpg": (picture.convert("L"), {}),
        "cmyk.jpg": (picture.convert("CMYK"), {}),
    }
    files |= {f"turned-{orientation}.png": (picture, turned(orientation)) for orientation in range(2, 9)}
    for name, (saved, options) in files.items():
        saved.save(folder / name, **options)
        # Pillow clips 16-bit grey rather than scaling it.
        upright = picture.convert("L") if saved is grey16 else ImageOps.exif_transpose(Image.open(folder / name))
        shown = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        shown.convert("RGB").save(folder / f"{name}.shown", "PNG", exif=b"")


def make_model() -> None:
    folder = fresh(VISION / "model")
    torch.manual_seed(0)
    write_json(folder / "config.json", CONFIG)
    write_json(folder / "preprocessor_config.json", PROCESSOR)
    write_json(folder / "processor_config.json", {"processor_class": "Idefics3Processor", "image_seq_len": 16})
    write_tokenizer(folder, CONFIG["text_config"]["vocab_size"], images=True)
    write_weights(folder, Tiny(CONFIG))
    model, processor = load(folder), AutoProcessor.from_pretrained(folder, backend="torchvision")
    write_cases(folder, model, processor)
    write_cases(fresh(VISION / "pruned"), model, processor, 0.5)

    adapter = fresh(VISION / "adapter")
    write_adapter(adapter, folder, {"r": 2, "target_modules": r".*text_model.*\.(q|v|down)_proj"}, torch.float32)
    write_cases(adapter, adapted(folder, adapter), processor)


def make_tiles() -> None:
    """Save the tiles of each picture, one below the other, as each backend of the processor makes them."""
    folder = fresh(VISION / "tiles")
    for label, backend, resample in [("bicubic", "torchvision", 3), ("lanczos", "pil", 1)]:
        processor = AutoProcessor.from_pretrained(VISION / "model", backend=backend).image_processor
        # Pillow 13 shrinks a tall picture in the other order of passes, which moves its sharp corners.
        for name in PICTURES.keys() - ({"tall.webp"} if backend == "pil" else set()):
            options = {"resample": resample, "do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
            tiles = processor([Image.open(VISION / "pictures" / name)], **options)["pixel_values"][0]
            column = tiles.permute(0, 2, 3, 1).flatten(0, 1).to(torch.uint8)
            Image.fromarray(column.numpy()).save(folder / f"{Path(name).stem}-{label}.png")


def make_smolvlm() -> None:
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    folder = fresh(VISION / "smolvlm")
    layouts = []
    for size in SIZES:
        inputs = processor.image_processor([Image.new("RGB", size)], return_row_col_info=True)
        text = processor.replace_image_token(inputs, 0).replace("<image>" * processor.image_seq_len, "*")
        layouts.append({"size": size, "text": text})
    write_lines(folder / "layouts.jsonl", layouts)
    write_cases(folder, load(SMOLVLM), processor)


def main() -> None:
    makers = {
        "pictures": make_pictures,
        "formats": make_formats,
        "model": make_model,
        "tiles": make_tiles,
        "smolvlm": make_smolvlm,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=makers, action="append", help="regenerate this group")
    groups = parser.parse_args().only or makers
    prepare_torch()
    for group in groups:
        makers[group]()


if __name__ == "__main__":
    main()
