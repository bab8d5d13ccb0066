"""The tokens that are matched whole before text is split, from four files, with transformers' precedence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, RootModel

from tuner.graph.frontends.files import Files, join
from tuner.graph.frontends.tokenizer_classes import Json, TokenizerClass, TokenizerConfig

Vocabulary = RootModel[dict[str, int]]
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class _Token(BaseModel):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False


def _token(given: str | Json, **more: Any) -> _Token:
    return _Token.model_validate(({"content": given} if isinstance(given, str) else given) | more)


class AddedTokens:
    def __init__(self, files: Files, folder: str, config: TokenizerConfig, saved: Json, kind: TokenizerClass | None):
        settings = dict(config.model_extra or {})
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
        by_id = {int(number): _token(one) for number, one in (settings.get("added_tokens_decoder") or {}).items()}
        is_legacy = "added_tokens_decoder" not in settings
        if is_legacy and files.has(name := join(folder, "special_tokens_map.json")):
            settings |= files.settings(name, RootModel[Json]).root
            extra = extra or settings.get("extra_special_tokens")
        named = {role: settings.get(f"{role}_token", kind and kind.tokens.get(role)) for role in _ROLES}
        self.roles = {role: _token(one, special=True) for role, one in named.items() if one}
        own = [one for key, one in settings.items() if key.endswith("_token") and isinstance(one, str)]
        declared = list(extra.values() if isinstance(extra, dict) else extra or ())
        listed = declared or settings.get("additional_special_tokens") or (kind.extra_tokens if kind else ())
        if kind and kind.has_sentinels and not listed:
            listed = [f"<extra_id_{number}>" for number in range(config.extra_ids)]
        specials = [*self.roles.values(), *(_token(one, special=True) for one in (*own, *listed))]
        if is_legacy and files.has(name := join(folder, "added_tokens.json")):
            contents = {_token(one).content for one in declared} | {one.content for one in self.roles.values()}
            added = files.settings(name, Vocabulary).root
            by_id |= {number: _token(one, special=one in contents) for one, number in added.items()}
        in_file = {one["id"]: _token(one) for one in saved.get("added_tokens") or ()}
        if is_legacy:
            by_id |= in_file
        ordered = [*(() if kind else in_file.values()), *(by_id[number] for number in sorted(by_id))]
        self._tokens = {one.content: one for one in ordered}
        self.listed = set(self._tokens)
        """Those that a file gives an id."""
        for one in specials:
            if kind and kind.resets_special_tokens:
                self._tokens[one.content] = _token(one.content, special=True)
            else:
                self._tokens.setdefault(one.content, one)

    def numbered(self, vocabulary: Mapping[str, int]) -> list[Json]:
        """As tokenizer.json lists them. Those that the vocabulary lacks follow it."""
        special = {one.content for one in self.roles.values()}
        listed, following = [], len(vocabulary)
        for content, token in self._tokens.items():
            is_special = token.special or content in special
            normalized = not is_special if token.normalized is None else token.normalized
            fields = {"id": vocabulary.get(content, following), "special": is_special, "normalized": normalized}
            listed.append(token.model_dump() | fields)
            if content not in vocabulary:
                following += 1
        return listed
