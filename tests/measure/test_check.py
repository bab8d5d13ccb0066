import math

import numpy as np
import pytest

from measure.case import Case
from measure.check import Reference, WrongResult, difference
from measure.guards import Guarded
from tuner.ops.ir import Dim, Tensor
from tuner.ops.parser import Result, parse_program


def test_the_worst_element_is_named_by_its_place_in_the_whole_output():
    reference, output = Reference(np.array([1, 3]), np.array([[1.0, -4.0], [2.0, 0.0]])), np.zeros((4, 2))
    output[[1, 3]] = [[1.0, -4.0], [2.0, 0.02]]
    assert reference.check(output, 1e-2) == pytest.approx(0.005)
    with pytest.raises(WrongResult, match=r"out\[3, 1\] is 0.02 where the reference has 0: 5.0e-03 of"):
        reference.check(output, 1e-3)


def test_a_nan_passes_only_where_the_reference_has_one():
    reference = Reference(np.arange(2), np.array([np.nan, 1.0]))
    assert reference.check(np.array([np.nan, 1.0]), 0.0) == 0
    with pytest.raises(WrongResult, match=r"out\[1\] is nan"):
        reference.check(np.array([0.0, np.nan]), 1.0)


def test_two_outputs_do_not_agree_if_either_has_a_nan():
    clean, spoilt = np.ones(2), np.array([1.0, np.nan])
    assert math.isnan(difference(clean, spoilt)) and math.isnan(difference(spoilt, clean))


def test_each_result_of_a_call_is_held_to_its_own_bound():
    dims, results = [Dim("i", offsets="offsets")], {"rough": "bfloat16", "exact": "float32"}
    program = parse_program(
        dims,
        [Tensor("x", ("i",))],
        ["rough[i] = x[i]", "exact[i] = 2 * x[i]"],
        results={n: Result(t) for n, t in results.items()},
    )
    x = np.array([1, 2, 3], np.float32)
    inputs = {"x": Guarded.holding(x), "offsets": Guarded.holding(np.array([0, 3]))}
    case = Case(program, {"offsets": np.array([3])}, inputs, math.inf)
    rough, exact = (out.array for out in case.outs)
    rough[...], exact[...] = x * 1.005, 2 * x
    assert case.verify(case.scales) == pytest.approx(5e-3, rel=0.5)
    exact *= 1.005
    with pytest.raises(WrongResult, match="where the reference has 6"):
        case.verify(case.scales)


def test_no_difference_is_printed_without_a_sign():
    assert f"{difference(np.ones(3), np.ones(3)):.1e}" == "0.0e+00"
