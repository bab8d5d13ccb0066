"""Cohere's form of reranking."""

from __future__ import annotations

import uuid
from typing import Any

from pydantic import PositiveInt

from ragtune.errors import InputError
from ragtune.host.forms.base import Body, Form
from ragtune.host.tasks import Tasks
from ragtune.runtime.text_answers import best_first


class _Rerank(Body):
    query: str
    documents: Any
    top_n: PositiveInt | None = None
    return_documents: bool | None = None


async def _rerank(tasks: Tasks, fields: Any) -> dict[str, Any]:
    body = _Rerank.model_validate(fields)
    tasks.count(body.documents, "documents")
    documents = tasks.texts([_text(document, at) for at, document in enumerate(body.documents)], "documents")
    scores, tokens = await tasks.rank(body.query, documents)
    results = []
    for at in best_first(scores, body.top_n):
        returned = {"document": {"text": documents[at][0]}} if body.return_documents else {}
        results.append({"index": at, "relevance_score": float(scores[at]), **returned})
    return {"id": str(uuid.uuid4()), "results": results, "meta": {"tokens": {"input_tokens": tokens}}}


def _text(document: Any, at: int) -> Any:
    """Cohere too ranks an object by its `text` alone."""
    if not isinstance(document, dict):
        return document
    if "text" not in document:
        raise InputError(f"documents[{at}] must be a string, or an object with the field text")
    return document["text"]


FORM = Form({"/v1/rerank": _rerank, "/v2/rerank": _rerank}, 400, lambda status, message: {"message": message})
