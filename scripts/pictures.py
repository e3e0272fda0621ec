"""Draw the pictures that the fixtures, checks and benchmarks show to a vision-language model."""

import base64
import io
import random
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageDraw, ImageFont

COLOURS = ["red", "green", "blue", "yellow", "orange", "purple"]
SHAPES = ["circle", "square", "triangle"]
WORDS = ["HARBOUR", "WINTER", "LANTERN", "COTTAGE", "MONDAY", "BARREL", "STORM", "LETTER"]


@dataclass
class Scene:
    """A coloured shape and a word, on a pale gradient."""

    picture: Image.Image
    colour: str
    shape: str
    word: str


def draw(width: int, height: int, seed: int) -> Scene:
    generator = random.Random(seed)
    colour, shape, word = (generator.choice(options) for options in (COLOURS, SHAPES, WORDS))
    picture = Image.linear_gradient("L").point(lambda level: 255 - level // 5).resize((width, height)).convert("RGB")
    pen = ImageDraw.Draw(picture)
    radius = min(width, height) / 4
    x, y = generator.uniform(radius, width - radius), generator.uniform(radius, height * 0.7 - radius)
    if shape == "circle":
        pen.circle((x, y), radius, fill=colour)
    else:
        pen.regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=colour)
    font = ImageFont.load_default(max(radius / 2, 1))
    pen.text((width / 2, height * 0.85), word, fill="black", font=font, anchor="mm")
    return Scene(picture, colour, shape, word)


def data_url(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def chat(urls: list[str], question: str) -> list[dict[str, Any]]:
    """Return the messages of a request."""
    parts: list[dict[str, Any]] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


def model_inputs(processor: Any, pictures: list[Image.Image], question: str) -> Any:
    """Return what transformers makes of the same messages."""
    parts = [{"type": "image"} for _ in pictures] + [{"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    return processor(text=text, images=[pictures], add_special_tokens=False, return_tensors="pt")
