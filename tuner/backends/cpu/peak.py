"""A core's peak, measured: multiply-adds that depend on nothing but registers."""

from __future__ import annotations

import ctypes
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tuner.backends.cpu import dots
from tuner.backends.cpu.build import compile_code
from tuner.backends.cpu.isa import arithmetics
from tuner.backends.cpu.linker import link
from tuner.backends.cpu.plan import Plan
from tuner.backends.cpu.tir import Code

_TURNS = 200_000


def peak_loop(plan: Plan, arithmetic_name: str) -> tuple[Callable[[], object], float]:
    """A call of about a millisecond, and the multiply-adds that it makes."""
    arithmetic = arithmetics(plan.program.precision, plan.target)[arithmetic_name]
    multiply = dots.square if arithmetic.in_squares else functools.partial(dots.dot, arithmetic)
    code, lanes, count = Code(), plan.isa.lanes, plan.isa.registers - 4
    with code.function("ragtune_run", 1) as (memory,):
        dots.import_sources(code, [arithmetic.extension])
        words = memory.as_kind("float32")
        kind = "int32" if arithmetic.scaled else "float32"
        sums = [code.variable(code.load(words + n * lanes, lanes).bits_as(kind)) for n in range(count)]
        with code.loop(0, _TURNS):
            for total in sums:
                # Its own operand, so that no product can be moved out of the loop.
                own = total.get()
                total.set(multiply(own, own.bits_as("float32"), own.bits_as("float32")))
        for n, total in enumerate(sums):
            code.store(words + n * lanes, total.get().bits_as("float32"))
    with tempfile.TemporaryDirectory(prefix="ragtune-") as folder:
        kernel = Path(folder, "peak.o")
        compile_code(code, plan).write_to_file(str(kernel), "o")
        link(kernel, plan.target.arch, with_driver=False)
        run = ctypes.CDLL(str(kernel.with_suffix(".so"))).ragtune_run
    zeros = np.ctypeslib.as_ctypes(np.zeros(count * lanes, np.float32))
    return functools.partial(run, zeros), float(_TURNS * count * lanes * arithmetic.depth * (1 + arithmetic.in_squares))
