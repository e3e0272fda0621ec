"""Regenerates tests/fixtures/text: a tiny tokenizer of each kind, and what transformers makes of them.

The templates in tests/fixtures/text/templates are inputs.
"""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent / "tests/fixtures/text"
CORPUS = ["Hello world, the sky is blue and the sea is blue too.\n\nIt's the END OF 2024:    café 123 日本"] * 4
PROMPTS = [
    "",
    "Hello world",
    "  the sky's  BLUE'LL \r\n\n\tend ",
    "12345 + 2024=x1",
    "cafe\u0301 café 日本語 🦀!",
    "<s>Hello</s> the<think>sea <|start|>\n",
]
SPECIAL = ["<unk>", "<s>", "</s>"]
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

ARGUMENTS = {"city": "Zürich <&> 🦀", "days": 2, "metric": True}
LIMITS: dict[str, Any] = {"step": 1e-05, "max": 1e16, "min": 2.0, "default": None, "enum": []}
TOOLS = [{"type": "function", "function": {"name": "sky", "description": 'It\'s "<b>" é🦀\n', "parameters": LIMITS}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "sky", "arguments": ARGUMENTS}}
USER = {"role": "user", "content": " Is the sky <blue>? "}
CHATS: list[dict[str, Any]] = [
    {"messages": [USER]},
    {"messages": [USER, USER], "add_generation_prompt": False},
    {
        "messages": [
            {"role": "system", "content": "Be brief.\n"},
            USER,
            {"role": "assistant", "content": "<think>Hm.</think>\n\nYes."},
            {"role": "user", "content": "Why?"},
        ],
        "template_kwargs": {"enable_thinking": False, "today": "Monday"},
    },
    {
        "messages": [
            USER,
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "é"},
        ],
        "tools": TOOLS,
    },
]


def sentencepiece(*, metaspace: bool) -> Tokenizer:
    """BPE with byte fallback. Llama 2 marks spaces in a normalizer, Mistral in a Metaspace pre-tokenizer."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]
    trained.train_from_iterator(
        CORPUS, trainers.BpeTrainer(show_progress=False, vocab_size=340, special_tokens=reserved)
    )
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    tokenizer = Tokenizer(models.BPE(trained.get_vocab(), merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def byte_level(digits: str | None, *, ignore_merges: bool = False) -> Tokenizer:
    """Byte-level BPE, split by a pattern with the given rule for digits, or else as SmolLM2 does."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    split = (
        pre_tokenizers.Split(Regex(WORDS.replace("DIGITS", digits)), "isolated")
        if digits
        else pre_tokenizers.Digits(individual_digits=True)
    )
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not digits)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        show_progress=False, vocab_size=305, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def kinds() -> dict[str, Tokenizer]:
    """One tokenizer with the pipeline of each family."""
    words = SPECIAL + sorted(set(CORPUS[0].split()))
    made = {
        "llama2": sentencepiece(metaspace=False),
        "mistral": sentencepiece(metaspace=True),
        "llama3": byte_level(r"\p{N}{1,3}", ignore_merges=True),
        "qwen": byte_level(r"\p{N}"),
        "smollm2": byte_level(None),
        "wordlevel": Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>")),
    }
    made["wordlevel"].pre_tokenizer = pre_tokenizers.Whitespace()
    made["qwen"].normalizer = normalizers.NFC()
    for name, tokenizer in made.items():
        # The word-level tokenizer learns of its special tokens only from tokenizer_config.json.
        if name != "wordlevel":
            tokenizer.add_special_tokens([*SPECIAL, "<|start|>"])
        bos = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))])
        if name in ("llama2", "mistral"):
            tokenizer.post_processor = bos
        if name == "llama3":
            tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), bos])
    made["qwen"].add_tokens(["<think>"])
    made["llama3"].enable_truncation(4)
    made["llama3"].enable_padding(length=64)
    return made


def write(path: Path, value: object) -> None:
    """Saves compact JSON."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")


def render(tokenizer: Any, template: Path, chat: dict[str, Any]) -> dict[str, Any]:
    """A chat with its text and tokens, or with the template's complaint."""
    chat = {"tools": [], "add_generation_prompt": True, "template_kwargs": {}, **chat}
    arguments: dict[str, Any] = {
        "chat_template": template.read_text(encoding="utf-8"),
        "tools": chat["tools"] or None,
        "add_generation_prompt": chat["add_generation_prompt"],
        **chat["template_kwargs"],
    }
    case = {"template": template.name, "chat": chat}
    try:
        text = tokenizer.apply_chat_template(chat["messages"], tokenize=False, **arguments)
    except TemplateError as error:
        return case | {"error": str(error)}
    return case | {"text": text, "ids": tokenizer.apply_chat_template(chat["messages"], **arguments)["input_ids"]}


def main() -> None:
    """Writes each tokenizer's folder, then the chats as the Llama 3 kind encodes them."""
    for name, made in kinds().items():
        write(ROOT / name / "tokenizer.json", json.loads(made.to_str()))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "unk_token": "<unk>", "eos_token": "</s>"}
        bos = {"__type": "AddedToken", "content": "<s>", "normalized": False}
        write(ROOT / name / "tokenizer_config.json", config | {"bos_token": bos})
        tokenizer: Any = AutoTokenizer.from_pretrained(ROOT / name)
        cases = []
        for prompt in PROMPTS:
            ids = tokenizer(prompt)["input_ids"]
            cases.append({"prompt": prompt, "ids": ids, "text": tokenizer.decode(ids, skip_special_tokens=True)})
        write(ROOT / name / "expected.json", cases)

    tokenizer = AutoTokenizer.from_pretrained(ROOT / "llama3")
    templates = sorted((ROOT / "templates").iterdir())
    write(ROOT / "chats.json", [render(tokenizer, template, chat) for template in templates for chat in CHATS])


if __name__ == "__main__":
    main()
