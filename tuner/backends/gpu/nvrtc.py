"""CUDA source to machine code, with NVRTC. This needs no GPU and no driver."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from ragtune.errors import InputError, RagtuneError


@dataclass(frozen=True)
class Usage:
    """What the assembler reports of one kernel."""

    registers: int
    spilled_bytes: int
    stack_bytes: int


def library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # the loader has error classes of its own
        raise InputError(f"compiling CUDA needs NVRTC: pip install 'ragtune[cuda]' ({error})") from None
    return nvrtc


def check_architecture(architecture: str) -> None:
    known = [f"sm_{number}" for number in library().nvrtcGetSupportedArchs()[1]]
    if architecture not in known:
        raise InputError(f"NVRTC does not compile for {architecture!r}: the choices are {', '.join(known)}")


def compile_cuda(source: str, architecture: str) -> tuple[bytes, dict[str, Usage]]:
    nvrtc = library()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        # With a driver at hand NVRTC keeps a cache, and a hit prints no report.
        options = [f"--gpu-architecture={architecture}".encode(), b"--ptxas-options=-v", b"--no-cache"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            errors = [line for line in log.splitlines() if "error" in line] or [log]
            raise RagtuneError(f"NVRTC could not compile for {architecture}: {errors[0]}")
        cubin = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    report = r"properties for (\w+)\s.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"
    found = re.findall(report, log, re.DOTALL)
    return cubin, {name: Usage(int(used), int(spilled), int(stack)) for name, stack, spilled, used in found}


def _fetch(program: Any, size_of: Any, read: Any) -> bytes:
    content = bytearray(size_of(program)[1])
    read(program, content)
    return bytes(content)
