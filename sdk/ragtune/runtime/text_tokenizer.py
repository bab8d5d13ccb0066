"""A bundle's tokenizer.json, loaded by the `tokenizers` library."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ragtune.errors import BundleError, InputError

_INSTALL = "pip install 'tokenizers>=0.21,<1'"


def load_tokenizer(content: bytes, max_length: int, lower_case: bool = False, markers: Sequence[str] = ()) -> Any:
    """It truncates to `max_length`, and never pads."""
    try:
        import tokenizers
    except ImportError:
        raise InputError(f"text needs the `tokenizers` extra: {_INSTALL}") from None
    if not (version := tokenizers.__version__).startswith("0."):
        raise InputError(f"ragtune cannot use tokenizers {version}, whose interface differs: {_INSTALL}")
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(content)
    except Exception as error:  # The library raises nothing narrower.
        raise BundleError(f"the model's tokenizer cannot be loaded: {error}") from None
    # The file's own padding and length are whatever was last used before it was saved.
    side = (tokenizer.truncation or {}).get("direction", "right")
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length, strategy="longest_first", direction=side)
    if lower_case:
        own, normalizers = tokenizer.normalizer, tokenizers.normalizers
        if own is None:
            tokenizer.normalizer = normalizers.Lowercase()
        elif not _lowers(json.loads(own.__getstate__())):
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), own])
    for marker in markers:
        known = [one for one in (marker, *marker.split()[:1]) if tokenizer.token_to_id(one) is not None]
        if known and tokenizer.encode(known[0], add_special_tokens=False).tokens != known[:1]:
            tokenizer.add_special_tokens([tokenizers.AddedToken(known[0], normalized=False, special=True)])
    return tokenizer


def decoder_for(tokenizer: Mapping[str, Any]) -> dict[str, Any] | None:
    """From the fields of tokenizer.json: the decoder that undoes what its model or pre-tokenizer marks words with."""
    model, splitter = tokenizer["model"], tokenizer.get("pre_tokenizer")
    if model.get("type") == "WordPiece":
        return {"type": "WordPiece", "prefix": model.get("continuing_subword_prefix", "##"), "cleanup": True}
    return next(iter(stages_of(splitter, "ByteLevel") + stages_of(splitter, "Metaspace")), None)


def stages_of(stage: dict[str, Any] | None, kind: str) -> list[dict[str, Any]]:
    """Those of a type in a pre-tokenizer or post-processor, which may be a sequence of others."""
    if not stage:
        return []
    inner = stage.get("pretokenizers") or stage.get("processors") or ()
    return [stage] if stage.get("type") == kind else [found for one in inner for found in stages_of(one, kind)]


def _lowers(normalizer: dict[str, Any]) -> bool:
    inner = normalizer.get("normalizers", [])
    return normalizer["type"] == "Lowercase" or bool(normalizer.get("lowercase")) or any(map(_lowers, inner))
