"""The forms of text-embeddings-inference, and those that huggingface_hub's `InferenceClient` sends to one."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import PositiveInt

from ragtune.errors import InputError
from ragtune.host.forms.base import Body, Form
from ragtune.host.tasks import Activation, Tasks
from ragtune.runtime.text_answers import best_first
from ragtune.runtime.text_arguments import Entry

_ERROR_TYPES = {429: "Overloaded", 500: "Backend"}


class _Truncating(Body):
    truncate: bool | None = None
    truncation_direction: Literal["right", "Right"] | None = None

    @property
    def may_truncate(self) -> bool:
        return self.truncate is not False


class _Embed(_Truncating):
    inputs: Any
    normalize: bool | None = None
    prompt_name: str | None = None
    dimensions: int | None = None
    encoding_format: Literal["float"] | None = None


class _Rerank(_Truncating):
    query: str
    texts: Any
    raw_scores: bool | None = None
    return_text: bool | None = None


class _Parameters(Body):
    top_k: PositiveInt | None = None
    function_to_apply: Activation | None = None


class _Predict(_Truncating):
    inputs: Any
    raw_scores: bool | None = None
    parameters: _Parameters | None = None
    """`InferenceClient` always sends it, and wants a list of labels for each input even if there is one."""


class _Sentences(Body):
    source_sentence: str
    sentences: Any


class _Similarity(Body):
    inputs: _Sentences
    parameters: _Truncating | None = None


async def _embed(tasks: Tasks, fields: Any) -> Any:
    body = _Embed.model_validate(fields)
    vectors, _ = await tasks.embed(
        tasks.texts(body.inputs, "inputs"),
        prompt_name=body.prompt_name,
        dimensions=body.dimensions,
        normalize=body.normalize is not False,
        truncate=body.may_truncate,
    )
    return vectors


async def _rerank(tasks: Tasks, fields: Any) -> Any:
    body = _Rerank.model_validate(fields)
    texts = tasks.texts(body.texts, "texts")
    scores, _ = await tasks.rank(body.query, texts, raw=bool(body.raw_scores), truncate=body.may_truncate)
    return [
        {"index": at, "score": float(scores[at]), **({"text": texts[at][0]} if body.return_text else {})}
        for at in best_first(scores, None)
    ]


async def _predict(tasks: Tasks, fields: Any) -> Any:
    """`inputs` is a text, a list of one text or a pair, or a batch of such lists."""
    body = _Predict.model_validate(fields)
    parameters = body.parameters or _Parameters()
    if body.raw_scores and parameters.function_to_apply:
        raise InputError("give raw_scores or function_to_apply, not both")
    if is_batch := isinstance(body.inputs, list) and any(isinstance(each, list) for each in body.inputs):
        tasks.count(body.inputs, "inputs")
        entries = [_sequence(tasks, each, f"inputs[{at}]") for at, each in enumerate(body.inputs)]
    else:
        entries = [_sequence(tasks, body.inputs, "inputs")]
    activation = "none" if body.raw_scores else parameters.function_to_apply
    labels = await tasks.classify(entries, activation=activation, top_k=parameters.top_k, truncate=body.may_truncate)
    return labels if is_batch or body.parameters else labels[0]


def _sequence(tasks: Tasks, given: Any, name: str) -> Entry:
    texts = tasks.texts(given, name)
    if len(texts) > 2:
        raise InputError(f'{name} must be a text or a pair, not {len(texts)} texts: a batch is [["one"], ["two"], ...]')
    return tuple(text for (text,) in texts)


async def _similarity(tasks: Tasks, fields: Any) -> Any:
    body = _Similarity.model_validate(fields)
    truncate = (body.parameters or _Truncating()).may_truncate
    sentences = tasks.texts(body.inputs.sentences, "inputs.sentences")
    vectors, _ = await tasks.embed([(body.inputs.source_sentence,), *sentences], truncate=truncate)
    return vectors[1:] @ vectors[0]


async def _by_model(tasks: Tasks, fields: Any) -> Any:
    """An `InferenceClient` that is given the server's address sends every task there."""
    given = fields if isinstance(fields, dict) else {}
    if "query" in given:
        return await _rerank(tasks, fields)
    if isinstance(given.get("inputs"), dict):
        return await _similarity(tasks, fields)
    return await (_predict if tasks.text.score else _embed)(tasks, fields)


def _error(status: int, message: str) -> dict[str, Any]:
    return {"error": message, "error_type": _ERROR_TYPES.get(status, "Validation")}


FORM = Form(
    {"/embed": _embed, "/rerank": _rerank, "/predict": _predict, "/similarity": _similarity, "/": _by_model},
    422,
    _error,
)
