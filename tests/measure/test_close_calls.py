"""The check excuses an element that hangs on rounding, and no other."""

import numpy as np
import pytest
from expressions import expression

from measure.case import Case
from measure.check import WrongResult
from measure.guards import Guarded
from tuner.ops import program_of


def verify(statement, x, result):
    program = program_of(expression({"j": "offsets", "k": 3}, {"x": "j"}, statement))
    arrays = {"x": np.array(x, np.float32), "offsets": np.array([0, len(x)])}
    case = Case(program, {"offsets": np.array([len(x)])}, {n: Guarded.holding(a) for n, a in arrays.items()}, 1e9)
    case.outs[0].array[...] = result
    case.verify([1.0])


NEARLY = [1, 5, 5.000001, 0]


@pytest.mark.parametrize(
    ("statement", "x", "excused", "wrong"),
    [
        ("out[b,k] = argtopk(j, exp(x[j]), k)", NEARLY, [1, 2, 0], [2, 1, 3]),
        ("out[b,k] = argtopk(j, x[j], k)", NEARLY, [2, 1, 0], [1, 2, 0]),
        ("out[b] = argmax(j, x[j])", [7, 7], 0, 1),
        ("out[j] = int(log(x[j]) / log(10))", [1000, 50], [3, 1], [3, 2]),
        ("out[j] = int(log(x[j]) / log(10))", [1000, 50], [2, 1], [2, 0]),
        ("out[j] = floor(x[j])", [3, 2.9999998], [3, 2], [3, 3]),
    ],
)
def test_only_a_close_call_on_a_computed_term_may_go_either_way(statement, x, excused, wrong):
    verify(statement, x, excused)
    with pytest.raises(WrongResult):
        verify(statement, x, wrong)
