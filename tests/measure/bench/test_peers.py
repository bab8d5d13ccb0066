"""Every engine, in every layout, against the reference: a peer that is set up wrongly would flatter the bundle."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

OPERATORS = [
    {"kind": "attention", "heads": 2, "head_dim": 16},
    {"kind": "attention", "heads": 4, "head_dim": 16, "kv_heads": 2, "causal": True, "scale": 0.5},
    {"kind": "grouped_matmul", "groups": 6, "in_features": 24, "out_features": 40},
    *(
        {"kind": "linear", "in_features": 24, "out_features": 40, "bias": bias, "activation": activation}
        for activation, bias in [("none", False), ("relu", True), ("gelu", True), ("gelu_tanh", True), ("silu", False)]
    ),
]
EXAMPLES = Path(__file__).parents[3] / "examples"
OTHERS = [
    {"kind": "attention", "heads": 2, "kv_heads": 1, "head_dim": 16, "cross": True, "causal": True},
    {"kind": "attention", "heads": 2, "head_dim": 16, "window": 4},
    *({**spec, "precision": "bfloat16"} for spec in (OPERATORS[0], OPERATORS[2], OPERATORS[5])),
    *({"kind": "segment_reduce", "features": 12, "reduce": reduce} for reduce in ("sum", "mean", "max")),
    *({"kind": kind, "features": 12} for kind in ("segment_softmax", "layer_norm")),
    *({"kind": kind} for kind in ("vgemm", "trmm", "tradd", "trmul")),
    *(
        json.loads((EXAMPLES / f"{name}.json").read_text())["operator"]
        for name in ("late_interaction", "neighbour_sum", "projected_attention")
    ),
]


def try_every_peer():
    import numpy as np
    from pydantic import TypeAdapter

    from measure.bench import peers
    from measure.bench.layouts import RaggedBatch
    from measure.bench.screening import Screening
    from ragtune.operators import Operator
    from tuner.ops import program_of
    from tuner.ops.reference import reference
    from tuner.ops.samples import sample_inputs

    for spec in OPERATORS + OTHERS:
        operator = TypeAdapter(Operator).validate_python(spec)
        program = program_of(operator)
        lengths = np.array([5, int(spec in OTHERS), 17, 1, 9, 9][: operator.segments])
        arrays = sample_inputs(program, {name: lengths + 3 * n for n, name in enumerate(program.offsets)})
        expected = [reference(program, arrays).reshape(-1)]
        constants = {name: arrays.pop(name) for name in list(arrays) if re.fullmatch("weight|bias|[wb][qkvo]", name)}
        batch = RaggedBatch(arrays, arrays.pop(program.offsets[0]), program.offsets[0])
        yield [
            each.entry.model_dump()
            for library in peers.LIBRARIES
            for each in Screening([batch], expected, program.tolerance, "thorough").run(
                library, peers.engines(library, operator, constants, 1)
            )
        ]


@pytest.fixture(scope="module")
def entries():
    # PyTorch stays out of this process, where other tests load TVM.
    return json.loads(subprocess.run([sys.executable, "-P", __file__], stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("number", range(len(OPERATORS)))
def test_every_peer_computes_the_operator(entries, number):
    # Builds of PyTorch for ARM lack MKL, and its jagged attention has no causal form on a CPU.
    for entry in entries[number]:
        causal_jagged = OPERATORS[number].get("causal") and entry["layout"] == "jagged"
        may_be_missing = causal_jagged or entry["variant"].startswith(("MKL", "oneDNN"))
        assert entry["seconds"] or (may_be_missing and entry["note"].startswith("does not run")), entry
    timed = {(entry["library"], entry["layout"]) for entry in entries[number] if entry["seconds"]}
    assert timed >= {("pytorch", "loop"), ("pytorch", "padded"), ("onnxruntime", "padded")}


@pytest.mark.parametrize("number", range(len(OTHERS)))
def test_the_other_kinds_have_peers_that_agree(entries, number):
    tried = [entry for entry in entries[len(OPERATORS) + number] if not entry["variant"].startswith(("MKL", "oneDNN"))]
    assert tried
    assert all(entry["seconds"] for entry in tried), tried
    assert any(entry["library"] == "pytorch_bfloat16" for entry in tried) == ("precision" in OTHERS[number])


if __name__ == "__main__":
    print(json.dumps(list(try_every_peer())))
