from pathlib import Path

import cpus
import gpus
import pytest
from apart import run_tests
from graphs import model_bundle

from tuner.graph.builder import Builder
from tuner.graph.ir import TOKENS, TensorType


@pytest.mark.full
def test_what_pytorch_records_around_a_call_is_right_or_refused(tmp_path):
    sizes, builder = {"in_features": 8, "out_features": 8}, Builder()
    graph = builder.finish({"y": builder.add("tanh", builder.input("x", TensorType((TOKENS, 8))))})
    for name, built in {
        "cpu": cpus.bundle(cpus.operator("linear", **sizes)),
        "bfloat16": cpus.bundle(cpus.operator("linear", dtype="bfloat16", **sizes)),
        "opencl": gpus.bundle(cpus.operator("linear", **sizes), "opencl"),
        "model": model_bundle(graph),
    }.items():
        (tmp_path / name).write_bytes(built)
    run_tests(Path(__file__).with_name("in_pytorch.py"), tmp_path)
