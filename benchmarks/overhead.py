"""What ragtune costs beyond the kernel: a trial, a load, and a call on a tiny batch."""

from __future__ import annotations

import statistics
import subprocess
import sys
from pathlib import Path

import click
import numpy as np

import ragtune
from benchmarks.cases import CASES
from benchmarks.server import serve
from measure.inputs import bound_calls
from measure.timing import seconds_of
from tuner.ops import program_of
from tuner.ops.samples import sample_inputs

_PASSES = 200
_LOAD = """
import sys, time
start = time.perf_counter()
import ragtune
ragtune.load(sys.argv[1])
print(time.perf_counter() - start)
"""


@click.command(help=__doc__)
@click.argument("lengths", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--case", "cases", multiple=True, type=click.Choice(list(CASES)), default=("attention", "linear"))
@click.option("--trials", type=click.IntRange(min=1), default=64, show_default=True)
def main(lengths: Path, cases: list[str], trials: int) -> None:
    click.echo("| Case | Trials | s a trial | Import and load, ms | Load, ms | Call, µs | Of that, native code, µs |")
    click.echo("|---|--:|--:|--:|--:|--:|--:|")
    with serve() as server:
        for case in cases:
            tuned = server.tune(CASES[case].workload(lengths), trials=trials)
            done = tuned.job["trials_done"]
            command = [sys.executable, "-c", _LOAD, str(tuned.bundle)]
            cold = statistics.median(float(subprocess.check_output(command)) for _ in range(5))
            warm = seconds_of(lambda path=tuned.bundle: ragtune.load(path), passes=9)
            whole, native = _call_seconds(tuned.bundle)
            figures = f"{cold * 1e3:.0f} | {warm * 1e3:.1f} | {whole * 1e6:.1f} | {native * 1e6:.1f}"
            click.echo(f"| {case} | {done} | {tuned.wall_seconds / done:.2f} | {figures} |")


def _call_seconds(bundle: Path) -> tuple[float, float]:
    """A whole call on one row, and the library's entry point alone, given the same arguments."""
    kernel = ragtune.load(bundle)
    program = program_of(kernel.manifest.operator)
    arrays = sample_inputs(program, {"offsets": np.eye(program.segments or 1, dtype=np.int64)[0]})
    (call,) = bound_calls(kernel, [arrays])
    whole, native = seconds_of(call, _PASSES), []
    runner = kernel.executable.runner
    entry = runner._run

    def timed_entry(frame: int) -> int:
        # The frame points at memory that lives only as long as this call.
        native.append(seconds_of(lambda: entry(frame), _PASSES))
        return entry(frame)

    runner._run = timed_entry
    call()
    return whole, native[-1]


if __name__ == "__main__":
    main()
