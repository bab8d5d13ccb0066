"""Expressions that a rewrite applies to, at random sizes and in random forms."""

import random

from cpus import operator
from expressions import expression

WINDOWS = ["j <= i", "j < i", "j >= i", "j > i", "j <= i + 2", "j <= i and j > i - 7", "abs(i - j) < 40"]
WINDOWS += ["j <= i + len(j) - len(i)", "i + 3 <= j and j < i + 9"]


def _dims(rng, cross=None, **sizes):
    cross = rng.random() < 0.4 if cross is None else cross
    fixed = {name: rng.choice(choices) for name, choices in sizes.items()}
    return {"i": "offsets", "j": "other_offsets" if cross else "offsets", **fixed}


def _types(rng):
    return rng.choice([{}, {}, {}, {"dtype": "float16"}, {"precision": "bfloat16"}])


def scan(rng):
    op, term = rng.choice(["sum", "mean", "max", "min"]), rng.choice(["x[j,h,d]", "x[j,h,d] * w[j]", "tanh(x[j,h,d])"])
    total = f"{op}(j, {term}, {rng.choice(WINDOWS)})"
    value = rng.choice([total, f"{total} * y[i,h,d]", f"y[i,h,d] + {total}"])
    inputs = {"x": "jhd", "w": "j", "y": "ihd"}
    return expression(_dims(rng, h=[1, 3], d=[1, 5, 16, 70]), inputs, f"out[i,h,d] = {value}", **_types(rng))


def hoist(rng):
    forms = ["sum(j, y[i,d] * x[j,d]{})", "mean(j, x[j,d] / (2 + abs(y[i,d])){})", "max(j, x[j,d] - y[i,d]{})"]
    forms += ["min(j, y[i,d] + x[j,d]{})", "sum(j, y[i,d] - x[j,d])", "mean(j, x[j,d] + y[i,d] - 1)"]
    value = rng.choice(forms).format(rng.choice(["", f", {rng.choice(WINDOWS)}"]))
    return expression(_dims(rng, d=[1, 3, 20]), {"x": "jd", "y": "id"}, f"out[i,d] = {value}")


def reorder(rng):
    condition = rng.choice(["", "", *(f", {each}" for each in WINDOWS[:4])])
    features = rng.choice(["{}", "(1 + tanh({}))"])
    scores = f"s[h,i,j] = sum(d, {features.format('q[i,h,d]')} * {features.format('k[j,h,d]')}) * 0.25"
    value = f"sum(j, s[h,i,j] * v[j,h,e]{condition})"
    value += f" / (1 + sum(j, s[h,i,j]{condition}))" if "tanh" in features and rng.random() < 0.6 else ""
    dims = _dims(rng, False if condition else None, h=[1, 2], d=[5, 16, 24], e=[3, 16, 40])
    return expression(dims, {"q": "ihd", "k": "jhd", "v": "jhe"}, scores, f"out[i,h,e] = {value}", **_types(rng))


def _distances(rng, widths):
    forms = ["(x[i,d] - y[j,d]) * (x[i,d] - y[j,d])", "abs(w[d]) * (y[j,d] - x[i,d]) * (y[j,d] - x[i,d])"]
    forms += [
        "(x[i,d] + y[j,d]) * (x[i,d] - 2 * y[j,d] + 1)",
        "x[i,d] * x[i,d] - 2 * x[i,d] * y[j,d] + y[j,d] * y[j,d]",
    ]
    ends = ["out[i] = min(j, s[i,j])", "out[j] = max(i, s[i,j])", "out[i,j] = s[i,j]"]
    ends += ["out[i] = sum(j, exp(-abs(s[i,j]) / 50))", "out[b] = mean(i, min(j, s[i,j]))"]
    first, inputs = f"s[i,j] = sum(d, {rng.choice(forms)})", {"x": "id", "y": "jd", "w": "d"}
    return expression(_dims(rng, d=widths), inputs, first, rng.choice(ends), **_types(rng))


def expand(rng):
    return _distances(rng, [9, 16, 100, 600])


def unroll_sums(rng):
    return _distances(rng, [2, 3, 4, 7])


def share_rows(rng):
    group, kv_heads = rng.choice([2, 3, 7, 16]), rng.choice([1, 2])
    masks = rng.choice([{}, {"causal": True}, {"causal": True, "window": 90}, {"window": 5}])
    sizes = {"heads": group * kv_heads, "kv_heads": kv_heads, "head_dim": rng.choice([8, 24, 80])}
    return operator("attention", cross=True, **sizes, **masks, **_types(rng))


def split_block(rng):
    dims = _dims(rng, False, h=[1, 3], d=[1, 3, 8, 40], n=[{"typical": 9}])
    inputs = {"x": "jhd", "v": "jhd", "q": "bhd", "table": "nd", "ids": {"dims": ["j"], "index_into": "n"}}
    forms = [f"out[b,h,d] = {op}(j, x[j,h,d])" for op in ("sum", "mean", "max", "min")]
    forms += ["out[j,h,d] = softmax(j, x[j,h,d])", "out[j,h,d] = softmax(j, x[j,h,d], j % 3 != 1 and j > 70)"]
    forms += ["out[j,h,d] = x[j,h,d] - mean(j, x[j,h,d])", "out[b,d] = sum(j, x[j,0,0] * table[ids[j],d])"]
    forms += ["p[h,j] = softmax(j, sum(d, q[b,h,d] * x[j,h,d]) / 4); out[b,h,d] = sum(j, p[h,j] * v[j,h,d])"] * 2
    forms += ["out[b,h,d] = sum(j, x[j,h,0] * v[j,0,d], j > 5)"]
    return expression(dims, inputs, *rng.choice(forms).split("; "))


def route(rng):
    dims = {"i": "offsets", "e": rng.choice([1, 3, 70]), "k": rng.choice([1, 2, 5]), "f": rng.choice([8, 24]), "h": 16}
    stored = rng.choice(["float32", "float32", "int8", "int4"])
    inputs = {"x": "if", "up": {"dims": ["e", "h", "f"], "dtype": stored}, "down": "efh", "bias": "eh", "w": "ik"}
    inputs |= {"pick": {"dims": ["i", "k"], "index_into": "e", **rng.choice([{}, {"skip": -1}, {"skip": 0}])}}
    key = rng.choice(["pick[i,k]", "pick[i,k]", "pick[i,k] - 1", "(pick[i,k] + k) % 3"])
    first = f"u[i,k,h] = sum(f, {rng.choice(['x[i,f]', 'tanh(x[i,f])', 'x[i,f] * w[i,k]'])} * up[{key},h,f]) / 50"
    ends = [
        "out[i,k,h] = u[i,k,h] + i",
        f"out[i,f] = sum(k, w[i,k] * sum(h, gelu(u[i,k,h] + bias[{key},h]) * down[{key},f,h]))",
        f"out[b,f] = sum(i, sum(k, sum(h, u[i,k,h] * u[i,k,h] * down[{key},f,h])))",
        "out[i,f] = sum(h, sum(k, u[i,k,h]) * down[pick[i,0],f,h])",
    ]
    return expression(dims, inputs, first, rng.choice(ends))


MAKERS = {make.__name__: make for make in (route, scan, hoist, reorder, expand, unroll_sums, share_rows, split_block)}
"""By the rule's name."""


def drawn(rule, seed):
    return MAKERS[rule](random.Random(f"{rule}{seed}"))
