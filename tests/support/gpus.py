"""GPU kernels in the test's own process: OpenCL on PoCL, and CUDA in Triton's interpreter or on `GPU_UNDER_TEST`."""

import functools
import importlib
import os
import random
import sys

import numpy as np
from cpus import as_tuple, assert_matches, inputs, operator

from measure.cases import Cases
from measure.check import WrongResult
from ragtune import Workload, load
from ragtune.runtime.arguments import Parameter
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.executors.gpu.plan import GpuImage
from tuner.backends import get_backend
from tuner.backends.gpu.cuda.source import generate
from tuner.space import Schedule

BACKEND = get_backend("opencl")
INTERPRETER = "cuda:interpreter"
DEVICES = {"opencl": "opencl", "cuda": os.environ.get("GPU_UNDER_TEST", INTERPRETER)}


def every_operator(**types):
    """At sizes that fill no tile evenly, but allow vector loads."""
    return {
        "linear": operator("linear", in_features=72, out_features=88, bias=True, activation="gelu", **types),
        "attention": operator("attention", heads=4, kv_heads=2, head_dim=24, causal=True, **types),
        "grouped_matmul": operator("grouped_matmul", groups=3, in_features=40, out_features=24, **types),
        "segment_reduce": operator("segment_reduce", features=100, reduce="max", **types),
        "segment_softmax": operator("segment_softmax", features=80, **types),
        "layer_norm": operator("layer_norm", features=200, **types),
        **{kind: operator(kind, **types) for kind in ("vgemm", "trmm", "tradd", "trmul")},
    }


def target(backend):
    return get_executor(backend).target(DEVICES[backend])


def schedule_for(op, backend, seed=None, **knobs):
    space = get_backend(backend).space(op, target(backend), 1).fix(knobs)
    return space.default if seed is None else space.sample(random.Random(seed))


def built(op, schedule, device):
    """The interpreter needs no machine code, which takes far longer to make."""
    backend = get_backend(device.backend)
    if device.is_emulated:
        return backend.packaged(op, schedule, device, generate(backend.plan(op, schedule, device)), {})
    return backend.build(op, schedule, device, 1)


@functools.cache
def bundle(op, backend, seed=None, **knobs):
    return built(op, schedule_for(op, backend, seed, **knobs), target(backend))


@functools.cache
def kernel(op, backend, seed=None, **knobs):
    return load(bundle(op, backend, seed, **knobs), device=DEVICES[backend])


@functools.cache
def cupy():
    """The real one for a GPU under test. Otherwise, from now on, this process's `cuda:0` is a stand-in."""
    if DEVICES["cuda"] == INTERPRETER:
        sys.modules["cupy"] = importlib.import_module("cupy_stand_in")
    return importlib.import_module("cupy")


def behind_cupy():
    """The device that takes CuPy's arrays and streams."""
    return "cuda:0" if cupy().__name__ == "cupy_stand_in" else DEVICES["cuda"]


@functools.cache
def cupy_bundle(op):
    here, backend = get_executor("cuda").target(behind_cupy()), get_backend("cuda")
    made = backend.build(op, backend.space(op, here, 1).default, here, 1)
    if hasattr(cupy(), "show"):
        cupy().show(image_of(made))
    return made


@functools.cache
def kernel_with_arrays(op, backend):
    """One whose device has arrays of its own, which `sent` makes."""
    return load(cupy_bundle(op), device=behind_cupy()) if backend == "cuda" else kernel(op, backend)


def sent(loaded, values):
    if loaded.library.target.backend == "cuda":
        return cupy().asarray(values)
    return importlib.import_module("pyopencl.array").to_device(loaded.stream, values)


def image_of(made):
    (binary,) = read_bundle(made).binaries.values()
    return GpuImage.from_bytes(binary)


def check_as_a_board_does(op, loaded):
    """On empty batches, a NaN, hard values, and lengths around the schedule's tiles."""
    shapes = {"lengths": [dict.fromkeys(op.offsets_arguments, 5)]}
    cases, library = Cases(Workload.parse({"operator": op.canonical(), "shapes": shapes}), 1 << 33), loaded.library
    edges = get_backend(library.target.backend).edge_lengths(op, Schedule(library.schedule), library.target)
    for case in cases.edges([length for length in edges if length < 200]):
        for out, result in zip(case.outs, as_tuple(run(loaded, case.arrays)), strict=True):
            out.array[...] = result.reshape(out.array.shape)
        try:
            case.verify([1.0] * len(case.outs))
        except WrongResult as error:
            raise WrongResult(f"{case.label}: {error}") from None


def run(loaded, arrays):
    """Into device memory that is full of NaN and has guard zones, so that a skipped or a stray store shows."""
    signature, runner = loaded.manifest.signature, loaded.executable.runner
    with loaded.executable.device.queue() as queue:
        tensors = {each.name: queue.upload(arrays[each.name]) for each in signature.inputs}
        offsets = {name: arrays[name] for name in (*signature.offsets, *signature.named_sizes)}
        batch = runner.batch(offsets, {name: tensor.shape for name, tensor in tensors.items()})
        blocks, outs, results = [], [], []
        for output in signature.outputs:
            result = Parameter(output, signature)
            shape, dtype = result.shape(batch), result.dtype
            memory = np.full(int(np.prod(shape)) * dtype.itemsize + 8192, 0xFF, np.uint8)
            if output.updated:
                memory[4096:-4096] = 0
            blocks.append((queue.upload(memory), memory))
            outs.append(queue.window(blocks[-1][0], 4096, shape, dtype.name))
            results.append(memory[4096:-4096].view(dtype).reshape(shape))
        runner.prepare(queue, batch, tensors, offsets, *outs).enqueue()
        for block, memory in blocks:
            queue.download(block, memory)
            assert (memory[:4096] == 0xFF).all() and (memory[-4096:] == 0xFF).all()
    return tuple(results) if len(results) > 1 else results[0]


def batches(op, lengths=(1, 15, 17, 65, 130)):
    """With a fixed batch size, the lengths fill as many batches as they need."""
    names = op.offsets_arguments
    if op.segments:
        return [np.resize(lengths[start:], op.segments) for start in range(0, len(lengths), op.segments)]
    rolled = {name: np.roll(lengths, shift) for shift, name in enumerate(names)}
    return [dict.fromkeys(names, edge) for edge in ([], [0, 0], [0, 1, 0, 1])] + [rolled]


def check(op, loaded, batches, change=dict):
    for number, lengths in enumerate(batches):
        arrays = change(inputs(op, lengths, number))
        assert_matches(op, run(loaded, arrays), arrays)
