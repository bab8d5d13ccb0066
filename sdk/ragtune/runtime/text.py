"""Text to a model's packed arguments, as sentence-transformers or transformers' pipelines prepare it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ragtune.errors import BundleError, InputError
from ragtune.runtime.arrays import Array
from ragtune.runtime.text_arguments import Entry, checked_pairs, checked_texts
from ragtune.runtime.text_settings import HIDDEN_KEYS, PROMPT_MASK, ChatTemplate, QueryExpansion, Side, Text
from ragtune.runtime.text_tokenizer import load_tokenizer

Tokens = dict[str, NDArray[np.int64]]
"""`input_ids`, `token_type_ids` and `offsets`, and any optional input that the texts need. A model may take fewer."""

_UNLIMITED = 1 << 30


class _PairIds(NamedTuple):
    """What `packed` reads of an encoding, without the pieces that were cut off."""

    ids: list[int]
    type_ids: list[int]


class TextCodec:
    """What is too long is truncated. Any number of threads may use it."""

    def __init__(self, text: Text, tokenizer: bytes) -> None:
        self._text, self.tokenizer_json = text, tokenizer
        self._tokenizers: dict[tuple[int, bool], Any] = {}
        self._tokenizer()  # A missing library or a damaged file is reported at once.

    def changed(self, **settings: Any) -> TextCodec:
        """A codec for which these fields of `Text` differ."""
        text = self._text.model_copy(update=settings)
        return self if text == self._text else TextCodec(text, self.tokenizer_json)

    def texts(self, texts: Iterable[str]) -> Tokens:
        """With the default prompt."""
        return self.encode(checked_texts(texts), self._text.prompt)

    def pairs(self, pairs: Iterable[tuple[str, str]]) -> Tokens:
        """With the default prompt."""
        return self.encode(checked_pairs(pairs), self._text.prompt)

    def samples(self, entries: Sequence[Entry]) -> Tokens:
        """What the model's own method would run. For a model that takes single texts, a pair is two sequences."""
        text = self._text
        if text.score and all(len(entry) == 2 for entry in entries):
            return self.encode(entries, text.prompt)
        if text.score and text.problem == "ranking":
            raise InputError("this model scores pairs of a query and a document, so every sample must be a pair")
        if text.score:
            return packed(self.plain(entries))
        singles = [(one,) for entry in entries for one in entry]
        if text.tagging:
            return packed(self.plain(singles))
        if text.tokens:
            return self.encode(singles, text.prompts.get("document", ""), "document")
        return self.encode(singles, text.prompt)

    def encode(self, entries: Sequence[Entry], prompt: str, side: Side | None = None) -> Tokens:
        """As sentence-transformers does it."""
        text = self._text
        length = {"query": text.query_length, "document": text.document_length, None: None}[side] or text.max_length
        if text.chat:
            return self._through_chat(text.chat, entries, prompt, length)
        prompted = [(prompt + first, *rest) for first, *rest in entries]
        encodings = self._encoded(prompted, length)
        if side == "query" and text.tokens and text.tokens.expansion:
            return self._expanded(encodings, text.tokens.expansion)
        tokens = packed(encodings)
        if prompt and not text.include_prompt:
            tokens[PROMPT_MASK] = (_positions(tokens["offsets"]) < self._prompt_length(prompt)).astype(np.int64)
        return tokens

    def plain(self, entries: Sequence[Entry], with_offsets: bool = False) -> list[Any]:
        """The tokenizer's own encodings, as a pipeline gets them: with nothing that sentence-transformers adds."""
        return self._encoded(entries, self._text.max_length, may_lower=False, with_offsets=with_offsets)

    def joined(self, pieces: list[str]) -> str:
        """The text that these tokens spell."""
        decoder = self._tokenizer().decoder
        return str(decoder.decode(pieces)) if decoder else " ".join(pieces)

    def ids_of(self, pieces: Iterable[str]) -> list[int]:
        """Of those that are in the vocabulary."""
        return [number for number in map(self._tokenizer().token_to_id, pieces) if number is not None]

    def _tokenizer(self, length: int | None = None, may_lower: bool = True) -> Any:
        """There is one for each setting, since changing a tokenizer would disturb another thread's call."""
        text = self._text
        key = (_UNLIMITED if text.chat and may_lower else length or text.max_length, text.lower_case and may_lower)
        if key not in self._tokenizers:
            markers = text.tokens.markers if text.tokens else ()
            self._tokenizers[key] = load_tokenizer(self.tokenizer_json, *key, markers)
        return self._tokenizers[key]

    def _encoded(
        self, entries: Sequence[Entry], length: int, may_lower: bool = True, with_offsets: bool = False
    ) -> list[Any]:
        tokenizer = self._tokenizer(length, may_lower)
        if (special := tokenizer.num_special_tokens_to_add(any(len(entry) == 2 for entry in entries))) > length:
            raise InputError(f"the model's {length} tokens cannot hold its {special} special ones")
        long = [_may_lose_much_of_both(entry, length) for entry in entries]
        usual = [
            entry if len(entry) == 2 else entry[0] for entry, is_long in zip(entries, long, strict=True) if not is_long
        ]
        encodings = iter((tokenizer.encode_batch if with_offsets else tokenizer.encode_batch_fast)(usual))
        return [
            self._long_pair(entry, length, may_lower) if is_long else next(encodings)
            for entry, is_long in zip(entries, long, strict=True)
        ]

    def _long_pair(self, pair: Entry, length: int, may_lower: bool) -> _PairIds:
        """The tokenizer would pair each piece cut off one text with each of the other's, which takes gigabytes."""
        first, second = self._tokenizer(_UNLIMITED, may_lower).encode_batch(pair, add_special_tokens=False)
        tokenizer = self._tokenizer(length, may_lower)
        side = tokenizer.truncation["direction"]
        # The longer one stays the longer, since that decides which of them keeps an odd token.
        first.truncate(length + 1 + (len(first) > len(second)), direction=side)
        second.truncate(length + 1, direction=side)
        whole = tokenizer.post_process(first, second)
        return _PairIds(whole.ids, whole.type_ids)

    def _prompt_length(self, prompt: str) -> int:
        """The tokens before the prompt count, and a special one that ends the sequence does not."""
        tokenizer = self._tokenizer()
        ids = tokenizer.encode(prompt).ids
        special = {number for number, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        return len(ids) - 1 if ids and ids[-1] in special else len(ids)

    def _expanded(self, encodings: list[Any], expansion: QueryExpansion) -> Tokens:
        if not (filler := self.ids_of([expansion.token])):
            raise BundleError(f"the model's vocabulary lacks {expansion.token!r}, with which it expands queries")
        tokens = _from_ids([each.ids + filler * (expansion.length - len(each)) for each in encodings])
        if not expansion.attend:
            own = np.repeat([len(each) for each in encodings], np.diff(tokens["offsets"]))
            tokens[HIDDEN_KEYS] = (_positions(tokens["offsets"]) >= own).astype(np.int64)
        return tokens

    def _through_chat(self, chat: ChatTemplate, entries: Sequence[Entry], prompt: str, length: int) -> Tokens:
        if prompt and chat.prompted is None:
            raise InputError("this model's chat template has no place for a prompt")
        tokenizer, system = self._tokenizer(), {"system": prompt} if prompt else {}
        roles = ("query", "document") if self._text.score else ("user",)

        def tokenised(some: Sequence[Entry]) -> list[list[int]]:
            filled = [chat.fill(system | dict(zip(roles, entry, strict=True))) for entry in some]
            return [each.ids for each in tokenizer.encode_batch_fast(filled, add_special_tokens=False)]

        # The model answers at the template's end, so a sequence that is cut gets that end back.
        ending = _common_ending(*tokenised([("0",) * len(roles), ("1 2 3 4",) * len(roles)]))[-length:]
        kept = slice(-length, None) if tokenizer.truncation["direction"] == "left" else slice(length)
        rows = tokenised(entries)
        return _from_ids([ids if len(ids) < length else ids[kept][: length - len(ending)] + ending for ids in rows])


def packed(encodings: Sequence[Any]) -> Tokens:
    types = itertools.chain.from_iterable(each.type_ids for each in encodings)
    return _from_ids([each.ids for each in encodings]) | {"token_type_ids": np.fromiter(types, np.int64)}


def part_of(batch: Mapping[str, Array], first: int, stop: int) -> dict[str, Array]:
    """These sequences of a batch of tokens."""
    offsets = batch["offsets"][first : stop + 1]
    part = {name: values[offsets[0] : offsets[-1]] for name, values in batch.items()}
    return part | {"offsets": offsets - offsets[0]}


def _from_ids(rows: Sequence[list[int]]) -> Tokens:
    ids = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
    offsets = np.fromiter(itertools.accumulate(map(len, rows), initial=0), np.int64)
    return {"input_ids": ids, "token_type_ids": np.zeros(len(ids), np.int64), "offsets": offsets}


def _may_lose_much_of_both(entry: Entry, length: int) -> bool:
    """Judged by characters, which is all that is known yet. Either answer gives the same tokens."""
    return len(entry) == 2 and min(map(len, entry)) > length // 4 and sum(map(len, entry)) > 4 * length


def _positions(offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.arange(offsets[-1]) - offsets[:-1].repeat(np.diff(offsets))


def _common_ending(one: list[int], other: list[int]) -> list[int]:
    """Empty if either list is nothing else."""
    for count, (mine, theirs) in enumerate(zip(reversed(one), reversed(other), strict=False)):
        if mine != theirs:
            return one[len(one) - count :]
    return []
