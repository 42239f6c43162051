"""The tokenizer and the text that torchtitan's small recipes look for, which its package does not hold."""

from __future__ import annotations

import json
import random
from pathlib import Path

import tokenizers

_WORDS = [f"w{number}" for number in range(500)]


def write_assets(folder: Path, documents: int = 400, longest: int = 60) -> None:
    """Its recipes find them if `folder` is the working directory."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(_WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.add_special_tokens(["<bos>", "<eos>"])
    generator = random.Random(0)
    starts = [generator.randrange(50) for _ in range(documents)]
    texts = [
        " ".join(_WORDS[(start + n) % 500] for n in range(generator.randint(longest // 2, longest))) for start in starts
    ]
    files = {
        "tokenizer/tokenizer.json": words.to_str(),
        "tokenizer/tokenizer_config.json": json.dumps({"bos_token": "<bos>", "eos_token": "<eos>"}),
        "c4_test/data.json": "".join(json.dumps({"text": text}) + "\n" for text in texts),
    }
    for name, text in files.items():
        (path := folder / "tests/assets" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
