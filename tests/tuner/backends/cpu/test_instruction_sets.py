import re

import pytest
from cpus import BACKEND, HOST, bundle, operator, schedule_for

from ragtune import InputError
from ragtune.runtime.target import Target
from tuner.backends.cpu.build import compile_plan
from tuner.backends.cpu.tiling import plan_of

LINEAR = operator("linear", in_features=512, out_features=384)
NEAREST = operator(
    "expression",
    dims={"i": "offsets", "j": "point_offsets", "d": 96},
    inputs={"x": ["i", "d"], "y": ["j", "d"]},
    compute=["out[i] = min(j, sum(d, (x[i,d] - y[j,d]) * (x[i,d] - y[j,d])))"],
)
"""What follows its tile has many constants, which compete with the sums for registers."""


@pytest.mark.parametrize(
    ("op", "target", "multiply"),
    [
        (LINEAR, Target(arch="x86_64", isa="avx512"), r"vfmadd\w+\s.*%(zmm\d+)\n"),
        (LINEAR, Target(arch="x86_64", isa="avx2"), r"vfmadd\w+\s.*%(ymm\d+)\n"),
        (NEAREST, Target(arch="x86_64", isa="avx2"), r"vfmadd\w+\s.*%(ymm\d+)\n"),
    ],
    ids=["avx512", "avx2", "avx2 with a long epilogue"],
)
def test_the_inner_loop_is_a_full_tile_of_multiply_adds_with_no_spills(op, target, multiply):
    schedule = schedule_for(op, target)
    assembly = compile_plan(plan_of(op, schedule, target)).inspect_source("asm")
    loops = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)^\s+j\w+\s+\1$", assembly, re.DOTALL | re.MULTILINE)
    loop = max((body for _, body in loops), key=lambda body: len(re.findall(multiply, body)))
    assert len(set(re.findall(multiply, loop))) == schedule["tile_rows"] * schedule["tile_vectors"]
    assert "%rsp" not in loop


def test_the_baseline_uses_no_avx():
    target = Target(arch="x86_64", isa="sse2")
    op = operator("attention", heads=2, head_dim=20, causal=True)
    assembly = compile_plan(plan_of(op, schedule_for(op, target), target)).inspect_source("asm")
    assert "mulps" in assembly
    assert not re.search(r"^\s+v[a-z]\w+\s|[yz]mm\d", assembly, re.MULTILINE)


def test_a_tile_that_needs_more_registers_than_there_are_is_refused():
    with pytest.raises(InputError, match="needs 29 registers of 16"):
        BACKEND.space(LINEAR, Target(arch="x86_64", isa="avx2"), 1).parse({"tile_rows": 6, "tile_vectors": 4})


def test_a_build_gives_the_same_bytes_every_time():
    assert BACKEND.build(LINEAR, schedule_for(LINEAR), HOST, 2) == bundle(LINEAR)
