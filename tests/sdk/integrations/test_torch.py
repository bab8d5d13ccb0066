"""Builds the bundles for with_torch.py, and runs that in a process of its own: PyTorch must not share one with TVM."""

import pickle
from pathlib import Path

import cpus
import gpus
import pytest
from apart import run_tests
from expressions import expression
from graphs import encoder, model_bundle

from ragtune.runtime.bundle import read_bundle
from tuner.graph.builder import Builder
from tuner.graph.ir import TOKENS, TensorType

RAGGED = {"i": "offsets", "d": 4}
QUICK = {
    "linear": cpus.operator("linear", in_features=8, out_features=8, bias=True),
    "ranks": expression(
        {**RAGGED, "k": 2},
        {"x": ["i", "d"], "scale": [], "shift": {"dims": [], "dtype": "int32"}},
        "s[i] = scale * sum(d, x[i,d]) + shift",
        "place[b,k] = argtopk(i, s[i], k)",
        outputs=["s", "place"],
    ),
}
OPERATORS = QUICK | {
    "bfloat16": cpus.operator("linear", in_features=8, out_features=5, dtype="bfloat16"),
    "attention": cpus.operator("attention", heads=2, head_dim=8, cross=True, lse=True),
    "bag": cpus.operator("embedding_bag", features=4, rows=11),
    "grouped": cpus.operator("grouped_matmul", groups=3, in_features=8, out_features=4),
    "scatter": expression(
        {**RAGGED, "n": {"typical": 7}},
        {"x": ["i", "d"], "col": {"dims": ["i"], "index_into": "n"}},
        "out[col[i],d] += x[i,d]",
    ),
    "pairs": expression(
        {**RAGGED, "j": "other"}, {"x": ["i", "d"], "y": ["j", "d"]}, "s[i,j] = sum(d, x[i,d] * y[j,d])"
    ),
    "spread": expression(RAGGED, {"x": ["b", "d"]}, "y[i,d] = x[b,d] + i"),
    "tradd": cpus.operator("tradd"),
    "trmm": cpus.operator("trmm"),
}
BATCHES = [([3, 0, 2], [1, 4, 2]), ([2, 5, 4], [3, 3, 5]), ([6, 1, 2, 7], [2, 2, 9, 1]), ([], []), ([0, 0], [0, 0])]


def write_cases(folder, operators):
    """Each bundle, and its batches."""
    for name, operator in operators.items():
        signature = read_bundle(cpus.bundle(operator)).manifest.signature
        batches = [
            {
                rows: (lengths * 3)[: signature.segments or len(lengths)]
                for rows, lengths in zip(signature.offsets, both, strict=False)
            }
            for both in BATCHES
            if both[0] or not signature.segments
        ]
        (folder / f"{name}.ragtune").write_bytes(cpus.bundle(operator))
        (folder / f"{name}.batches").write_bytes(pickle.dumps([cpus.inputs(operator, each) for each in batches]))


def test_a_module_works_eagerly_compiled_and_exported(tmp_path):
    write_cases(tmp_path, QUICK)
    run_tests(Path(__file__).with_name("with_torch.py"), tmp_path, "not full")


@pytest.mark.full
def test_every_kind_of_signature_does(tmp_path):
    write_cases(tmp_path, OPERATORS)
    (tmp_path / "encoder").write_bytes(model_bundle(encoder(layers=1)))
    (tmp_path / "opencl").write_bytes(gpus.bundle(QUICK["linear"], "opencl"))
    builder = Builder()
    total = builder.add("add", *(builder.input(name, TensorType((TOKENS, 4))) for name in ("x.0", "x.1")))
    (tmp_path / "tuple").write_bytes(model_bundle(builder.finish({"y": total})))
    run_tests(Path(__file__).with_name("with_torch.py"), tmp_path)
