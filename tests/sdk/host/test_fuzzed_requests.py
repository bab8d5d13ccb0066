"""Whatever a request holds, each route answers it, or refuses it with a cause."""

import functools
import json

import pytest
from fastapi.testclient import TestClient
from fuzzing import edited, fuzz, spliced
from hosting import tiny_bundle
from hypothesis import strategies as st

import ragtune
from ragtune.host.app import create_app
from ragtune.host.forms import cohere, openai, tei
from ragtune.host.limits import Limits
from ragtune.host.state import Host

pytestmark = pytest.mark.full  # Its two models take seconds to build.

CUT = {"truncate": False, "truncation_direction": "right"}
EMBED = {"inputs": ["a b", ""], "normalize": False, "prompt_name": "query", "dimensions": 8, **CUT}
RERANK = {"query": "a", "texts": ["b c", "d"], "raw_scores": True, "return_text": True, **CUT}
PREDICT = {"inputs": [["a", "b"], ["c"]], "parameters": {"top_k": 1, "function_to_apply": "softmax"}, **CUT}
SIMILARITY = {"inputs": {"source_sentence": "a", "sentences": ["b", "c"]}, "parameters": CUT}
COHERE = {"model": "m", "query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, "return_documents": True}
OPENAI = {"model": "m", "input": ["a", "b"], "encoding_format": "base64", "dimensions": 8, "user": "u"}
REQUESTS = [
    (0, "/v1/embeddings", OPENAI),
    *((labels, path, COHERE) for labels in (0, 1) for path in ("/v1/rerank", "/v2/rerank")),
    *((0, path, EMBED) for path in ("/embed", "/")),
    *((labels, path, RERANK) for labels in (0, 1) for path in ("/rerank", "/")),
    *((1, path, PREDICT) for path in ("/predict", "/")),
    *((0, path, SIMILARITY) for path in ("/similarity", "/")),
]
"""The labels of a model that answers it, a path and a body."""


@functools.cache
def served(labels):
    host = Host(ragtune.load(tiny_bundle(labels), threads=1), Limits())
    return TestClient(create_app(host, None, exposed=False), "http://127.0.0.1")


def assert_answered_or_refused(labels, path, content):
    response = served(labels).post(path, content=content)
    assert response.status_code in (200, 400, 413, 422), response.text
    assert response.json()


def test_the_requests_that_are_edited_are_right_and_reach_every_route():
    for labels, path, fields in REQUESTS:
        assert served(labels).post(path, json=fields).status_code == 200, path
    assert [served(0).get(path).status_code for path in ("/health", "/info", "/metrics", "/lengths")] == [200] * 4
    assert {path for _, path, _ in REQUESTS} == {path for each in (cohere, openai, tei) for path in each.FORM.routes}


@fuzz(15, 500)
def test_an_edited_request_is_answered_or_refused(draw):
    labels, path, fields = draw(st.sampled_from(REQUESTS))
    assert_answered_or_refused(
        draw(st.sampled_from([labels, labels, 1 - labels])), path, json.dumps(edited(draw, fields))
    )


@fuzz(10, 200)
def test_a_damaged_request_is_answered_or_refused(draw):
    labels, path, fields = draw(st.sampled_from(REQUESTS))
    pieces = st.binary(max_size=3) | st.sampled_from([b"\\ud800", b"\\u0000", b"9" * 5000, b"[" * 5000, b"a " * 5000])
    assert_answered_or_refused(labels, path, spliced(draw, json.dumps(fields).encode(), pieces))
