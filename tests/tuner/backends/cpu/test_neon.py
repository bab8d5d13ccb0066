"""NEON kernels: right under qemu, and with main loops that keep a core busy."""

import functools
import re
import subprocess

import pytest
from cpus import bundle, operator, schedule_for
from typed_expressions import TypedExpression

from ragtune import Workload
from ragtune.runtime.bundle import read_bundle
from tuner.backends.cpu.build import compile_plan
from tuner.backends.cpu.tiling import plan_of
from workers.devices.emulated import target_of
from workers.measuring import Checked, Measurer, Task

A72, A76, V1 = map(target_of, ("cortex-a72", "cortex-a76", "neoverse-v1"))
MULTIPLY = r"^\s+(fmla|sdot|bfdot|smmla)\s+(v\d+)"
full = functools.partial(pytest.param, marks=pytest.mark.full)


def linear(precision="float32", in_features=512, out_features=384):
    return operator("linear", in_features=in_features, out_features=out_features, precision=precision)


def attention(precision="float32", heads=2, head_dim=64, **fields):
    return operator("attention", heads=heads, head_dim=head_dim, precision=precision, **fields)


@pytest.fixture(scope="module")
def measurer():
    with Measurer() as measurer:
        yield measurer


def check(measurer, op, target, built):
    workload = Workload(
        operator=op, shapes={"batches": [[dict.fromkeys(op.offsets_arguments, n) for n in (5, 0, 41, 13)]]}
    )
    found = measurer.check(Task(workload, target), built)
    assert isinstance(found, Checked), found


@pytest.mark.parametrize(
    ("op", "target", "flags", "knobs"),
    [
        (linear("int8", 77, 21), V1, ("i8mm",), {"tile_rows": 5}),
        (attention("bfloat16", 1, 10, causal=True), V1, ("bf16",), {}),
        (linear("int8", 9, 4), A72, (), {}),
        full(linear("int8", 300, 30), V1, ("i8mm",), {"depth_block": 64}),
        full(attention("int8", 1, 20, causal=True), V1, ("bf16", "i8mm"), {}),
        full(linear("bfloat16", 35, 21), V1, ("bf16",), {"unroll": 2}),
    ],
)
def test_a_core_uses_the_dot_products_that_it_has(measurer, op, target, flags, knobs):
    built = bundle(op, target, **knobs)
    assert read_bundle(built).manifest.libraries[0].flags == flags
    check(measurer, op, target, built)


@pytest.mark.full
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("target", [A76, V1], ids=["a76", "v1"])
@pytest.mark.parametrize(
    "op",
    [
        attention("int8", 2, 6, kv_heads=1, window=9, causal=True),
        linear("int8", 70, 21),
        operator("grouped_matmul", groups=4, in_features=9, out_features=30),
    ],
    ids=lambda op: op.kind,
)
def test_random_schedules_are_right(measurer, op, target, seed):
    check(measurer, op, target, bundle(op, target, seed))


@pytest.mark.parametrize(
    ("op", "target"),
    [
        (TypedExpression(4).operator, A72),
        *(full(TypedExpression(seed).operator, A76) for seed in range(5, 12)),
        full(operator("paged_attention", heads=4, kv_heads=2, head_dim=8, page_size=4, lse=True), A76),
        full(operator("moe", experts=4, top_k=2, features=16, hidden=16, weights="int4", group_size=8), A76),
        *(
            full(
                operator("linear", in_features=96, out_features=21, weights=bits, group_size=32, precision=precision),
                V1,
            )
            for bits in ("int4", "int8")
            for precision in ("int8", "bfloat16")
        ),
    ],
    ids=lambda each: getattr(each, "kind", ""),
)
def test_integers_ranks_and_scatters_run_on_arm(measurer, op, target):
    check(measurer, op, target, bundle(op, target))


@functools.cache
def tile_loops(op, target):
    """The innermost loops that hold a whole default tile, longest first."""
    schedule = schedule_for(op, target)
    assembly = compile_plan(plan_of(op, schedule, target)).inspect_source("asm")
    branch = r"^\s+(?:b\.\w+\s+|cbn?z\s+\w+, )\1$"
    loops = [m[0] for m in re.finditer(rf"^(\.LBB\w+):(?:(?!^\.LBB).)*?{branch}", assembly, re.DOTALL | re.MULTILINE)]
    sums = schedule["tile_rows"] * schedule["tile_vectors"]
    whole = [loop for loop in loops if len(set(multiplies(loop))) >= sums]
    return sorted(whole, key=lambda loop: -len(multiplies(loop)))


def multiplies(loop):
    return re.findall(MULTIPLY, loop, re.MULTILINE)


@pytest.mark.parametrize(
    ("op", "target", "instruction", "count"),
    [
        (linear(), A76, "fmla", 1),
        (attention(), A76, "fmla", 2),
        (linear("int8"), A76, "sdot", 1),
        (linear("int8"), V1, "smmla", 1),
        (linear("bfloat16"), V1, "bfdot", 1),
    ],
)
def test_the_main_loops_hold_a_whole_tile_and_spill_nothing(op, target, instruction, count):
    loops = [loop for loop in tile_loops(op, target) if {name for name, _ in multiplies(loop)} == {instruction}]
    assert len(loops) >= count
    assert not any(re.search(r"\[sp|\[x29, #-", loop) for loop in loops)


def multiplies_a_cycle(loop, core):
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={core}", "-iterations=200"]
    report = subprocess.run(command, input=loop, capture_output=True, text=True, check=True).stdout
    return 200 * len(multiplies(loop)) / int(re.search(r"Total Cycles:\s+(\d+)", report)[1])


_ALONE = {
    "fmla": "v30.4s, v31.s[0]",
    "sdot": "v30.16b, v31.4b[0]",
    "smmla": "v30.16b, v31.16b",
    "bfdot": "v30.8h, v31.2h[0]",
}


@pytest.mark.parametrize(
    ("core", "precision", "instruction"),
    [
        ("cortex-a76", "float32", "fmla"),
        ("neoverse-n1", "float32", "fmla"),
        ("neoverse-n1", "int8", "sdot"),
        ("neoverse-v1", "float32", "fmla"),
        ("neoverse-v1", "int8", "smmla"),
        ("neoverse-v1", "bfloat16", "bfdot"),
    ],
)
def test_llvm_mca_puts_the_main_loop_near_the_peak(core, precision, instruction):
    """The peak is what the same model gives multiplies that wait for nothing. `pytest -s` shows the share."""
    peak = multiplies_a_cycle("".join(f" {instruction} v{n}.4s, {_ALONE[instruction]}\n" for n in range(28)), core)
    loop = tile_loops(linear(precision), target_of(core))[0]
    assert {name for name, _ in multiplies(loop)} == {instruction}
    share = multiplies_a_cycle(loop, core) / peak
    print(f"{core}: {share:.1%} of {peak:.2f} {instruction} a cycle, by llvm-mca's model")
    assert 0.85 <= share < 1.02
