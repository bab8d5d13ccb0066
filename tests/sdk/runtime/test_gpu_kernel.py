"""Loading a GPU kernel, and what it refuses."""

import io
import json
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import cpus
import pytest
from cpus import assert_matches, inputs
from expressions import OTHERS
from gpus import bundle, every_operator, kernel, sent

from ragtune import BundleError, InputError, load
from ragtune.runtime.bundle import merge_bundles, read_bundle
from ragtune.runtime.executors.base import get_executor
from tuner.backends import get_backend

OPERATORS = every_operator()
SOFTMAX, GROUPED, GATHER = OPERATORS["segment_softmax"], OPERATORS["grouped_matmul"], OTHERS["neighbour sum"]


def all_sent(loaded, arrays):
    return {name: sent(loaded, values) for name, values in arrays.items()}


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


def test_a_gpu_gets_the_nearest_library_that_it_can_run():
    op, backend = OPERATORS["tradd"], get_backend("cuda")
    ampere, hopper = backend.target_named("sm_80"), backend.target_named("sm_90")
    built = [
        (backend.build(op, backend.space(op, t, 1).default, t, 1), {}) for t in (hopper.baseline(), hopper, ampere)
    ]

    def picked(architecture, count=3):
        return (
            get_executor("cuda")
            .pick(read_bundle(merge_bundles(built[:count])), backend.target_named(architecture))
            .target
        )

    assert [picked(name) for name in ("sm_90", "sm_86", "sm_100")] == [hopper, ampere, ampere]
    for other in ("sm_86", "sm_100"):  # Hopper's PTX is for Hopper alone.
        with pytest.warns(RuntimeWarning, match="slower baseline"):
            assert picked(other, 2).is_baseline


def test_importing_ragtune_loads_no_gpu_library():
    imports = "import sys, ragtune.runtime.executors.gpu.executor"
    code = f"{imports}; sys.exit(bool({{'cupy', 'pyopencl', 'triton'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
