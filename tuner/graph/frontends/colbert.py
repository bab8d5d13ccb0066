"""Late-interaction models, as sentence-transformers, PyLate or Stanford's ColBERT saved them."""

from __future__ import annotations

import string
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from ragtune.errors import InputError
from ragtune.runtime.text_settings import QueryExpansion, TokenVectors
from tuner.graph.architectures.base import Network
from tuner.graph.frontends.files import Files
from tuner.graph.frontends.sentence import MODEL_CONFIG, STANFORD_METADATA, Expansion, Layout, Lengths
from tuner.graph.frontends.sentence_modules import add_modules, normalize, truncate
from tuner.graph.frontends.tokenizer_roles import special_tokens, tokenizer_setting

TOKEN_EMBEDDINGS = "token_embeddings"

_QUERY_LENGTH = 32
"""ColBERT's, where a file gives none."""


class _Mask(BaseModel):
    skiplist_words: list[str] | None = None
    skiplist_tasks: list[str] | str | None = None
    keep_only_token_ids: list[NonNegativeInt] | None = None


class _PyLate(Lengths):
    query_prefix: str | None = None
    document_prefix: str | None = None
    skiplist_words: list[str] | None = None
    do_query_expansion: bool | None = None
    attend_to_expansion_tokens: bool | None = None
    attend_to_mask_tokens: bool | None = None


class _Stanford(BaseModel):
    query_token_id: str | None = None
    doc_token_id: str | None = None
    query_maxlen: PositiveInt | None = None
    doc_maxlen: PositiveInt | None = None
    attend_to_mask_tokens: bool | None = None
    mask_punctuation: bool = True


@dataclass(frozen=True)
class Colbert:
    """What the three layouts come to."""

    markers: dict[str, str]
    """What comes before a query, and before a document."""
    lengths: Lengths
    mask: _Mask

    @property
    def hides_keys(self) -> bool:
        expansion = self.lengths.query_expansion
        return expansion is not None and not expansion.attend


def read_colbert(files: Files, layout: Layout) -> Colbert:
    return _listed(files, layout) if layout.is_listed else _stanford(files.settings(STANFORD_METADATA, _Stanford))


def add_token_vectors(network: Network[Any], files: Files, layout: Layout, hidden: str) -> str:
    builder = network.builder
    if layout.is_listed:
        x, _ = add_modules(builder, files, layout.modules, hidden, TOKEN_EMBEDDINGS)
    else:
        x = network.dense("linear", hidden, bias=False)
    if _lists_every_step(layout) and not layout.model.truncate_dim:
        return x
    return normalize(builder, truncate(builder, x, layout.model.truncate_dim))


def text_settings(files: Files, layout: Layout, colbert: Colbert, longest: int) -> dict[str, Any]:
    """The fields of `Text` that are ColBERT's own."""
    prompts = {name: prompt or "" for name, prompt in layout.model.prompts.items()}
    prompts |= {side: marker + prompts.get(side, "").removeprefix(marker) for side, marker in colbert.markers.items()}
    query_length, expansion = colbert.lengths.query_length, None
    if given := colbert.lengths.query_expansion:
        expansion = _expansion(files, layout, given, longest)
        query_length = given.length if given.strategy == "fixed" else query_length and max(query_length, given.length)
    sides = ["document"] if colbert.mask.skiplist_tasks is None else colbert.mask.skiplist_tasks
    tokens = TokenVectors(
        output=TOKEN_EMBEDDINGS,
        markers=tuple(filter(None, colbert.markers.values())),
        expansion=expansion,
        skiplist=tuple(colbert.mask.skiplist_words or ()),
        skiplist_sides=(sides,) if isinstance(sides, str) else tuple(sides),
        document_ids=tuple(colbert.mask.keep_only_token_ids or ()),
    )
    return {
        "tokens": tokens,
        "prompts": prompts,
        "query_length": query_length,
        "document_length": colbert.lengths.document_length,
        "similarity": "meanmaxsim" if layout.model.similarity_fn_name == "meanmaxsim" else "maxsim",
    }


def _lists_every_step(layout: Layout) -> bool:
    """PyLate and Stanford's code skip tokens and normalise without a module that says so."""
    return layout.model.model_type == "MultiVectorEncoder"


def _listed(files: Files, layout: Layout) -> Colbert:
    pylate = files.settings(MODEL_CONFIG, _PyLate)
    given = pylate.model_fields_set
    lengths = {name: getattr(pylate, name) for name in Lengths.model_fields}
    if given and "query_expansion" not in given and pylate.do_query_expansion is not False:
        attend = pylate.attend_to_expansion_tokens or pylate.attend_to_mask_tokens
        length = pylate.query_length or _QUERY_LENGTH
        lengths["query_expansion"] = Expansion(strategy="fixed", length=length, attend=bool(attend))
    own = layout.transformer
    lengths |= {name: getattr(own, name) for name in own.model_fields_set & lengths.keys()}
    prefixes = {"query": pylate.query_prefix, "document": pylate.document_prefix}
    markers = {side: prefix for side, prefix in prefixes.items() if prefix}
    masks = [files.settings(module.config, _Mask) for module in layout.modules if module.kind == "MultiVectorMask"]
    if not _lists_every_step(layout):
        masks.append(_Mask(skiplist_words=_punctuation() if pylate.skiplist_words is None else pylate.skiplist_words))
    if len(masks) != 1:
        raise InputError(f"a model that gives a vector for each token must have one MultiVectorMask, not {len(masks)}")
    return Colbert(markers, Lengths(**lengths), masks[0])


def _stanford(metadata: _Stanford) -> Colbert:
    markers = {"query": metadata.query_token_id or "[unused0]", "document": metadata.doc_token_id or "[unused1]"}
    length, attend = metadata.query_maxlen or _QUERY_LENGTH, bool(metadata.attend_to_mask_tokens)
    expansion = Expansion(strategy="fixed", length=length, attend=attend)
    return Colbert(
        {side: f"{marker} " for side, marker in markers.items()},
        Lengths(document_length=metadata.doc_maxlen, query_expansion=expansion),
        _Mask(skiplist_words=_punctuation() if metadata.mask_punctuation else []),
    )


def _punctuation() -> list[str]:
    return list(string.punctuation)


def _expansion(files: Files, layout: Layout, given: Expansion, longest: int) -> QueryExpansion:
    special = special_tokens(files, layout.folder)
    if not (token := given.token or special.get("mask") or special.get("eos")):
        raise InputError(
            "the model expands its queries, but names no token for it, and its tokenizer has no mask_token"
        )
    if given.length > longest:
        raise InputError(f"the model expands its queries to {given.length} tokens, but has positions for {longest}")
    if tokenizer_setting(files, layout.folder, "padding_side") == "left":
        raise InputError("expanding queries on the left (the tokenizer's padding_side) is not supported")
    return QueryExpansion(token=token, length=given.length, attend=given.attend)
