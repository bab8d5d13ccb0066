"""A core's peak, measured: multiply-adds that depend on nothing but registers."""

from __future__ import annotations

import ctypes
import functools
import tempfile
from pathlib import Path

import numpy as np

from ragtune.runtime.target import host_arch
from tuner.backends.base import PeakLoop
from tuner.backends.cpu import dots
from tuner.backends.cpu.build import compile_code
from tuner.backends.cpu.isa import Isa
from tuner.backends.cpu.linker import link
from tuner.backends.cpu.llvm import Code
from tuner.backends.cpu.microkernels.record import MicroKernel

_TURNS = 200_000


def peak_loop(isa: Isa, kernel: MicroKernel) -> PeakLoop:
    """A call of about a millisecond, and the multiply-adds that it makes."""
    instruction = kernel.in_squares or kernel.in_pairs or kernel.instruction
    code, lanes, count = Code(isa), isa.lanes, isa.registers - 4
    with code.function("ragtune_run", 1) as (memory,):
        if kernel.source:
            code.import_llvm(kernel.source)
        words = memory.as_kind("float32")
        kind = "int32" if kernel.packing.scaled else "float32"
        sums = [code.variable(code.load(words + n * lanes, lanes).bits_as(kind)) for n in range(count)]
        with code.loop(0, _TURNS):
            for total, other in zip(sums, sums[1:] + sums[:1], strict=True):
                # Its own operand, so that no product can be moved out of the loop.
                own = total.get()
                word = own.bits_as("float32")
                if kernel.in_pairs:  # Two equal products would be computed once.
                    total.set(dots.dot_pair(instruction, own, [word, word], [word, other.get().bits_as("float32")]))
                else:
                    total.set(dots.dot(instruction, own, word, word))
        for n, total in enumerate(sums):
            code.store(words + n * lanes, total.get().bits_as("float32"))
    with tempfile.TemporaryDirectory(prefix="ragtune-") as folder:
        path = Path(folder, "peak.o")
        compile_code(code, isa, [kernel]).write_to_file(str(path), "o")
        link(path, host_arch(), with_driver=False)
        run = ctypes.CDLL(str(path.with_suffix(".so"))).ragtune_run
    zeros = np.ctypeslib.as_ctypes(np.zeros(count * lanes, np.float32))
    words_at_once = 2 if kernel.in_pairs else instruction.rows
    return functools.partial(run, zeros), float(_TURNS * count * lanes * kernel.packing.depth * words_at_once)
