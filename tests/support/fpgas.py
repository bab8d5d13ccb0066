"""Small accelerators that several tests share, so that each is compiled once."""

import functools

import numpy as np
import pytest
from pydantic import TypeAdapter

from ragtune import load
from ragtune.operators import Operator
from tuner.backends.fpga.backend import FpgaBackend
from tuner.backends.fpga.chains import chain_operator
from tuner.backends.fpga.parts import PARTS
from tuner.ops import program_of
from tuner.ops.reference import reference
from tuner.ops.samples import sample_inputs

SMALL = PARTS["xc7z010"].target
"""Its default array is 8 × 4."""
CHAIN = chain_operator([20, 50, 12], [True, False], ["gelu", "relu"])
FOLDING = {"columns0": 2, "columns1": 1, "fifo_words": 4}


@pytest.fixture(scope="session", autouse=True)
def hardware_cache(tmp_path_factory, _no_settings_from_outside):
    root = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        shared = root.parent if root.name.startswith("popen-") else root
        patch.setenv("RAGTUNE_HARDWARE_CACHE", str(shared / "hardware"))
        yield


def operator_of(kind, inputs, outputs, **fields):
    sizes = {"in_features": inputs, "out_features": outputs}
    return TypeAdapter(Operator).validate_python({"kind": kind, "precision": "int8", **sizes, **fields})


linear = functools.partial(operator_of, "linear")
grouped = functools.partial(operator_of, "grouped_matmul")


def build(operator, target=SMALL, **knobs):
    backend = FpgaBackend()
    return backend.build(operator, backend.space(operator, target, 1).parse(knobs), target, 1)


def kernel_of(operator, target=SMALL, **knobs):
    return load(build(operator, target, **knobs), device="fpga")


def arguments(operator, lengths, seed=0):
    return sample_inputs(program_of(operator), {"offsets": np.array(lengths, np.int64)}, seed)


def error_of(operator, arrays, result):
    expected = reference(program_of(operator), arrays)
    return np.abs(result - expected).max(initial=0) / np.abs(expected).max(initial=1e-30)
