"""Triton's source to PTX and machine code. This needs no GPU, no driver and no CUDA toolkit."""

from __future__ import annotations

import contextlib
import io
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ragtune.errors import RagtuneError
from ragtune.runtime.executors.gpu.device import generation_of
from ragtune.runtime.executors.gpu.plan import SCALAR_ROLES, Compiled, GpuImage, Launch
from ragtune.runtime.executors.gpu.runner import alignment_of
from ragtune.runtime.executors.gpu.triton_source import functions_in, triton_library
from ragtune.runtime.manifest import Signature
from tuner.backends.gpu.cuda.nodes import WARP, Kernel, Plan, TileDot
from tuner.lowering.tiles import find

_ALIGNED = 16
_MOST_REGISTERS = 255
_REPORT = r"(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"


@dataclass(frozen=True)
class Usage:
    """What the assembler reports of one kernel."""

    registers: int
    spilled_bytes: int
    stack_bytes: int


def compile_image(image: GpuImage, plan: Plan, signature: Signature) -> tuple[GpuImage, dict[str, Usage]]:
    functions, kernels = functions_in(image.source), {kernel.name: kernel for kernel in plan.kernels}
    alignments = {each.name: alignment_of(each) for each in (*signature.inputs, *signature.outputs)}
    launches, compiled, usage = [], {}, {}
    for launch in image.plan.launches:
        name, source = launch.kernel, _source(functions[launch.kernel], launch, alignments)
        built, usage[name] = _fitting(source, launch, kernels.get(name), plan)
        compiled[name] = Compiled(built.asm["cubin"], built.asm["ptx"])
        launches.append(replace(launch, shared_bytes=built.metadata.shared))
        if built.metadata.global_scratch_size:
            raise RagtuneError(f"Triton wants memory of its own for {name}, which no launch gives")
        check_launch(launches[-1], compiled[name].ptx)
    return replace(image, plan=replace(image.plan, launches=tuple(launches)), compiled=compiled), usage


def check_launch(launch: Launch, ptx: str) -> None:
    """The driver takes a launch's arguments and threads on trust."""
    entry = re.search(rf"\.entry {launch.kernel}\((.*?)\)(.*?){{", ptx, re.DOTALL)
    if entry is None:
        raise RagtuneError(f"the PTX has no entry point {launch.kernel}")
    bits = [int(each) for each in re.findall(r"\.param \.[usb](\d+)", entry[1])]
    wanted = [32 if role in SCALAR_ROLES else 64 for role, _ in launch.arguments]
    threads = [int(each) for each in re.findall(r"\.(?:req|max)ntid (\d+)", entry[2])]
    if (bits, threads) != (wanted, [launch.threads]):
        raise RagtuneError(
            f"{launch.kernel} takes arguments of {bits} bits in {threads} threads, "
            f"and its launch gives {wanted} in {launch.threads}"
        )


def _source(function: Any, launch: Launch, alignments: dict[str, int]) -> Any:
    """Loads are wide, and are made in the background, only through pointers that are declared aligned."""
    triton, attributes = triton_library(), {}
    for at, (role, name) in enumerate(launch.arguments):
        if role in ("tensor", "scratch", "entries", "merged"):
            attributes[at,] = [["tt.divisibility", alignments[name] if role == "tensor" else _ALIGNED]]
    types = {parameter.name: parameter.annotation for parameter in function.params}
    return triton.compiler.ASTSource(function, types, {}, attributes)


def _fitting(source: Any, launch: Launch, kernel: Kernel | None, plan: Plan) -> tuple[Any, Usage]:
    """With fewer stages, if Triton needs more shared memory than was estimated and the device lacks it."""
    # Triton's exponential takes one instruction only where subnormal numbers are flushed.
    flushes = bool(kernel and find(kernel.body, TileDot))
    options = {"num_warps": launch.threads // WARP, "enable_fp_fusion": False, "enable_reflect_ftz": flushes}
    for stages in range(kernel.stages if kernel else 1, 0, -1):
        built, usage = _compile(source, plan.target.isa, options | {"num_stages": stages})
        if built.metadata.shared > plan.target.shared_bytes:
            continue
        if usage.spilled_bytes and usage.registers < _MOST_REGISTERS:
            # The assembler spills a few registers to fit in one more block, unless it is given a limit.
            return _compile(source, plan.target.isa, options | {"num_stages": stages, "maxnreg": _MOST_REGISTERS})
        return built, usage
    needs = f"{built.metadata.shared:,} bytes of shared memory"
    raise RagtuneError(f"{launch.kernel} needs {needs}, of {plan.target.shared_bytes:,}")


def _compile(source: Any, architecture: str, options: dict[str, Any]) -> tuple[Any, Usage]:
    triton = triton_library()
    target = triton.backends.compiler.GPUTarget("cuda", generation_of(architecture), WARP)
    with _reporting(triton.knobs) as log:
        try:
            built = triton.compile(source, target=target, options=options)
        except (triton.errors.TritonError, RuntimeError) as error:
            raise RagtuneError(f"Triton could not compile for {architecture}: {str(error).strip()[-1000:]}") from None
    ((stack, spilled, registers),) = re.findall(_REPORT, log.getvalue(), re.DOTALL)
    return built, Usage(int(registers), int(spilled), int(stack))


@contextlib.contextmanager
def _reporting(knobs: Any) -> Iterator[io.StringIO]:
    """The assembler reports only when it runs, so there is no cache. Line numbers would make equal code differ."""
    with (
        tempfile.TemporaryDirectory(prefix="ragtune-") as folder,
        knobs.cache.scope(),
        knobs.compilation.scope(),
        knobs.nvidia.scope(),
        contextlib.redirect_stdout(io.StringIO()) as log,
    ):
        knobs.cache.dir, knobs.compilation.disable_line_info, knobs.nvidia.dump_ptxas_log = folder, True, True
        yield log
