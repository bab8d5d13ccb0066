"""The workloads and requests of which a release keeps a record."""

LINEAR = {"kind": "linear", "in_features": 8, "out_features": 12, "bias": True, "activation": "gelu"}
SAMPLE = {"batch_size": 4, "lengths": [12, 40, 7, 31, 7]}
_SHAPES = [
    {"lengths": [1]},
    {"batch_size": [1, 8, 32], "histogram": {"12": 5, "40": 1}},
    {"batch_size": {"1": 90, "64": 10}, "lengths": [3, 0, 9]},
    {"batches": [[3, 0, 9], [4, 4, 4]]},
    {"distribution": {"name": "lognormal", "median": 40, "sigma": 0.6, "max": 512}},
    {"distribution": {"name": "uniform", "min": 1, "max": 64}},
    {"distribution": {"name": "normal", "mean": 30, "std": 7.5, "max": 64}},
    {"distribution": {"name": "zipf", "exponent": 1.2, "max": 100}},
]
_ATTENTION = {"kind": "attention", "heads": 8, "head_dim": 64}
_OPERATORS = [
    LINEAR | {"precision": "int8"},
    LINEAR | {"dtype": "bfloat16", "bias": False, "activation": "none"},
    _ATTENTION | {"causal": True, "kv_heads": 2, "scale": 0.1, "window": 16, "dtype": "float16"},
    {"kind": "segment_reduce", "features": 16, "reduce": "mean"},
    {"kind": "segment_softmax", "features": 16},
    {"kind": "layer_norm", "features": 16, "eps": 1e-12},
    {"kind": "model", "digest": "ab" * 32},
    {"kind": "model", "digest": "ab" * 32, "precision": "int8", "calibration": "cd" * 32, "accelerator": "fpga"},
    {"kind": "model", "digest": "ab" * 32, "texts": "ef" * 32, "quality": 0.999},
    {"kind": "model", "digest": "ab" * 32, "precision": "bfloat16", "storage": "bfloat16"},
    _ATTENTION | {"window": [15, 15]},
    _ATTENTION | {"window": [None, 3]},
]
_OTHERS = [
    (_ATTENTION | {"cross": True}, {"lengths": [{"offsets": 12, "kv_offsets": 900}, {"offsets": 1, "kv_offsets": 3}]}),
    ({"kind": "vgemm"}, {"lengths": [{"m_offsets": 3, "n_offsets": 4, "k_offsets": 5}]}),
    *(({"kind": kind}, {"batch_size": 1, "lengths": [5, 9]}) for kind in ("trmm", "tradd", "trmul")),
]

TYPED = {
    "kind": "expression",
    "dims": {"j": "offsets", "d": 8, "k": 2},
    "inputs": {
        "q": ["b", "d"],
        "keys": {"dims": ["j", "d"], "dtype": "int8"},
        "age": {"dims": ["j"], "dtype": "int64"},
        "scale": [],
    },
    "compute": [
        "s[j] = scale * sum(d, q[b,d] * keys[j,d]) + age[j] % 3",
        "best[b,k] = topk(j, s[j], k)",
        "place[b,k] = argtopk(j, s[j], k)",
    ],
    "outputs": [{"name": "best", "dtype": "float32"}, "place"],
}
_SCATTER = {
    "kind": "expression",
    "dims": {"e": "offsets", "d": 8, "n": {"typical": 6}},
    "inputs": {"x": ["e", "d"], "col": {"dims": ["e"], "index_into": "n", "skip": -1}},
    "compute": ["out[col[e],d] += x[e,d]"],
}
_PAGED = {"kind": "paged_attention", "heads": 2, "kv_heads": 1, "head_dim": 8, "page_size": 4}
BUILT = {
    "scatter": (_SCATTER, SAMPLE),
    "paged": (_PAGED | {"lse": True, "softcap": 5.0}, {"lengths": [{"offsets": 2, "kv_offsets": 9}]}),
    "moe": ({"kind": "moe", "experts": 4, "top_k": 2, "features": 8, "hidden": 8}, SAMPLE),
    "int4": ({"kind": "linear", "in_features": 64, "out_features": 8, "weights": "int4", "group_size": 32}, SAMPLE),
    "bag": ({"kind": "embedding_bag", "features": 8, "rows": 10, "weighted": True}, SAMPLE),
}
"""Operators with their shapes, whose bundles are kept with the default schedule."""
HASHED = [
    *((_ATTENTION, each) for each in _SHAPES),
    *((each, SAMPLE) for each in (*_OPERATORS, TYPED)),
    *_OTHERS,
    *BUILT.values(),
]

LABELS = {"team": "search", "note": "a=b, é"}
TEXTS = ["the cat", "", "A longer one, with marks!"]
_QUERY, _DOCUMENTS = "a dog", ["the cat", "up a hill"]
HOST_REQUESTS = {
    "/v1/embeddings": {"model": "any", "input": _DOCUMENTS, "dimensions": 4, "encoding_format": "float"},
    "/v1/rerank": {"model": "any", "query": _QUERY, "documents": _DOCUMENTS, "top_n": 1, "return_documents": True},
    "/v2/rerank": {"model": "any", "query": _QUERY, "documents": _DOCUMENTS},
    "/embed": {"inputs": _DOCUMENTS, "dimensions": 4, "normalize": False, "truncate": True},
    "/rerank": {"query": _QUERY, "texts": _DOCUMENTS, "raw_scores": True, "return_text": True},
    "/similarity": {"inputs": {"source_sentence": _QUERY, "sentences": _DOCUMENTS}},
    "/": {"inputs": _QUERY},
}
