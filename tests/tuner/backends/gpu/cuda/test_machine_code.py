"""What Triton's compiler makes of the source. This needs no GPU."""

import dataclasses
import functools
import random
import re
import subprocess
import sys

import pytest
from cpus import operator
from expressions import OTHERS, RandomExpression
from gpus import every_operator, image_of
from typed_expressions import TypedExpression

from ragtune import RagtuneError
from ragtune.runtime.bundle import read_bundle
from tuner.backends import get_backend
from tuner.backends.gpu.cuda.compiler import check_launch

full = functools.partial(pytest.param, marks=pytest.mark.full)
BACKEND = get_backend("cuda")
ARCHITECTURES = ("sm_80", "sm_90", "sm_100")
HALVES = every_operator(dtype="bfloat16") | {
    "paged_attention": operator("paged_attention", heads=2, head_dim=16, page_size=4, dtype="bfloat16"),
    "moe": operator("moe", experts=4, top_k=2, features=16, hidden=16, dtype="bfloat16"),
    "embedding_bag": operator("embedding_bag", features=24, rows=50, dtype="bfloat16"),
    "expression": OTHERS["neighbour sum"],
}


def usual(dtype):
    return {
        "head 64": operator("attention", heads=12, head_dim=64, dtype=dtype),
        "feed-forward": operator(
            "linear", in_features=768, out_features=3072, bias=True, activation="gelu", dtype=dtype
        ),
        "experts": operator("grouped_matmul", groups=8, in_features=1024, out_features=2048, dtype=dtype),
        "head 128": operator("attention", heads=32, kv_heads=8, head_dim=128, causal=True, dtype=dtype),
        "head 32": operator("attention", heads=12, head_dim=32, dtype=dtype),
        "head 80": operator("attention", heads=4, head_dim=80, window=128, dtype=dtype),
        "head 256": operator("attention", heads=8, head_dim=256, causal=True, dtype=dtype),
        "pages": operator("paged_attention", heads=32, kv_heads=8, head_dim=128, page_size=16, dtype=dtype),
    }


def compiled(op, architecture, seed=None, **knobs):
    """The image, and the bytes that it spills. Its launches are checked here too, apart from the build's own check."""
    target = BACKEND.target_named(architecture)
    space = BACKEND.space(op, target, 1).fix(knobs)
    built = BACKEND.build(op, space.default if seed is None else space.sample(random.Random(seed)), target, 1)
    image, usage = image_of(built), read_bundle(built).manifest.libraries[0].provenance["assembler"]
    assert image.compiled.keys() == usage.keys() == {launch.kernel for launch in image.plan.launches}
    for launch in image.plan.launches:
        own = image.compiled[launch.kernel]
        assert own.cubin.startswith(b"\x7fELF") and f".target {architecture}" in own.ptx
        assert len(set(re.findall(rf"{launch.kernel}_param_\d+", own.ptx))) == len(launch.arguments)
        assert launch.shared_bytes <= target.shared_bytes and (launch.shared_bytes or "global_smem;" not in own.ptx)
    return "".join(each.ptx for each in image.compiled.values()), sum(each["spilled_bytes"] for each in usage.values())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", HALVES)
def test_every_operator_compiles_and_takes_what_its_launches_give(name, architecture):
    ptx, spilled = compiled(HALVES[name], architecture)
    assert not spilled
    if name in ("linear", "attention", "grouped_matmul", "vgemm", "trmm"):
        assert re.search(r"mma\.sync|wgmma|tcgen05\.mma", ptx)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype) if dtype == "bfloat16" and number < 4 else full(name, dtype)
        for dtype in ("bfloat16", "float16")
        for number, name in enumerate(usual(dtype))
    ],
)
def test_hopper_gets_wgmma_and_asynchronous_copies_with_no_spills(name, dtype):
    ptx, spilled = compiled(usual(dtype)[name], "sm_90")
    short = {"bfloat16": "bf16", "float16": "f16"}[dtype]
    assert re.search(rf"wgmma\.mma_async\S+f32\.{short}\.{short}", ptx) and "cp.async.cg" in ptx and not spilled


@pytest.mark.parametrize(
    ("fields", "knobs", "instruction"),
    [
        ({}, {}, None),
        ({"precision": "bfloat16"}, {"arithmetic": "tf32"}, "tf32.tf32"),
        ({"precision": "int8"}, {}, "s8.s8"),
    ],
)
def test_tensor_cores_follow_the_precision(fields, knobs, instruction):
    ptx, _ = compiled(operator("linear", in_features=1024, out_features=128, **fields), "sm_90", **knobs)
    assert set(re.findall(r"mma\S*?\.(tf32\.tf32|s8\.s8|b?f16\.b?f16)", ptx)) == {instruction} - {None}


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["sm_75", *ARCHITECTURES])
@pytest.mark.parametrize("name", every_operator())
def test_every_operator_compiles_in_float32_with_no_spills(name, architecture):
    ptx, spilled = compiled(every_operator()[name], architecture)
    assert not spilled and "mma" not in ptx


@pytest.mark.full
@pytest.mark.parametrize("seed", range(12))
def test_random_expressions_and_schedules_compile(seed):
    op = [RandomExpression(seed).operator, TypedExpression(seed).operator, [*HALVES.values()][seed // 3]][seed % 3]
    compiled(op, random.Random(seed).choice(ARCHITECTURES), seed)


def test_a_launch_that_does_not_fit_its_ptx_is_refused():
    op, target = HALVES["tradd"], BACKEND.target_named("sm_90")
    built = BACKEND.build(op, BACKEND.space(op, target, 1).default, target, 1)
    assert built == BACKEND.build(op, BACKEND.space(op, target, 1).default, target, 1)
    (launch,), (own,) = image_of(built).plan.launches, image_of(built).compiled.values()
    for change in ({"arguments": launch.arguments[:-2]}, {"arguments": launch.arguments[::-1]}, {"threads": 32}):
        with pytest.raises(RagtuneError, match="and its launch gives"):
            check_launch(dataclasses.replace(launch, **change), own.ptx)


_BUILD = """
import sys
from ragtune import Workload
from tuner.backends import get_backend

sys.modules.update(tvm=None, tvm_ffi=None, torch=None)
backend, op = get_backend("cuda"), Workload(operator={"kind": "tradd"}, shapes={"lengths": [3]}).operator
target = backend.target_named("sm_90")
backend.build(op, backend.space(op, target, 1).default, target, 1)
"""


def test_building_needs_no_tvm_and_leaves_no_cache(tmp_path):
    subprocess.run([sys.executable, "-c", _BUILD], env={"HOME": tmp_path, "TRITON_INTERPRET": "0"}, check=True)
    assert not list(tmp_path.iterdir())
