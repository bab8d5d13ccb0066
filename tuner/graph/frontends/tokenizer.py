"""A model's tokenizer as transformers would load it, in the one tokenizer.json that a bundle carries."""

from __future__ import annotations

import json

from ragtune.errors import InputError
from tuner.graph.architectures.config import BaseConfig
from tuner.graph.frontends.added_tokens import AddedTokens, Vocabulary
from tuner.graph.frontends.files import Files, join
from tuner.graph.frontends.tokenizer_classes import (
    GENERIC,
    Json,
    TokenizerClass,
    TokenizerConfig,
    class_name,
    class_of,
    ends_framing,
    framing,
    without_token_types,
)

FILES = (
    *("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json"),
)


def has_tokenizer(files: Files, folder: str) -> bool:
    return any(files.has(join(folder, name)) for name in ("tokenizer.json", "vocab.txt", "vocab.json"))


def read_settings(files: Files, folder: str) -> tuple[TokenizerConfig, BaseConfig, str | None]:
    """The tokenizer's settings, the model's, and the class that either of them names."""
    config = files.settings(join(folder, "tokenizer_config.json"), TokenizerConfig)
    model = files.settings(join(folder, "config.json"), BaseConfig)
    return config, model, config.tokenizer_class or model.tokenizer_class


def read_tokenizer(files: Files, folder: str) -> bytes | None:
    """None if the model has no tokenizer that can be read."""
    config, model, name = read_settings(files, folder)
    in_file = _tokenizer_file(files, folder)
    name = class_name(name, model.model_type, in_file or {})
    kind = class_of(name, model.model_type)
    if (saved := in_file or _vocabulary(files, folder, kind)) is None:
        return None
    if in_file:
        config.add_bos_token = config.add_eos_token = None  # transformers leaves the framing to that file.
    if kind and saved["model"].get("type", kind.model) != kind.model:
        kind = None  # The class could not take this vocabulary.
    # A class that is not known here may well give token types, so only a generic one is taken to give none.
    is_generic = (name or "").removesuffix("Fast") in ("PreTrainedTokenizer", GENERIC)
    has_token_types = kind.has_token_types if kind else not is_generic
    if config.model_input_names is not None:
        has_token_types = "token_type_ids" in config.model_input_names
    try:
        tokenizer = _built(saved, config, kind, AddedTokens(files, folder, config, saved, kind), has_token_types)
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"the model's tokenizer files are not as transformers saves them: {cause}") from None
    return json.dumps(tokenizer, separators=(",", ":")).encode()


def _built(
    saved: Json, config: TokenizerConfig, kind: TokenizerClass | None, added: AddedTokens, has_token_types: bool
) -> Json:
    entries = saved["model"]["vocab"]
    vocabulary = entries if isinstance(entries, dict) else {token: at for at, (token, _) in enumerate(entries)}
    tokens = added.numbered(vocabulary)
    if kind:
        ids = {one["content"]: one["id"] for one in tokens}
        marks = {role: (one.content, ids[one.content]) for role, one in added.roles.items()}
        framing_tokens = {marks[role][0] for role in (kind.pair or "").split() if role in marks}
        if lacking := framing_tokens - {*vocabulary, *added.listed}:
            raise InputError(f"the model's vocabulary lacks the token {min(lacking)}")
        tokenizer = kind.stages(saved, config, marks["unk"][0] if "unk" in marks else "")
        if kind.pair:
            tokenizer["post_processor"] = framing(kind.pair, marks, has_token_types and kind.tells_texts_apart)
        elif has_token_types:
            tokenizer["post_processor"] = saved.get("post_processor")
        else:
            tokenizer["post_processor"] = without_token_types(
                saved.get("post_processor") or ends_framing(config, marks)
            )
        tokenizer["truncation"] = saved.get("truncation")
    else:
        tokenizer = dict(saved)
        if not has_token_types:
            tokenizer["post_processor"] = without_token_types(saved.get("post_processor") or {})
    if config.split_special_tokens:
        # The file has no such setting. One beyond the vocabulary must keep its id, so it gets a text that none has.
        tokens = [one for one in tokens if not (one["special"] and one["content"] in vocabulary)]
        tokens = [one | {"content": f"\uffff{one['id']}\uffff"} if one["special"] else one for one in tokens]
    if config.truncation_side:
        direction = config.truncation_side.title()
        tokenizer["truncation"] = {"direction": direction, "max_length": 512, "strategy": "LongestFirst", "stride": 0}
    return tokenizer | {"added_tokens": tokens}


def _tokenizer_file(files: Files, folder: str) -> Json | None:
    if not files.has(name := join(folder, "tokenizer.json")):
        return None
    saved = files.json(name)
    if not isinstance(saved, dict) or not isinstance(saved.get("model"), dict):
        raise InputError(f"the model's {name} describes no tokenizer")
    return saved


def _vocabulary(files: Files, folder: str, kind: TokenizerClass | None) -> Json | None:
    """Older models have nothing else."""
    if kind and kind.model == "WordPiece" and files.has(name := join(folder, "vocab.txt")):
        return {"model": {"vocab": {token: number for number, token in enumerate(_lines(files, name))}}}
    if kind and kind.model == "BPE" and files.has(name := join(folder, "vocab.json")):
        merges = [line for line in _lines(files, join(folder, "merges.txt")) if not line.startswith("#version")]
        return {"model": {"vocab": files.settings(name, Vocabulary).root, "merges": merges}}
    return None


def _lines(files: Files, name: str) -> list[str]:
    # Not splitlines(): some tokens hold characters that it takes for ends of lines.
    return files.read(name).decode("utf-8-sig", errors="replace").replace("\r\n", "\n").removesuffix("\n").split("\n")
