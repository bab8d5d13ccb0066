"""GPU kernels in the test's own process: OpenCL on PoCL, and CUDA in Triton's interpreter or on `GPU_UNDER_TEST`."""

import functools
import os
import random

import numpy as np
from cpus import assert_matches, inputs, operator

from ragtune import load
from ragtune.runtime.arguments import Parameter
from ragtune.runtime.executors.base import get_executor
from tuner.backends import get_backend
from tuner.backends.gpu.cuda.source import generate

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
