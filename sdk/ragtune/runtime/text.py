"""Text to packed tokens, as sentence-transformers prepares it."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragtune.errors import BundleError, InputError
from ragtune.runtime.text_settings import Text

Tokens = dict[str, NDArray[np.int64]]
_INSTALL = "pip install 'tokenizers>=0.21,<1'"


class TextCodec:
    """Both methods give `input_ids`, `token_type_ids` and `offsets`. What is too long is truncated."""

    def __init__(self, text: Text, tokenizer: bytes) -> None:
        try:
            import tokenizers
        except ImportError:
            raise InputError(f"embed() and score() need the `tokenizers` extra: {_INSTALL}") from None
        if not (version := tokenizers.__version__).startswith("0."):
            raise InputError(
                f"embed() and score() cannot use tokenizers {version}, whose interface differs: {_INSTALL}"
            )
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(tokenizer)
        except Exception as error:  # The library raises nothing narrower.
            raise BundleError(f"the model's tokenizer cannot be loaded: {error}") from None
        self._prompt, self._max_length = text.prompt, text.max_length
        # The file's own padding and length are whatever was last used before it was saved.
        side = (self._tokenizer.truncation or {}).get("direction", "right")
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(text.max_length, strategy="longest_first", direction=side)
        if text.lower_case:
            own, normalizers = self._tokenizer.normalizer, tokenizers.normalizers
            if own is None:
                self._tokenizer.normalizer = normalizers.Lowercase()
            elif not _lowers(json.loads(own.__getstate__())):
                self._tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), own])

    def texts(self, texts: Iterable[str]) -> Tokens:
        items = _items(texts, "texts must be a list of strings")
        return self._encode([self._prompt + _checked(text, f"texts[{at}]") for at, text in enumerate(items)], False)

    def pairs(self, pairs: Iterable[tuple[str, str]]) -> Tokens:
        checked = []
        for at, pair in enumerate(_items(pairs, "pairs must be a list of pairs of strings")):
            both = _items(pair, f"pairs[{at}] must be a pair of strings")
            if len(both) != 2:
                raise InputError(f"pairs[{at}] must be a pair of strings, not {len(both)} of them")
            first, second = (_checked(text, f"pairs[{at}][{side}]") for side, text in enumerate(both))
            checked.append((self._prompt + first, second))
        return self._encode(checked, True)

    def _encode(self, inputs: list[Any], pairs: bool) -> Tokens:
        if (special := self._tokenizer.num_special_tokens_to_add(pairs)) > self._max_length:
            raise InputError(f"the model's {self._max_length} tokens cannot hold its {special} special ones")
        encodings = self._tokenizer.encode_batch_fast(inputs)
        return {
            "input_ids": np.fromiter(itertools.chain.from_iterable(each.ids for each in encodings), np.int64),
            "token_type_ids": np.fromiter(itertools.chain.from_iterable(each.type_ids for each in encodings), np.int64),
            "offsets": np.cumsum([0, *map(len, encodings)], dtype=np.int64),
        }


def _lowers(normalizer: dict[str, Any]) -> bool:
    inner = normalizer.get("normalizers", [])
    return normalizer["type"] == "Lowercase" or bool(normalizer.get("lowercase")) or any(map(_lowers, inner))


def _items(values: Any, rule: str) -> list[Any]:
    if isinstance(values, str):
        raise InputError(f"{rule}, not one string")
    if isinstance(values, bytes | Mapping | Set) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise InputError(f"{rule}, not {type(values).__name__}")
    return list(values)


def _checked(text: Any, place: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{place} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} is not valid Unicode: it has a lone surrogate at {error.start}") from None
    return text
