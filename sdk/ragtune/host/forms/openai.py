"""OpenAI's form of embeddings."""

from __future__ import annotations

import base64
from typing import Any, Literal

from ragtune.host.forms.base import Body, Form
from ragtune.host.tasks import Tasks

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


class _Embeddings(Body):
    input: Any
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    user: str | None = None


async def _embeddings(tasks: Tasks, fields: Any) -> dict[str, Any]:
    body = _Embeddings.model_validate(fields)
    vectors, tokens = await tasks.embed(tasks.texts(body.input, "input"), dimensions=body.dimensions)
    as_text = body.encoding_format == "base64"
    data = [
        {"object": "embedding", "index": at, "embedding": base64.b64encode(row.tobytes()).decode() if as_text else row}
        for at, row in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "data": data, "model": body.model or "ragtune", "usage": usage}


def _error(status: int, message: str) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


FORM = Form({"/v1/embeddings": _embeddings}, 400, _error)
