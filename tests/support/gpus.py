"""GPU kernels in the test's own process: OpenCL on PoCL, and CUDA on the simulator in simulated_cuda/."""

import functools
import importlib.util
import random
import sys
from pathlib import Path

import numpy as np
from cpus import assert_matches, inputs, operator

from ragtune import load
from ragtune.runtime.arguments import Parameter
from ragtune.runtime.executors.base import get_executor
from tuner.backends import get_backend

BACKEND = get_backend("opencl")
SIMULATOR = Path(__file__).with_name("simulated_cuda")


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


@functools.cache
def simulated_cupy():
    """From now on, this process's CUDA device is the simulator."""
    spec = importlib.util.spec_from_file_location("cupy", SIMULATOR / "cupy.py")
    sys.modules["cupy"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def target(backend):
    if backend == "cuda":
        simulated_cupy()
    return get_executor(backend).target(backend)


def schedule_for(op, backend, seed=None, **knobs):
    space = get_backend(backend).space(op, target(backend), 1).fix(knobs)
    return space.default if seed is None else space.sample(random.Random(seed))


@functools.cache
def bundle(op, backend, seed=None, **knobs):
    return get_backend(backend).build(op, schedule_for(op, backend, seed, **knobs), target(backend), 1)


@functools.cache
def kernel(op, backend, seed=None, **knobs):
    return load(bundle(op, backend, seed, **knobs), device=backend)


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
