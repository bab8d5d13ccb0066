"""The operators of serving, recommendation and graphs, at the sizes that they are timed at."""

from __future__ import annotations

from benchmarks.algorithm_cases import Case, Size, decoding, power_law
from benchmarks.cases import Shapes, expression, lognormal, uniform

_ZIPF = {"name": "zipf", "exponent": 1.1}
_NODES = 50_000


def _tokens(count: int) -> Shapes:
    return {"batch_size": 1, "lengths": [count]}


def _skewed(shapes: Shapes, name: str) -> Shapes:
    return shapes | {"indices": {name: _ZIPF}}


_INT4 = {"kind": "linear", "in_features": 2048, "out_features": 2048, "weights": "int4"}
_ROWS = {str(rows): Size({}, _tokens(rows)) for rows in (1, 8, 512)}
_CANDIDATES = {"1024x300": Size({}, lognormal(1024, 300, 0.8, 5000))}
_MESSAGES = lognormal(8192, 16, 0.8, 1000)
_NODE_INDICES = {"dims": ["e"], "index_into": "n"}

CASES = {
    "paged_decoding": Case(
        {"kind": "paged_attention", "page_size": 16},
        {"32over8x128": decoding(32, 8, 128, 32)},
        named_peers=("GroupQueryAttention", "gather of pages"),
        relatives={
            "contiguous": {"kind": "attention", "cross": True, "causal": True, "page_size": None},
            "bfloat16": {"cache_dtype": "bfloat16"},
        },
    ),
    "moe": Case(
        {"kind": "moe", "experts": 64, "top_k": 8, "features": 1024, "hidden": 512},
        {
            **{str(tokens): Size({}, _tokens(tokens)) for tokens in (1, 16, 512)},
            "512-zipf": Size({}, _skewed(_tokens(512), "router_logits")),
        },
        named_peers=("MoE",),
    ),
    "int4": Case(_INT4, _ROWS, named_peers=("MatMulNBits at accuracy_level 0",)),
    "int4_in_int8": Case(_INT4 | {"precision": "int8"}, _ROWS, named_peers=("MatMulNBits at accuracy_level 4",)),
    "top8": Case(
        expression(
            {"j": "offsets", "k": 8},
            {"scores": ["j"]},
            "best[b,k] = topk(j, scores[j], k)",
            "place[b,k] = argtopk(j, scores[j], k)",
            outputs=["best", "place"],
        ),
        _CANDIDATES,
    ),
    "argmax": Case(expression({"j": "offsets"}, {"scores": ["j"]}, "place[b] = argmax(j, scores[j])"), _CANDIDATES),
    "argmax_features": Case(
        expression({"j": "offsets", "d": 64}, {"x": ["j", "d"]}, "place[b,d] = argmax(j, x[j,d])"),
        {"64": Size({}, lognormal(512, 60, 0.8, 2000))},
    ),
    "scatter_add": Case(
        expression(
            {"e": "offsets", "n": {"typical": _NODES}, "d": 64},
            {"x": ["e", "d"], "col": _NODE_INDICES},
            "out[col[e],d] += x[e,d]",
        ),
        {"uniform": Size({}, _MESSAGES), "zipf": Size({}, _skewed(_MESSAGES, "col"))},
        named_peers=("index_add_",),
    ),
    "graph_attention": Case(
        expression(
            {"e": "offsets", "n": {"typical": _NODES}, "h": 4, "d": 16},
            {"x": ["n", "h", "d"], "a_src": ["n", "h"], "a_dst": ["b", "h"], "src": _NODE_INDICES},
            "z[e,h] = a_src[src[e],h] + a_dst[b,h]",
            "p[e,h] = softmax(e, maximum(z[e,h], 0.2 * z[e,h]))",
            "out[b,h,d] = sum(e, p[e,h] * x[src[e],h,d])",
        ),
        {"4x16": Size({}, power_law(_NODES))},
        named_peers=("scatter form",),
    ),
    "embedding_bag": Case(
        {"kind": "embedding_bag", "features": 64, "rows": 1_000_000},
        {"zipf": Size({}, _skewed(uniform(4096, 1, 64), "indices"))},
    ),
}
