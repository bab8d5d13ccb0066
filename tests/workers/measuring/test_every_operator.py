"""A right kernel must pass the board's check, whatever the operator. If the default fails, so does the job."""

import pytest
from cpus import HOST, bundle, operator
from expressions import ATTENTIONS, OTHERS

from ragtune import Workload
from workers.measuring import Checked, Measurer, Task

QUICK = {
    "sharp int8": operator("attention", heads=2, head_dim=128, scale=1.0, precision="int8"),
    "sharp bfloat16": operator("attention", heads=2, head_dim=128, scale=1.0, precision="bfloat16", causal=True),
    "float16": operator("linear", in_features=40, out_features=5, dtype="float16", activation="gelu"),
    "one output": operator("segment_reduce", features=1, dtype="bfloat16"),
    "decoding": operator("attention", heads=2, head_dim=16, cross=True, causal=True, window=20),
    "vgemm": operator("vgemm"),
    "trmm": operator("trmm"),
    "neighbour sum": OTHERS["neighbour sum"],
}
REST = {
    **{kind: operator(kind, features=10) for kind in ("segment_softmax", "layer_norm")},
    "tradd": operator("tradd"),
    "max": operator("segment_reduce", features=3, reduce="max"),
    "narrow int8": operator("linear", in_features=5, out_features=4, precision="int8", activation="relu"),
    **ATTENTIONS,
    **OTHERS,
}


@pytest.fixture(scope="module")
def measurer():
    with Measurer() as started:
        yield started


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.full) for n in REST if n not in QUICK)])
def test_the_default_and_the_baseline_pass_the_check(measurer, name):
    op = (REST | QUICK)[name]
    lengths = [{each: length + n for n, each in enumerate(op.offsets_arguments)} for length in (3, 40, 90)]
    task = Task(Workload.parse({"operator": op.canonical(), "shapes": {"lengths": lengths}}), HOST, 1)
    for target in (HOST, HOST.baseline()):
        outcome = measurer.check(task, bundle(op, target))
        assert isinstance(outcome, Checked), outcome
