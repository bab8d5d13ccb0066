"""Every engine, in every layout, against the reference: a peer that is set up wrongly would flatter the bundle."""

import json
import subprocess
import sys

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


def try_every_peer():
    import numpy as np

    from ragtune import Workload
    from service.bench import peers
    from service.bench.layouts import Batch
    from service.bench.screening import Screening
    from tuner.ops import program_of
    from tuner.ops.reference import reference
    from tuner.ops.samples import sample_inputs

    for spec in OPERATORS:
        operator = Workload.parse({"operator": spec, "shapes": {"batch_size": 6, "lengths": [1]}}).operator
        program = program_of(operator)
        arrays = sample_inputs(program, {"offsets": np.array([5, 0, 17, 1, 9, 9])})
        expected = reference(program, arrays).reshape(41, -1)
        constants = {name: arrays.pop(name) for name in ("weight", "bias") if name in arrays}
        batch = Batch(arrays, arrays.pop("offsets"))
        yield [
            each.entry.model_dump()
            for library in peers.LIBRARIES
            for each in Screening([batch], expected, 1e-6, "thorough").run(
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


if __name__ == "__main__":
    print(json.dumps(list(try_every_peer())))
