"""A model's tokenizer, as the one tokenizer.json that a bundle carries."""

from __future__ import annotations

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, RootModel

from ragtune.errors import InputError
from tuner.graph.frontends.config import Summary
from tuner.graph.frontends.files import Files, join

FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "merges.txt", "added_tokens.json")

_BERT_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}
_ROBERTA_TOKENS = {"cls": "<s>", "sep": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
_Vocabulary = RootModel[dict[str, int]]


class TokenizerConfig(BaseModel):
    model_config = ConfigDict(extra="allow", protected_namespaces=())

    tokenizer_class: str | None = None
    model_max_length: PositiveFloat | None = None
    truncation_side: Literal["left", "right"] | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None
    add_prefix_space: bool | None = None

    def special(self, defaults: dict[str, str]) -> dict[str, str]:
        given = {role: (self.model_extra or {}).get(f"{role}_token") or token for role, token in defaults.items()}
        return {role: str(token.get("content") if isinstance(token, dict) else token) for role, token in given.items()}


def has_tokenizer(files: Files, folder: str) -> bool:
    return any(files.has(join(folder, name)) for name in ("tokenizer.json", "vocab.txt", "vocab.json"))


def read_tokenizer(files: Files, folder: str) -> bytes | None:
    """None if the model has no tokenizer that can be read."""
    config = files.settings(join(folder, "tokenizer_config.json"), TokenizerConfig)
    if files.has(name := join(folder, "tokenizer.json")):
        tokenizer = files.json(name)
        if not isinstance(tokenizer, dict) or not isinstance(tokenizer.get("model"), dict):
            raise InputError(f"the model's {name} describes no tokenizer")
    elif (tokenizer := _from_vocabulary(files, folder, config)) is None:
        return None
    # As in transformers, tokenizer_config.json has the last word.
    overrides = {
        ("normalizer", "BertNormalizer", "lowercase"): config.do_lower_case,
        ("normalizer", "BertNormalizer", "strip_accents"): config.strip_accents,
        ("normalizer", "BertNormalizer", "handle_chinese_chars"): config.tokenize_chinese_chars,
        ("pre_tokenizer", "ByteLevel", "add_prefix_space"): config.add_prefix_space,
    }
    for (stage, kind, key), value in overrides.items():
        if value is not None and isinstance(tokenizer.get(stage), dict) and tokenizer[stage].get("type") == kind:
            tokenizer[stage][key] = value
    if config.truncation_side:
        direction = config.truncation_side.title()
        tokenizer["truncation"] = {"direction": direction, "max_length": 512, "strategy": "LongestFirst", "stride": 0}
    return json.dumps(tokenizer, separators=(",", ":")).encode()


def _from_vocabulary(files: Files, folder: str, config: TokenizerConfig) -> dict[str, Any] | None:
    """Older models have only the vocabulary, and leave the rest to the tokenizer's class."""
    kind = config.tokenizer_class or files.settings(join(folder, "config.json"), Summary).model_type
    kind = kind.removesuffix("Fast").removesuffix("Tokenizer").lower()
    tokenizer: dict[str, Any]
    if kind in ("bert", "distilbert", "mpnet") and files.has(name := join(folder, "vocab.txt")):
        special = config.special(_ROBERTA_TOKENS | {"unk": "[UNK]"} if kind == "mpnet" else _BERT_TOKENS)
        vocabulary = {token: number for number, token in enumerate(_lines(files, name))}
        pieces = {"unk_token": special["unk"], "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
        cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
        tokenizer = {
            "normalizer": {"type": "BertNormalizer", **cleaning},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": {"type": "WordPiece", "vocab": vocabulary, **pieces},
        }
    elif kind == "roberta" and files.has(name := join(folder, "vocab.json")):
        special, vocabulary = config.special(_ROBERTA_TOKENS), files.settings(name, _Vocabulary).root
        merges = [line for line in _lines(files, join(folder, "merges.txt")) if not line.startswith("#version")]
        tokenizer = {
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
        }
    else:
        return None
    if lacking := [special[role] for role in ("cls", "sep") if special[role] not in vocabulary]:
        raise InputError(f"the model's {name} lacks the token {lacking[0]}")
    ends = {role: [special[role], vocabulary[special[role]]] for role in ("cls", "sep")}
    tokenizer["post_processor"] = (
        {"type": "BertProcessing", **ends}
        if kind in ("bert", "distilbert")
        else {"type": "RobertaProcessing", **ends, "trim_offsets": True, "add_prefix_space": False}
    )
    added = {token: vocabulary[token] for token in special.values() if token in vocabulary}
    if files.has(name := join(folder, "added_tokens.json")):
        added |= files.settings(name, _Vocabulary).root
    tokenizer["added_tokens"] = [
        {
            "id": number,
            "content": token,
            "special": token in special.values(),
            "normalized": token not in special.values(),
            "lstrip": token == "<mask>",
            "rstrip": False,
            "single_word": False,
        }
        for token, number in sorted(added.items(), key=lambda pair: pair[1])
    ]
    return tokenizer


def _lines(files: Files, name: str) -> list[str]:
    # Not splitlines(): some tokens hold characters that it takes for ends of lines.
    return files.read(name).decode(errors="replace").replace("\r\n", "\n").removesuffix("\n").split("\n")
