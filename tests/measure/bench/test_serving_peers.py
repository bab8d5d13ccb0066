"""The peers of serving's operators, and of the language's types, ranks and scatters, against the reference."""

import json
import platform
import re
import subprocess
import sys

import numpy as np
import pytest
from pydantic import TypeAdapter

from measure.bench import peers
from measure.bench.agreement import gap_between
from ragtune.operators import Operator


def expression(dims, inputs, *compute, **fields):
    inputs = {name: list(of) if isinstance(of, str) else of for name, of in inputs.items()}
    return {"kind": "expression", "dims": {"j": "offsets", **dims}, "inputs": inputs, "compute": compute, **fields}


def typed(dims, dtype="int64"):
    return {"dims": list(dims), "dtype": dtype}


def graph_attention(leaky_relu):
    return expression(
        {**TABLE, "g": 3},
        {"value": "ngd", "left": "ng", "right": "bg", "col": COLUMN},
        "t[j,g] = right[b,g] + left[col[j],g]",
        f"w[j,g] = softmax(j, {leaky_relu})",
        "y[b,g,d] = sum(j, value[col[j],g,d] * w[j,g])",
    )


TABLE = {"n": {"typical": 30}, "d": 5}
COLUMN = {"dims": ["j"], "index_into": "n"}
HEADS = {"heads": 4, "kv_heads": 2, "head_dim": 16}
PAGED = {"kind": "paged_attention", "page_size": 4, **HEADS}
MOE = {"kind": "moe", "experts": 6, "top_k": 2, "features": 64, "hidden": 32}
LINEAR = {"kind": "linear", "in_features": 96, "out_features": 32}
TOP = "v[b,r] = topk(j, s[j], r)", "at[b,r] = argtopk(j, s[j], r)"
CASES = {
    "paged decoding": ("paged_attention", PAGED),
    "paged prefill": ("paged_attention", PAGED | {"window": 6, "softcap": 2.0, "cache_dtype": "bfloat16"}),
    "paged lse": ("paged_attention", PAGED | {"lse": True, "causal": False}),
    "soft cap": ("masked_attention", {"kind": "attention", **HEADS, "softcap": 1.5}),
    "lse": ("masked_attention", {"kind": "attention", **HEADS, "lse": True, "causal": True}),
    "two-sided window": ("masked_attention", {"kind": "attention", **HEADS, "window": [0, 3]}),
    "open window": (
        "masked_attention",
        {"kind": "attention", **HEADS, "window": [None, 2], "lse": True, "softcap": 3.0},
    ),
    "moe": ("moe", MOE),
    "moe of one token": ("moe", MOE | {"normalize": False}),
    "moe of int4": ("moe", MOE | {"weights": "int4", "group_size": 32}),
    "moe of int8": ("moe", MOE | {"weights": "int8", "group_size": 16, "precision": "int8"}),
    "int4": ("quantized", LINEAR | {"weights": "int4", "group_size": 32, "bias": True, "activation": "silu"}),
    "int4 in int8": ("quantized", LINEAR | {"weights": "int4", "group_size": 96, "precision": "int8"}),
    "int8": ("quantized", LINEAR | {"weights": "int8", "group_size": 96}),
    "int4 groups": ("quantized", LINEAR | {"kind": "grouped_matmul", "groups": 7, "weights": "int4", "group_size": 32}),
    **{
        f"{'weighted ' * weighted}bags, {reduce}": (
            "bags",
            {"kind": "embedding_bag", "features": 5, "rows": 30, "reduce": reduce, "weighted": weighted},
        )
        for reduce in ("sum", "mean", "max", "min")
        for weighted in (False, True)
    },
    "least row": ("segments", {"kind": "segment_reduce", "features": 5, "reduce": "min"}),
    "top-k": ("ranks", expression({"r": 4}, {"s": "j"}, *TOP, outputs=["at", "v"])),
    "top-k of rounded scores": ("ranks", expression({"r": 40}, {"s": "j"}, *TOP, dtype="bfloat16")),
    "top-k of features": ("ranks", expression({"r": 3, "f": 5}, {"s": "jf"}, "v[b,r,f] = topk(j, s[j,f], r)")),
    "argmax": ("ranks", expression({}, {"s": "j"}, "at[b] = argmax(j, s[j])")),
    "argmin": ("ranks", expression({"f": 5}, {"s": "jf"}, "at[b,f] = argmin(j, s[j,f])")),
    "max and argmax": (
        "ranks",
        expression(
            {"f": 5}, {"s": "jf"}, "v[b,f] = max(j, s[j,f])", "at[b,f] = argmax(j, s[j,f])", outputs=["v", "at"]
        ),
    ),
    "scatter-add": ("scatter_add", expression(TABLE, {"m": "jd", "col": COLUMN}, "y[col[j],d] += m[j,d]")),
    "scatter-add of numbers": ("scatter_add", expression({"n": 9}, {"m": "j", "col": COLUMN}, "y[col[j]] += m[j]")),
    "graph attention": ("graph_attention", graph_attention("maximum(0.2 * t[j,g], t[j,g])")),
    "graph attention by where": ("graph_attention", graph_attention("where(t[j,g] > 0, t[j,g], t[j,g] * 0.1)")),
    "a slope above one": ("general", graph_attention("maximum(2 * t[j,g], t[j,g])")),
    "skipped rows": (
        "general",
        expression(TABLE, {"x": "nd", "col": COLUMN | {"skip": 3}}, "y[b,d] = sum(j, x[col[j],d])"),
    ),
    "unchecked indices": ("general", expression(TABLE, {"x": "nd", "col": typed("j")}, "y[b,d] = sum(j, x[col[j],d])")),
    "a write in place": (
        "general",
        expression(TABLE, {"m": "jd", "col": COLUMN | {"skip": -1}}, "y[col[j],d] = m[j,d]"),
    ),
    "a scattered mean": (
        "general",
        expression(
            TABLE,
            {"x": "bd", "col": COLUMN},
            "total[col[j],d] += x[b,d]",
            "count[col[j]] += 1",
            "centre[n,d] = total[n,d] / maximum(count[n], 1)",
            "back[j,d] = centre[col[j],d]",
            outputs=["centre", {"name": "count", "dtype": "int64"}, "back"],
        ),
    ),
    "a scatter within segments": (
        "general",
        expression({"n": "nodes"}, {"m": "j", "col": COLUMN}, "y[col[j]] += m[j]"),
    ),
    "functions": (
        "general",
        expression(
            {"d": 5},
            {"x": "jd", "p": typed("j", "int32"), "scale": ""},
            "turn[j,d] = sin(x[j,d]) + cos(p[j] * pow(100, -d / 5)) + floor(x[j,d]) + pow(x[j,d], p[j] % 3)",
            "y[j,d] = scale * turn[j,d] + sigmoid(x[j,d]) + silu(p[j] % 2) + gelu(x[j,d]) + x[j,int(x[j,d] + 2)]",
        ),
    ),
    "integers": (
        "general",
        expression(
            {"i": "offsets"},
            {"t": typed("j"), "keep": typed("j", "bool"), "u": typed("j", "uint8")},
            "last[b] = max(j, t[j]) * 100000000000 + 1",
            "age[i] = sum(j, u[j] * u[j], j <= i) // (t[i] % 3) + where(keep[i], min(j, t[j], j < i), -u[i])",
            "old[i] = age[i] > 20000",
            outputs=[
                {"name": name, "dtype": dtype} for name, dtype in (("age", "int32"), ("old", "bool"), ("last", "int64"))
            ],
        ),
    ),
    "ranks of products": (
        "general",
        expression(
            {"i": "offsets", "d": 5, "r": 4},
            {"q": "bd", "keys": typed("jd", "int8"), "t": typed("j")},
            "s[j] = sum(d, q[b,d] * keys[j,d])",
            *TOP,
            "earlier[i,r] = argtopk(j, t[j], r, j < i)",
            "least[i] = argmin(j, t[j], j > i)",
            "total[i] = logsumexp(j, s[j], j < i)",
            outputs=["v", "at", "earlier", "least", "total"],
        ),
    ),
}
LENGTHS = ([5, 0, 70, 1, 9, 8, 2], [7, 4, 75, 6, 9, 18, 3])
OWN_LENGTHS = {
    "paged decoding": ([1] * 4, [7, 1, 33, 8]),
    "paged lse": ([1, 0, 3, 2], [7, 4, 0, 8]),
    "moe of one token": ([1],),
    "least row": ([5, 1, 9],),
    "argmax": ([5, 70, 1, 9],),
}


def runs_here(library, engine):
    """Builds of PyTorch for ARM lack MKL, and oneDNN has bfloat16 only on some processors."""
    import torch

    if platform.machine() != "x86_64":
        return not re.search("MKL|oneDNN", engine.name)
    return library != peers.BFLOAT16 or "oneDNN" not in engine.name or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def try_every_peer():
    from measure.bench.implementation import of_engine
    from measure.bench.layouts import RaggedBatch, for_peers, variants
    from tuner.ops import program_of
    from tuner.ops.reference import reference
    from tuner.ops.samples import sample_inputs

    for case, (_, spec) in CASES.items():
        operator = TypeAdapter(Operator).validate_python(spec)
        program, lengths = program_of(operator), map(np.array, OWN_LENGTHS.get(case, LENGTHS))
        arrays = sample_inputs(program, dict(zip(program.offsets, lengths, strict=False)))
        expected = [reference(program, arrays, name).reshape(-1) for name in program.outputs]
        constants = for_peers({name: arrays.pop(name) for name in list(arrays) if program.is_constant(name)})
        batch = RaggedBatch(arrays, arrays.pop(program.offsets[0]), program.offsets[0])
        gaps = {}
        for library in peers.installed():
            for engine in peers.engines(library, operator, constants, 1):
                if runs_here(library, engine):
                    prepared = of_engine(engine, variants(engine.layouts[0], len(batch.lengths))[0])(batch)
                    prepared()  # A second call must not see what the first left.
                    gaps[f"{library} {engine.layouts[0]} {engine.name}"] = gap_between(prepared.output(), expected)
        yield case, gaps


@pytest.fixture(scope="module")
def entries():
    # PyTorch stays out of this process, where other tests load TVM.
    return json.loads(subprocess.run([sys.executable, "-P", __file__], stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("case", CASES)
def test_an_operator_goes_to_peers_that_heed_all_its_fields(case):
    family, spec = CASES[case]
    assert peers.family_of(TypeAdapter(Operator).validate_python(spec))[0] == family


@pytest.mark.parametrize("case", CASES)
def test_every_engine_gives_the_references_results(entries, case):
    tolerance = 3e-2 if "precision" in CASES[case][1] else 1e-4
    assert entries[case]
    assert {label: gap for label, gap in entries[case].items() if not gap <= tolerance} == {}


@pytest.mark.parametrize(
    ("case", "variant"),
    [
        ("paged decoding", "GroupQueryAttention"),
        ("paged decoding", "gather of pages"),
        ("moe", "MoE"),
        ("moe of int4", "QMoE"),
        ("int4", "MatMulNBits at accuracy_level 0"),
        ("int4 in int8", "MatMulNBits at accuracy_level 4"),
        ("scatter-add", "index_add_"),
        ("graph attention", "scatter form"),
    ],
)
def test_a_librarys_own_operator_takes_part(entries, case, variant):
    assert any(variant in label for label in entries[case])


def test_no_peer_rounds_to_int8_unless_the_operator_may(entries):
    assert not any("accuracy_level 4" in label for label in entries["int4"])


def test_each_result_is_judged_on_its_own_scale():
    large, small = np.float32([1e6, 0]), np.float32([1, -np.inf])
    assert gap_between([large, small], [large, small]) == 0
    assert gap_between([large, small + 0.5], [large, small]) == 0.5
    assert not gap_between([large, np.float32([1, 0])], [large, small]) < 1
    assert not gap_between([large], [large, small]) < 1


def test_integers_are_compared_exactly():
    stamps = np.arange(4) + 2**40
    assert gap_between([stamps + (stamps == 2**40)], [stamps]) == 0.25


if __name__ == "__main__":
    print(json.dumps(dict(try_every_peer())))
