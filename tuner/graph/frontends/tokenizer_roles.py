"""What a tokenizer's files say besides how to split text: its special tokens, and how tokens become text again."""

from __future__ import annotations

import json
from typing import Any

from ragtune.runtime.text_tokenizer import decoder_for, stages_of
from tuner.graph.frontends.added_tokens import AddedTokens
from tuner.graph.frontends.files import Files, join
from tuner.graph.frontends.tokenizer import read_settings
from tuner.graph.frontends.tokenizer_classes import Json, TokenizerClass, TokenizerConfig, class_name, class_of


def tokenizer_setting(files: Files, folder: str, name: str) -> Any:
    """None if tokenizer_config.json lacks it."""
    return getattr(read_settings(files, folder)[0], name, None)


def special_tokens(files: Files, folder: str) -> dict[str, str]:
    """By role, such as "mask". The tokenizer must have been read, which checks its files."""
    config, saved, kind = _read(files, folder)
    added = AddedTokens(files, folder, config, saved, kind)
    return {role: token.content for role, token in added.roles.items()}


def with_words_and_spans(files: Files, folder: str, tokenizer: bytes) -> bytes:
    """The tokenizer with the two stages that only tagging needs: a decoder, and the trimming of spaces from spans."""
    built = json.loads(tokenizer)
    config, saved, kind = _read(files, folder)
    if "decoder" not in built:
        built["decoder"] = decoder_for(built) or saved.get("decoder")
    if kind is class_of("RobertaTokenizer", ""):
        trims = tokenizer_setting(files, folder, "trim_offsets") is not False
        trimmers = [{"type": "ByteLevel", "add_prefix_space": bool(config.add_prefix_space), "trim_offsets": trims}]
    else:
        trimmers = stages_of(saved.get("post_processor"), "ByteLevel")
    if trimmers and not stages_of(built.get("post_processor"), "ByteLevel"):
        stages = [*trimmers, *filter(None, [built.get("post_processor")])]
        built["post_processor"] = {"type": "Sequence", "processors": stages}
    return json.dumps(built, separators=(",", ":")).encode()


def _read(files: Files, folder: str) -> tuple[TokenizerConfig, Json, TokenizerClass | None]:
    config, model, named = read_settings(files, folder)
    saved = files.json(name) if files.has(name := join(folder, "tokenizer.json")) else {}
    return config, saved, class_of(class_name(named, model.model_type, saved), model.model_type)
