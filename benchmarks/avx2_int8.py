"""int8 `linear` with AVX2 alone, beside ONNX Runtime's DynamicQuantizeMatMul. Both take and give float32.

On a CPU with more than AVX2, ONNX Runtime is shown one without: Linux makes CPUID fault in this process while ONNX
Runtime picks its kernels, and a handler answers in its place. Its AVX2 kernel saturates on weights of 8 bits, which
shows that it is the one that runs. So it is also given weights of 7 bits, its own remedy (`reduce_range`).
"""

from __future__ import annotations

import ctypes
import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import numpy as np

import ragtune
from measure.timing import Call, Effort, time_in_turns
from ragtune.operators import Linear
from ragtune.runtime.arrays import Array
from ragtune.runtime.target import host_flags, host_target
from ragtune.toolchain import c_compiler
from tuner.backends import get_backend

SIZES = ((1, 768, 768), (4, 1024, 4096), (32, 384, 384), (128, 768, 3072), (512, 384, 1536), (512, 1536, 384))
"""Rows, input features and output features."""
_ONLY_AVX2 = r"""
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static struct sigaction before;
static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || *(unsigned short *)registers[REG_RIP] != 0xA20F) { /* not CPUID */
        sigaction(SIGSEGV, &before, 0);
        return;
    }
    unsigned leaf = registers[REG_RAX], part = registers[REG_RCX], a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, part, a, b, c, d);
    allow_cpuid(0);
    if (leaf == 7 && part == 0) b &= ~0xDC230000, c &= ~0x5842, d &= ~0x3C0010C; /* AVX-512 and AMX */
    if (leaf == 7 && part == 1) a = d = 0; /* AVX-VNNI and what came after it */
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

int hide(void) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, &before);
    return allow_cpuid(0);
}

void show(void) {
    allow_cpuid(1);
    sigaction(SIGSEGV, &before, 0);
}
"""


@contextmanager
def only_avx2() -> Iterator[None]:
    """Code that asks the CPU for its features in here is told of nothing beyond AVX2."""
    if host_flags().isdisjoint(("avx512f", "avx_vnni")):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="ragtune-") as folder:
        path = str(Path(folder, "only_avx2.so"))
        command = [*c_compiler("x86_64"), "-shared", "-fPIC", "-o", path, "-x", "c", "-"]
        subprocess.run(command, input=_ONLY_AVX2, text=True, check=True)
        library = ctypes.CDLL(path)
    try:
        if library.hide():
            raise click.ClickException("ONNX Runtime cannot be held to AVX2 here: /proc/cpuinfo has no cpuid_fault")
        yield
    finally:
        library.show()


def onnxruntime_call(x: Array, weight: Array, largest: int, threads: int) -> Call:
    """With a scale for each column, whose largest weight becomes `largest`. The session packs the weights once."""
    import onnx
    import onnxruntime

    scales = np.abs(weight).max(axis=1) / np.float32(largest)
    constants = {"weight": np.rint(weight.T / scales).astype(np.int8), "scales": scales}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("DynamicQuantizeMatMul", ["x", *constants], ["y"], domain="com.microsoft")],
        "linear",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, (len(x), len(weight)))],
        [onnx.numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    domains = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=domains, ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would spin in our turn
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})[0]


def hold_onnxruntime_to_avx2() -> None:
    """It picks its kernels once, on its first use."""
    assert "onnxruntime" not in sys.modules
    ones = np.ones((16, 64), np.float32)
    with only_avx2():
        sums = onnxruntime_call(ones, ones, 127, threads=1)()
    if np.allclose(np.asarray(sums), 64):
        raise click.ClickException("ONNX Runtime's sums did not saturate, so it is not using its AVX2 kernel")


def ragtune_call(x: Array, weight: Array, precision: str, threads: int, **knobs: int | str) -> Call:
    """The default schedule, with these knobs changed."""
    fields = {"kind": "linear", "in_features": x.shape[1], "out_features": len(weight), "precision": precision}
    operator, backend = Linear.model_validate(fields), get_backend("cpu")
    target = host_target().model_copy(update={"isa": "avx2", "extensions": ()})
    schedule = backend.space(operator, target, threads).fix(knobs).default
    kernel = ragtune.load(backend.build(operator, schedule, target, threads), threads=threads).bind(weight=weight)
    return functools.partial(kernel, x=x, offsets=np.array([0, len(x)]))


@click.command(help=__doc__)
@click.option("--size", "sizes", type=(int, int, int), multiple=True, default=SIZES, help="ROWS IN OUT")
@click.option("--threads", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--seconds", type=click.FloatRange(min=0), default=2.0, show_default=True, help="Of timing, a size.")
def main(sizes: list[tuple[int, int, int]], threads: int, seconds: float) -> None:
    hold_onnxruntime_to_avx2()
    click.echo("Times, with each result's largest error as a share of the largest magnitude.\n")
    click.echo("| Rows × in × out | int8 | float32 | ONNX Runtime, 8 bits | 7 bits | Speed-up over the faster |")
    click.echo("|---|--:|--:|--:|--:|--:|")
    rng = np.random.default_rng(0)
    for rows, depth, columns in sizes:
        x, weight = (rng.standard_normal((count, depth), np.float32) for count in (rows, columns))
        calls = [ragtune_call(x, weight, precision, threads) for precision in ("int8", "float32")]
        calls += [onnxruntime_call(x, weight, largest, threads) for largest in (127, 64)]
        exact = x.astype(np.float64) @ weight.T
        errors = [np.abs(np.asarray(call()) - exact).max() / np.abs(exact).max() for call in calls]
        timings = time_in_turns([[call] for call in calls], Effort(seconds, fewest_passes=5))
        cells = [f"{each.seconds * 1e6:,.0f} µs ({error:.1e})" for each, error in zip(timings, errors, strict=True)]
        speed_up = min(each.relative for each in timings[2:])
        click.echo(f"| {rows} × {depth} × {columns} | {' | '.join(cells)} | {speed_up:.2f} |")


if __name__ == "__main__":
    main()
