"""The outputs that answer for a model's texts, and the settings with which a bundle reads them.

Each function here gives the fields of `Text` that are its own, and `describe_text` adds those that all models have.
"""

from __future__ import annotations

from typing import Any

from ragtune.errors import InputError
from ragtune.runtime.text_settings import PROMPT_MASK, ChatTemplate, Tagging, Text
from tuner.graph.architectures.base import IDS, width_of
from tuner.graph.builder import Builder
from tuner.graph.frontends.chat_template import UnusableTemplate, read_chat_template
from tuner.graph.frontends.files import Files
from tuner.graph.frontends.pooling import add_pooling, add_splade_pooling, read_pooling
from tuner.graph.frontends.sentence import EMBEDDING, Layout
from tuner.graph.frontends.sentence_modules import SCORES, activation_of, add_modules, truncate
from tuner.graph.frontends.tokenizer_roles import special_tokens, tokenizer_setting

LOGITS, SPARSE = "logits", "sparse_embedding"

Fields = dict[str, Any]

_PROBLEMS = {"multi_label_classification": "multi_label", "regression": "regression"}
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")


def add_pooled(
    builder: Builder, files: Files, layout: Layout, hidden: str, longest: int, *, may_add_input: bool
) -> tuple[dict[str, str], Fields]:
    """An embedding, or the scores of a cross-encoder whose head is made of modules."""
    pooling = read_pooling(files, layout)
    mask = builder.input(PROMPT_MASK, IDS) if may_add_input and not pooling.include_prompt else None
    pooled = add_pooling(builder, pooling, hidden, longest, mask)
    x, feature = add_modules(builder, files, layout.modules[1:], pooled, EMBEDDING)
    if feature == SCORES:
        return {LOGITS: x}, ranking_fields(layout, width_of(builder, x)) | {"include_prompt": pooling.include_prompt}
    return {EMBEDDING: truncate(builder, x, layout.model.truncate_dim)}, embedding_fields(files, layout)


def add_sparse(builder: Builder, files: Files, layout: Layout, logits: str) -> tuple[dict[str, str], Fields]:
    fields = {
        "sparse": SPARSE,
        "max_active_dims": layout.model.max_active_dims,
        "similarity": _similarity(layout, "dot"),
    }
    return {SPARSE: add_splade_pooling(builder, files, layout, logits)}, fields


def embedding_fields(files: Files, layout: Layout) -> Fields:
    include_prompt = read_pooling(files, layout).include_prompt
    return {"embedding": EMBEDDING, "include_prompt": include_prompt, "similarity": _similarity(layout, "cosine")}


def ranking_fields(layout: Layout, width: int) -> Fields:
    """For scores that no classification head gives."""
    return {"score": LOGITS, "activation": _activation(layout, width), "problem": "ranking"}


def classifier_fields(layout: Layout, width: int) -> Fields:
    problem = _PROBLEMS.get(layout.network.problem_type or "", "single_label")
    return ranking_fields(layout, width) | {"problem": problem, "labels": _labels(layout, width)}


def tagger_fields(files: Files, layout: Layout, width: int) -> Fields:
    tagging = Tagging(output=LOGITS, unknown_token=special_tokens(files, layout.folder).get("unk"))
    return {"tagging": tagging, "labels": _labels(layout, width)}


def describe_text(files: Files, layout: Layout, longest: int, own: Fields) -> Text:
    transformer, is_scorer = layout.transformer, "score" in own
    fields: Fields = {
        "max_length": transformer.max_seq_length or tokenizer_setting(files, layout.folder, "model_max_length"),
        "lower_case": transformer.do_lower_case,
        "prompts": {name: prompt or "" for name, prompt in layout.model.prompts.items()},
        "query_length": transformer.query_length,
        "document_length": transformer.document_length,
        "chat": _chat_template(files, layout, own),
    } | own
    fields["max_length"] = int(min(fields["max_length"] or longest, longest))
    fields |= {name: min(fields[name], longest) for name in ("query_length", "document_length") if fields[name]}
    # Empty prompts for the two sides go without saying.
    prompts = fields.pop("prompts")
    named = {name: one for name, one in prompts.items() if one or (name not in ("query", "document") or is_scorer)}
    text = Text(**fields, prompts=named, prompt=prompts.get(layout.model.default_prompt_name, ""))
    if text.prompt and text.chat and text.chat.prompted is None:
        raise UnusableTemplate("it has no place for the model's default prompt")
    if transformer.query_expansion and not text.tokens:
        raise InputError("query_expansion is supported only in a model that gives a vector for each token")
    if text.chat and text.tokens and text.tokens.expansion:
        raise UnusableTemplate("the model also expands its queries")
    return text


def _chat_template(files: Files, layout: Layout, own: Fields) -> ChatTemplate | None:
    try:
        return read_chat_template(files, layout, ("query", "document") if "score" in own else ("user",))
    except UnusableTemplate:
        # A classifier may only have inherited a language model's template. Its pipeline does not use it.
        if "labels" in own and not layout.is_listed:
            return None
        raise


def _similarity(layout: Layout, default: str) -> str:
    name = layout.model.similarity_fn_name
    return name if name in _SIMILARITIES else default


def _labels(layout: Layout, width: int) -> tuple[str, ...]:
    if not (named := layout.network.id2label):
        return ()
    if named.keys() != set(range(width)):
        raise InputError(f"the model has {width} labels, but the id2label of its config.json is for {sorted(named)}")
    labels = tuple(str(named[number]) for number in range(width))
    return () if labels == tuple(f"LABEL_{number}" for number in range(width)) else labels


def _activation(layout: Layout, width: int) -> str:
    config = layout.network
    path = (
        layout.model.activation_fn
        or config.sentence_transformers.get("activation_fn")
        or config.sbert_ce_default_activation_function
    )
    if not path:
        return "sigmoid" if width == 1 else "none"
    if (activation := activation_of(str(path))) not in (None, "sigmoid"):
        raise InputError(f"a cross-encoder's activation must be Identity or Sigmoid, not {path!r}")
    return activation or "none"
