"""Calls of a GPU kernel. OpenCL really runs them; CUDA's go through the same code to a simulated CuPy."""

import io
import json
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cpus
import numpy as np
import pyopencl.array
import pytest
from cpus import assert_matches, inputs
from expressions import OTHERS
from gpus import bundle, every_operator, kernel, simulated_cupy

from measure.candidates.writing import cuda_target
from ragtune import BundleError, InputError, Kernel, load
from ragtune.runtime.bundle import merge_bundles, read_bundle
from ragtune.runtime.executors.base import get_executor
from tuner.backends import get_backend

OPERATORS = every_operator()
SOFTMAX, GROUPED, GATHER = OPERATORS["segment_softmax"], OPERATORS["grouped_matmul"], OTHERS["neighbour sum"]
both = pytest.mark.parametrize("backend", ["opencl", "cuda"])


def sent(loaded, values):
    if loaded.library.target.backend == "cuda":
        return simulated_cupy().asarray(values)
    return pyopencl.array.to_device(loaded.stream, values)


def all_sent(loaded, arrays):
    return {name: sent(loaded, values) for name, values in arrays.items()}


@both
def test_host_arrays_are_copied_there_and_back(backend):
    loaded, arrays = kernel(GROUPED, backend), inputs(GROUPED, [70, 0, 5])
    assert isinstance(loaded, Kernel)
    bound = loaded.bind(weight=arrays["weight"])
    record = bound.record_lengths()
    result = bound(x=np.asfortranarray(arrays["x"]), offsets=[0, 70, 70, 75])
    assert_matches(GROUPED, result, arrays)
    out = np.zeros((75, 48), np.float32)[:, ::2]
    assert loaded(**arrays, out=out) is out
    np.testing.assert_array_equal(out, result)
    assert record.calls == 1
    assert bound(x=arrays["x"][:0], offsets=[0, 0, 0, 0]).shape == (0, 24)


@both
@pytest.mark.parametrize("integers", [np.int32, np.int64])
def test_device_arrays_give_a_device_array(backend, integers):
    for op in (GROUPED, GATHER):
        loaded, arrays = kernel(op, backend), inputs(op, [70, 0, 5])
        there = all_sent(loaded, {n: a.astype(integers) if a.dtype.kind == "i" else a for n, a in arrays.items()})
        first = next(iter(there))
        result = loaded(**there)
        assert type(result) is type(there[first])
        assert_matches(op, result.get(), arrays)
        out = sent(loaded, np.full(result.shape, np.nan, np.float32))
        assert loaded.bind(**{first: there.pop(first)})(**there, out=out) is out
        assert_matches(op, out.get(), arrays)


@both
def test_offsets_and_indices_on_the_device_are_clamped(backend):
    loaded, arrays = kernel(GATHER, backend), inputs(GATHER, [4, 3, 2])
    wild = arrays | {"offsets": np.array([-5, 4, 7, 2**30]), "col": arrays["col"].copy()}
    wild["col"][[0, 5]] = -(2**30), 2**30
    rows = arrays["x"][arrays["col"]]
    rows[[0, 5]] = 0
    expected = np.add.reduceat(rows, [0, 4, 7])
    np.testing.assert_allclose(loaded(**all_sent(loaded, wild)).get(), expected, atol=1e-5)
    falling = loaded(**all_sent(loaded, wild | {"offsets": np.array([0, 7, 4, 9])})).get()
    np.testing.assert_allclose(falling, [rows[:7].sum(0), np.zeros(64), rows[4:].sum(0)], atol=1e-5)
    with pytest.raises(InputError, match=r"col\[0\] is -1073741824"):
        loaded(**wild | {"offsets": arrays["offsets"]})


@both
def test_bad_device_arguments_are_refused(backend):
    loaded, arrays = kernel(GROUPED, backend), inputs(GROUPED, [7, 0, 5])
    there = all_sent(loaded, arrays)
    for changes, message in [
        ({"x": sent(loaded, arrays["x"].astype(np.float16))}, "x must have dtype float32, not float16"),
        ({"x": sent(loaded, np.zeros((12, 80), np.float32))[:, ::2]}, "x must be contiguous"),
        ({"x": sent(loaded, np.zeros((12, 41), np.float32))}, r"x must have shape \[12, 40\]"),
        ({"offsets": sent(loaded, np.zeros(4, np.float32))}, "offsets must be B . 1 of int32 or int64"),
        ({"offsets": sent(loaded, np.zeros(3, np.int32))}, "2 segments, but this operator takes 3"),
        ({"offsets": [0, 7, 5, 12]}, "must not decrease"),
        ({"out": sent(loaded, np.zeros((11, 24), np.float32))}, r"out must have shape \[12, 24\]"),
        ({"stream": "fast"}, "stream"),
    ]:
        with pytest.raises(InputError, match=message):
            loaded(**there | changes)


def test_what_a_gpu_cannot_do_in_place_is_refused():
    loaded = kernel(SOFTMAX, "opencl")
    x = sent(loaded, inputs(SOFTMAX, [3])["x"])
    with pytest.raises(InputError, match="out shares memory with x"):
        loaded(x=x, offsets=[0, 3], out=x)
    with pytest.raises(InputError, match="the limit on a GPU is 268,435,456"):
        loaded.executable.runner.batch({"offsets": [0, 2**28 + 1]}, {"x": (2**28 + 1, 80)})
    vgemm = kernel(OPERATORS["vgemm"], "opencl")
    with pytest.raises(InputError, match="give m_offsets in the CPU's memory"):
        vgemm(**all_sent(vgemm, inputs(OPERATORS["vgemm"], {f"{side}_offsets": [3] for side in "mnk"})))


def test_one_opencl_kernel_serves_many_threads():
    loaded, calls = kernel(SOFTMAX, "opencl"), [inputs(SOFTMAX, [n, 40 - n], n) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for arrays, result in zip(calls, pool.map(lambda arrays: loaded(**arrays), calls), strict=True):
            assert_matches(SOFTMAX, result, arrays)


@pytest.mark.parametrize(
    ("stream", "address"),
    [
        (None, 0),
        (4096, 4096),
        (SimpleNamespace(cuda_stream=8192), 8192),
        (SimpleNamespace(__cuda_stream__=lambda: (0, 64)), 64),
    ],
)
def test_a_cuda_call_stays_on_the_callers_stream_and_neither_copies_nor_waits(stream, address):
    loaded, log = kernel(GROUPED, "cuda"), simulated_cupy().log
    there = all_sent(loaded, inputs(GROUPED, [7, 0, 5]))
    log.clear()
    loaded(**there, stream=stream)
    waits = {("wait for 0", address)} if address else set()
    assert set(log) == {("export", address or 1), ("allocate", address), ("launch", address), *waits}


def test_another_stream_waits_for_the_one_that_is_writing_cupy_inputs():
    loaded, cupy = kernel(GROUPED, "cuda"), simulated_cupy()
    with cupy.cuda.Stream() as writing:
        there = all_sent(loaded, inputs(GROUPED, [7, 0, 5]))
        cupy.log.clear()
        loaded(**there, stream=4096)
    assert cupy.log.index((f"wait for {writing.ptr}", 4096)) < cupy.log.index(("launch", 4096))


def test_the_caller_may_change_host_inputs_once_a_cuda_call_has_returned():
    loaded, arrays = kernel(GROUPED, "cuda"), inputs(GROUPED, [7, 0, 5])
    loaded(**arrays | {"weight": sent(loaded, arrays["weight"])})
    read_later = simulated_cupy().uploads
    assert any(each.tobytes() == arrays["x"].tobytes() for each in read_later)
    assert not any(np.shares_memory(each, arrays["x"]) for each in read_later)


def test_a_cuda_module_is_unloaded_with_its_kernel():
    before = set(simulated_cupy().loaded)
    loaded = load(bundle(SOFTMAX, "cuda"), device="cuda")
    assert len(set(simulated_cupy().loaded) - before) == 1
    del loaded
    assert set(simulated_cupy().loaded) == before


def test_a_call_is_not_captured_in_a_callers_cuda_graph():
    loaded, stream = kernel(GROUPED, "cuda"), simulated_cupy().cuda.Stream()
    there = all_sent(loaded, inputs(GROUPED, [7, 0, 5]))
    stream.begin_capture()
    with pytest.raises(InputError, match="cannot be captured in a CUDA graph"):
        loaded(**there, stream=stream)


def test_cuda_takes_bfloat16_and_refuses_a_misaligned_array():
    op = every_operator(dtype="bfloat16")["linear"]
    loaded, arrays = kernel(op, "cuda"), inputs(op, [5])
    there = all_sent(loaded, arrays)
    assert_matches(op, loaded(**there).get(), arrays)
    with pytest.raises(InputError, match="bias must start at a multiple of 16 bytes"):
        loaded(**there | {"bias": sent(loaded, np.resize(arrays["bias"], 89))[1:]})


def test_a_bundle_serves_a_cpu_and_a_gpu_and_says_what_it_is_for():
    cpu, gpu, arrays = cpus.bundle(SOFTMAX), bundle(SOFTMAX, "opencl"), inputs(SOFTMAX, [9, 2])
    mixed = merge_bundles([(gpu, {}), (cpu, {})])
    versions = [
        json.loads(zipfile.ZipFile(io.BytesIO(each)).read("manifest.json"))["format_version"] for each in (cpu, mixed)
    ]
    assert versions == [1, 2]
    for device in ("cpu", "opencl:0"):
        assert_matches(SOFTMAX, load(mixed, device=device)(**arrays), arrays)
    with pytest.raises(BundleError, match=r"it is for .*opencl-.*device='opencl:0'"):
        load(gpu)
    with pytest.raises(BundleError, match=r"with opencl: it is for cpu \("):
        load(cpu, device="opencl")
    for options, message in [
        ({"device": "opencl:99"}, "there is no opencl:99: opencl:0 is "),
        ({"device": "tpu"}, "a GPU such as 'cuda:0'"),
        ({"device": "opencl", "threads": 4}, "threads is for the CPU"),
    ]:
        with pytest.raises(InputError, match=message):
            load(gpu, **options)


def test_an_older_gpu_gets_the_baseline_and_a_warning():
    op, backend, tuned = OPERATORS["tradd"], get_backend("cuda"), cuda_target("sm_90")
    built = [backend.build(op, backend.space(op, t, 1).default, t, 1) for t in (tuned.baseline(), tuned)]
    merged = read_bundle(merge_bundles([(each, {}) for each in built]))
    assert get_executor("cuda").pick(merged, cuda_target("sm_100")).target == tuned
    with pytest.warns(RuntimeWarning, match="slower baseline"):
        assert get_executor("cuda").pick(merged, cuda_target("sm_86")).target.is_baseline


def test_importing_ragtune_loads_no_gpu_library():
    imports = "import sys, ragtune.runtime.executors.gpu.executor"
    code = f"{imports}; sys.exit(bool({{'cupy', 'pyopencl'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
