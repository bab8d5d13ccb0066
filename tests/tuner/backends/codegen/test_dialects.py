"""Every function of the expression language reaches every target."""

import cpus
import gpus
import pytest
from expressions import expression

from tuner.ops.ir import FUNCTIONS

_OPERANDS = {1: "2 + tanh(x[i,d])", 2: "x[i,d], y[i,d]", 3: "x[i,d] < 0, x[i,d], y[i,d]"}
_FLOORED = ["(d - i) // 3", "(d - i) % 3", "(100 * (d - i)) // 700"]


def sum_of(functions):
    calls = [f"{name}({_OPERANDS[FUNCTIONS[name]]})".replace("pow(x[i,d]", "pow(1 + abs(x[i,d])") for name in functions]
    return expression({"i": "offsets", "d": 20}, {"x": "id", "y": "id"}, f"out[i,d] = {' + '.join(calls + _FLOORED)}")


EVERY_FUNCTION = sum_of(FUNCTIONS)


def test_every_function_matches_the_reference_on_the_cpu():
    cpus.check(EVERY_FUNCTION, cpus.bundle(EVERY_FUNCTION), [[3, 30]])


@pytest.mark.parametrize("backend", ["opencl", "cuda"])
def test_every_function_matches_the_reference_on_a_gpu(backend):
    gpus.check(EVERY_FUNCTION, gpus.kernel(EVERY_FUNCTION, backend), [[3, 30]])
