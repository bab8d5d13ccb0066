"""CUDA with no GPU: NVRTC compiles it for real, and a simulator runs its source for the results alone."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
from cpus import inputs, operator
from expressions import OTHERS
from gpus import SIMULATOR, batches, check, every_operator, kernel, run, simulated_cupy

from measure.candidates.writing import cuda_target
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.executors.gpu.plan import GpuImage
from tuner.backends import get_backend

BACKEND = get_backend("cuda")
HALVES = every_operator(dtype="bfloat16")
PRODUCTS = ("linear", "attention", "grouped_matmul", "vgemm", "trmm")
USUAL = {
    "head 64": operator("attention", heads=12, head_dim=64, dtype="bfloat16"),
    "head 128": operator("attention", heads=32, kv_heads=8, head_dim=128, causal=True, dtype="bfloat16"),
    "head 64 float32": operator("attention", heads=12, head_dim=64),
    "head 128 float32": operator("attention", heads=8, head_dim=128, causal=True),
    "feed-forward": operator("linear", in_features=768, out_features=3072, activation="gelu", dtype="bfloat16"),
}


def compiled(op, architecture):
    target = cuda_target(architecture)
    bundle = read_bundle(BACKEND.build(op, BACKEND.space(op, target, 1).default, target, 1))
    (library,) = bundle.manifest.libraries
    image, usage = GpuImage.from_bytes(bundle.binaries[library.digest]), library.provenance["assembler"]
    assert image.cubin.startswith(b"\x7fELF")
    assert usage.keys() == {launch.kernel for launch in image.plan.launches}
    # An array that is not in registers shows as stack, and not as a spill.
    assert {(each["spilled_bytes"], each["stack_bytes"]) for each in usage.values()} == {(0, 0)}
    return image


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", [*every_operator(), "expression"])
def test_every_default_compiles_with_no_spills(name, architecture):
    compiled((every_operator() | {"expression": OTHERS["neighbour sum"]})[name], architecture)


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", HALVES | USUAL)
def test_bfloat16_and_usual_sizes_compile_with_no_spills(name, architecture):
    compiled((HALVES | USUAL)[name], architecture)


_BUILD_BESIDE_A_DRIVER = """
import tvm
from cpus import operator
from measure.candidates.writing import cuda_target
from tuner.backends import get_backend

@tvm.register_global_func("ffi.Module.create.cuda", override=True)
def compile_at_once(*arguments):
    raise SystemExit("TVM was left to compile")

backend, op, target = get_backend("cuda"), operator("tradd"), cuda_target("sm_90")
backend.build(op, backend.space(op, target, 1).default, target, 1)
"""


def test_tvm_only_prints_the_source_where_it_could_compile_it():
    """TVM registers that function when it finds a driver."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TVM_")}
    environment["PYTHONPATH"] = str(SIMULATOR.parent)
    subprocess.run([sys.executable, "-c", _BUILD_BESIDE_A_DRIVER], env=environment, check=True)


def uses_tensor_cores(image):
    return "multiply_fragments((" in image.source


def test_tensor_cores_take_bfloat16_only_where_there_are_some():
    assert uses_tensor_cores(compiled(HALVES["grouped_matmul"], "sm_80"))
    assert not uses_tensor_cores(compiled(HALVES["grouped_matmul"], "sm_75"))


def test_the_simulator_lays_fragments_out_as_cutlass_does():
    """The layouts are those of NVIDIA's CUTLASS 4.2: cute/atom/mma_traits_sm80.hpp and copy_traits_sm75.hpp."""

    def layout(shape, strides):
        places = np.zeros(1, int)
        for size, stride in zip(shape, strides, strict=True):  # the first mode runs fastest
            places = (np.arange(size)[:, None] * stride + places).ravel()
        return places.tolist()

    def ours(position, count, *first):
        return [position(*first, lane, i) for i in range(count) for lane in range(32)]

    module = simulated_cupy().Module()
    module.load(b"")
    simulator = module.library
    assert ours(simulator.a_position, 8) == layout((4, 8, 2, 2, 2), (32, 1, 16, 8, 128))
    assert ours(simulator.b_position, 4) == layout((4, 8, 2, 2), (16, 1, 8, 64))
    assert ours(simulator.c_position, 4) == layout((4, 8, 2, 2), (32, 1, 16, 8))
    # CUTLASS counts these in bits, of which an element has 16.
    assert ours(simulator.loaded_position, 8, False) == layout((32, 2, 4), (2, 1, 64))
    assert ours(simulator.loaded_position, 8, True) == layout((4, 8, 2, 4), (16, 1, 8, 64))


@pytest.mark.parametrize("name", ["linear", "attention", pytest.param("vgemm", marks=pytest.mark.full)])
def test_tensor_core_kernels_match_in_the_simulator(name):
    op = HALVES[name]
    loaded = kernel(op, "cuda")
    assert loaded.library.schedule["arithmetic"] == "bfloat16"
    check(op, loaded, batches(op, (1, 17, 70)))


def test_nan_stays_out_of_earlier_rows_on_simulated_tensor_cores():
    op = HALVES["attention"]
    arrays = inputs(op, [20])
    clean = run(kernel(op, "cuda"), arrays).astype(np.float32)
    arrays["v"][9] = np.nan
    result = run(kernel(op, "cuda"), arrays).astype(np.float32)
    assert np.isnan(result[9:]).all()
    np.testing.assert_allclose(result[:9], clean[:9], atol=0.04)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(5))
def test_any_tensor_core_schedule_matches_in_the_simulator(seed):
    types = random.Random(seed).choice([{"dtype": "bfloat16"}, {"precision": "bfloat16"}])
    op = every_operator(**types)[PRODUCTS[seed % len(PRODUCTS)]]
    check(op, kernel(op, "cuda", seed, arithmetic="bfloat16"), batches(op))


@pytest.mark.full
def test_float16_conversions_match_in_the_simulator():
    op = every_operator(dtype="float16")["layer_norm"]
    check(op, kernel(op, "cuda"), batches(op))
