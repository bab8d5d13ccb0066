"""Lowering keeps every result of a program, whatever else is fused around it."""

import pytest

from tuner.lowering.fusion import fuse
from tuner.lowering.nest import build_nest
from tuner.lowering.stages import Contraction, SoftmaxContraction
from tuner.ops.ir import Dim, Tensor
from tuner.ops.parser import Result, parse_program

DIMS = [Dim("i", offsets="offsets"), Dim("j", offsets="offsets"), Dim("d", size=16), Dim("e", size=16)]
INPUTS = [Tensor("x", ("i", "d")), Tensor("w", ("e", "d"))]
ATTENTION = [
    "s[i,j] = sum(d, x[i,d] * x[j,d])",
    "p[i,j] = softmax(j, s[i,j])",
    "y[i,e] = sum(j, p[i,j] * x[j,e])",
    "z[i,e] = tanh(y[i,e])",
]


def nest_of(compute, results, fusion="rows"):
    program = parse_program(DIMS, INPUTS, compute, results=dict.fromkeys(results, Result("bfloat16")))
    return build_nest(*fuse(program), fusion, tokens=True, side_by_side=True)


@pytest.mark.parametrize("fusion", ["none", "rows", "segment"])
@pytest.mark.parametrize("results", ["sz", "zp", "yz", "spyz", "p"])
def test_each_result_is_written_once_and_never_read(results, fusion):
    nest = nest_of(ATTENTION, results, fusion)
    written = [stage.target for stage in nest.stages if stage.target.name in set(results)]
    assert sorted(tensor.name for tensor in written) == sorted(results)
    assert {tensor.dtype for tensor in written} == {"bfloat16"}
    for group in nest.groups:
        assert set(results).isdisjoint(group.sources | nest.private(group))


def test_a_result_that_is_read_again_is_computed_once_and_as_fast():
    assert [type(stage) for stage in nest_of(ATTENTION, "yz").stages].count(SoftmaxContraction) == 1
    layer = ["y[i,e] = sum(d, x[i,d] * w[e,d])", "z[i] = max(e, y[i,e])"]
    assert [type(stage) for stage in nest_of(layer, "yz").stages].count(Contraction) == 1
