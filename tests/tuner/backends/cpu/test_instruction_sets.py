import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from kernels import BACKEND, HOST, assert_matches, bundle, inputs, operator, schedule_for

from ragtune import InputError
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.target import Target
from tuner.backends.cpu.build import compile_plan
from tuner.backends.cpu.linker import c_compiler
from tuner.backends.cpu.plan import Plan

NEON = Target(arch="aarch64", isa="neon", model="any", extensions=("asimddp",))
LINEAR = operator("linear", in_features=512, out_features=384)


@pytest.fixture(scope="module")
def run_on_arm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    subprocess.run([*c_compiler("aarch64"), Path(__file__).with_name("caller.c"), "-o", folder / "caller"], check=True)
    emulator = [] if HOST.arch == "aarch64" else ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]

    def run(built, arrays, out):
        contents = read_bundle(built)
        signature = contents.manifest.signature
        (folder / "kernel.so").write_bytes(*contents.binaries.values())
        files = {"out": out, **{name: arrays[name] for name in (*(x.name for x in signature.inputs), "offsets")}}
        for name, values in files.items():
            values.tofile(folder / name)
        words = [folder / "caller", folder / "kernel.so", "2", str(len(arrays["offsets"]) - 1), *files]
        subprocess.run([*emulator, *words], cwd=folder, check=True)
        return np.fromfile(folder / "out", out.dtype)

    return run


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize(
    ("op", "row"),
    [
        (operator("attention", heads=2, kv_heads=1, head_dim=18, causal=True), 36),
        (operator("linear", in_features=33, out_features=21, bias=True, activation="gelu"), 21),
        (operator("grouped_matmul", groups=4, in_features=9, out_features=30), 30),
        (operator("linear", in_features=70, out_features=21, precision="int8"), 21),
    ],
)
def test_neon_kernels_match(run_on_arm, op, row, seed):
    arrays = inputs(op, [5, 0, 101, 13])
    assert_matches(op, run_on_arm(bundle(op, NEON, seed), arrays, np.full(119 * row, np.nan, np.float32)), arrays)


@pytest.mark.parametrize(
    ("target", "multiply"),
    [
        (Target(arch="x86_64", isa="avx512"), r"vfmadd\w+\s.*%(zmm\d+)\n"),
        (Target(arch="x86_64", isa="avx2"), r"vfmadd\w+\s.*%(ymm\d+)\n"),
        (NEON, r"fmla\s+(v\d+)\.4s"),
    ],
    ids=["avx512", "avx2", "neon"],
)
def test_the_inner_loop_is_a_full_tile_of_multiply_adds_with_no_spills(target, multiply):
    schedule = schedule_for(LINEAR, target)
    assembly = compile_plan(Plan(LINEAR, schedule, target)).inspect_source("asm")
    loops = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)^\s+(?:j|b\.)\w+\s+\1$", assembly, re.DOTALL | re.MULTILINE)
    loop = max((body for _, body in loops), key=lambda body: len(set(re.findall(multiply, body))))
    assert len(set(re.findall(multiply, loop))) == schedule["tile_rows"] * schedule["tile_vectors"]
    assert not re.search(r"%rsp|\[sp", loop)


def test_the_baseline_uses_no_avx():
    target = Target(arch="x86_64", isa="sse2")
    op = operator("attention", heads=2, head_dim=20, causal=True)
    assembly = compile_plan(Plan(op, schedule_for(op, target), target)).inspect_source("asm")
    assert "mulps" in assembly
    assert not re.search(r"^\s+v[a-z]\w+\s|[yz]mm\d", assembly, re.MULTILINE)


def test_a_tile_that_needs_more_registers_than_there_are_is_refused():
    with pytest.raises(InputError, match="needs 29 registers of 16"):
        BACKEND.space(LINEAR, Target(arch="x86_64", isa="avx2"), 1).parse({"tile_rows": 6, "tile_vectors": 4})


def test_a_build_gives_the_same_bytes_every_time():
    assert BACKEND.build(LINEAR, schedule_for(LINEAR), HOST, 2) == bundle(LINEAR)
