"""Comparing a model's tokenizer with transformers' own, on awkward texts."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ragtune.errors import InputError
from ragtune.runtime.text import TextCodec
from ragtune.runtime.text_settings import Text
from tuner.graph.frontends import sentence, tokenizer
from tuner.graph.frontends.files import Files, join
from tuner.graph.frontends.tokenizer_classes import TokenizerConfig

_AWKWARD = (
    *("", " ", "a space at the end ", "  two before,  two within", "a\ttab\nand\r\nline ends\n", "MiXed Case, ÀÉ ß İ"),
    *("cafe\u0301 café", "no\u00a0break\u3000wide\u200bzero\u00adsoft", "\ufb01 \u2460 \uff21 \u00bd \u2026"),
    *(
        "東京は晴れ 서울 Привет مرحبا",
        "🙂👍🏽",
        "\x00\x07\ufffd\ufeff",
        "don't ``quote'' 3.14 a-b_c",
        "\u2581under ##piece",
    ),
    *("x" * 120, "too many words " * 30),
)
_MAX_LENGTH = 48
_MOST_ADDED = 50
_CLASS_NAME = re.compile(r"\w+Tokenizer(Fast)?|TokenizersBackend")
_TOKEN_SETTING = re.compile(r"\w+_token|added_tokens_decoder|(additional|extra)_special_tokens")


def prepare(files: Files, ours: bytes, root: Path) -> bool:
    """Write the tokenizer's files and the texts for the child. False if transformers could not tell the class.

    Only plain settings go with them, since any other could choose code to load, or files to read.
    """
    folder = sentence.encoder_folder(files)
    _, model, name = tokenizer.read_settings(files, folder)
    if not (_CLASS_NAME.fullmatch(name) if name else model.model_type):
        return False
    root.mkdir()
    for file in tokenizer.FILES:
        if files.has(join(folder, file)):
            content = files.read(join(folder, file))
            if file in ("tokenizer_config.json", "special_tokens_map.json"):
                given = json.loads(content).items()
                plain = {k: v for k, v in given if k in TokenizerConfig.model_fields or _TOKEN_SETTING.fullmatch(k)}
                content = json.dumps(plain).encode()
            (root / file).write_bytes(content)
    (root / "config.json").write_text(model.model_dump_json(include={"model_type", "tokenizer_class"}))
    (root / "texts.json").write_text(json.dumps({"max_length": _MAX_LENGTH, "texts": _texts(ours)}))
    return True


def _texts(ours: bytes) -> list[str]:
    added = [one["content"] for one in json.loads(ours)["added_tokens"] if "\uffff" not in one["content"]]
    if len(added) > _MOST_ADDED:
        added = added[: _MOST_ADDED // 2] + added[-_MOST_ADDED // 2 :]
    return [*_AWKWARD, *(f"a {token} b{token}c {token.swapcase()}" for token in added)]


def compare(ours: bytes, root: Path) -> str:
    """Raises InputError if the child's tokens are others. Otherwise gives a remark, if it could not make any."""
    theirs: dict[str, Any] = json.loads((root / "tokens.json").read_bytes())
    if "excuse" in theirs:
        return f", with the tokens not compared ({theirs['excuse']})"
    codec, texts = TextCodec(Text(max_length=_MAX_LENGTH), ours), _texts(ours)
    pairs = list(zip(texts, reversed(texts), strict=True))
    for inputs, found, wanted in (
        (texts, codec.texts(texts), theirs["texts"]),
        (pairs, codec.pairs(pairs), theirs["pairs"]),
    ):
        for at, given in enumerate(inputs):
            rows = slice(*found["offsets"][at : at + 2])
            for name, values in wanted.items():
                if (own := found[name][rows].tolist()) != values[at]:
                    raise InputError(
                        f"the model's text would be tokenised otherwise than by transformers' {theirs['class']}: "
                        f"{given!r:.80} gives the {name} {own}, and there {values[at]}. "
                        "Without its tokenizer's files, the model takes ids"
                    )
    return ""
