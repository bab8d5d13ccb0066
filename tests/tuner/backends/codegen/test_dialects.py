"""Every function of the expression language reaches every target."""

import cpus
import gpus
import pytest
from expressions import expression

from tuner.ops.ir import FUNCTIONS

_OPERANDS = {1: "2 + tanh(x[i,d])", 2: "x[i,d], y[i,d]", 3: "x[i,d] < 0, x[i,d], y[i,d]"}
_CALLS = [f"{name}({_OPERANDS[count]})" for name, count in FUNCTIONS.items()]
_FLOORED = ["(d - i) // 3", "(d - i) % 3", "(100 * (d - i)) // 700"]
EVERY_FUNCTION = expression(
    {"i": "offsets", "d": 20}, {"x": "id", "y": "id"}, f"out[i,d] = {' + '.join(_CALLS + _FLOORED)}"
)


def test_every_function_matches_the_reference_on_the_cpu():
    cpus.check(EVERY_FUNCTION, cpus.bundle(EVERY_FUNCTION), [[3, 30]])


@pytest.mark.parametrize("backend", ["opencl", "cuda"])
def test_every_function_matches_the_reference_on_a_gpu(backend):
    gpus.check(EVERY_FUNCTION, gpus.kernel(EVERY_FUNCTION, backend), [[3, 30]])
