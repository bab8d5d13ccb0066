"""In the measuring child: run FPGA bundles in their simulators. One run both checks a batch and counts its cycles."""

from __future__ import annotations

import math
import reprlib
import time
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from measure import cores, timing
from measure.check import Reference, WrongResult
from measure.padding import NotMeasured
from ragtune.errors import RagtuneError
from ragtune.runtime.arrays import Array
from ragtune.runtime.executors.fpga.executor import FpgaExecutable
from ragtune.runtime.executors.fpga.network import Problem
from ragtune.runtime.executors.fpga.simulator import Simulator
from ragtune.runtime.loading import load_kernel
from tuner.backends.fpga.backend import FpgaBackend
from tuner.ops import program_of
from tuner.ops.reference import reference_rows
from tuner.ops.samples import Sampler
from tuner.space import Schedule
from tuner.trial import Failure, FailureStatus
from workers.devices.fpga.batches import affordable_rows, batches_of, most_padded_rows, row_work
from workers.measuring.messages import (
    Announce,
    BundleFailure,
    Checked,
    PaddingRequest,
    RunAnswer,
    RunRequest,
    Step,
    Task,
    measurement_of,
)

_STALLS = 0.4
_REFERENCE_WORK = 1e8
_PREPARE_SECONDS = 600.0
_SLOWEST_RATE = 5e5
"""Multiply-adds a second. The driver gives up on a design that hangs well before this."""


@dataclass(frozen=True)
class _Result:
    seconds: dict[int, float]
    error: float


class SimulatedRunner:
    """Cycles are the same in every run, so nothing is repeated, and the control's are kept."""

    def __init__(self, announce: Announce) -> None:
        self._announce = announce
        self._control: tuple[tuple[Task, bytes, str], _Result] | None = None
        self._phases: dict[str, float] = defaultdict(float)

    def __call__(self, request: RunRequest) -> RunAnswer:
        self._phases.clear()
        self._announce(Step("waiting for a core", math.inf))
        results, asked = [], time.perf_counter()
        with cores.spare():
            self._phases["wait"] = time.perf_counter() - asked
            for number, bundle in enumerate(request.bundles):
                key = (request.task, bundle, request.purpose)
                try:
                    kept = self._control[1] if self._control and self._control[0] == key else None
                    results.append(kept or self._run(request, number))
                except (WrongResult, RagtuneError) as error:
                    status: FailureStatus = "wrong_result" if isinstance(error, WrongResult) else "crash"
                    return BundleFailure(Failure(status, str(error), dict(self._phases)), number)
                self._control = (request.task, request.bundles[0], request.purpose), results[0]
        if request.purpose == "check":
            return Checked(results[0].error, dict(self._phases))
        weights = request.task.workload.batch_sizes()
        one_pass = [[result.seconds[size] for size in weights] for result in results]
        timings = timing.summarise(np.array([one_pass]), list(weights), weights)
        return [
            measurement_of(timed, result.error, self._phases) for timed, result in zip(timings, results, strict=True)
        ]

    def padding(self, request: PaddingRequest) -> float | NotMeasured:
        """The final round has the real batches' cycles, so only the padded ones are simulated."""
        task, real = request.task, request.timed.by_batch_size
        batches = batches_of(task.workload, whole=True)
        ragged = [batch for batch in batches if batch.lengths.min() < batch.lengths.max()]
        rows = sum(len(batch.lengths) * int(batch.lengths.max()) for batch in ragged)
        if rows > most_padded_rows(task.workload):
            return NotMeasured(f"padded batches have {rows:,} rows, which would take too long to simulate")
        self._announce(Step("waiting for a core", math.inf))
        with cores.spare():
            self._announce(_simulating(task, rows))
            bench, seconds = Testbench(task, request.bundle), dict(real)
            for batch in ragged:
                cycles, _ = bench.run(np.full_like(batch.lengths, batch.lengths.max()))
                seconds[batch.size] = bench.seconds_of(cycles)
        weights = task.workload.batch_sizes()
        means = [sum(weight * each[size] for size, weight in weights.items()) for each in (real, seconds)]
        return means[1] / means[0]

    def _run(self, request: RunRequest, number: int) -> _Result:
        task, started = request.task, time.perf_counter()
        batches = [] if request.purpose == "check" else batches_of(task.workload, request.purpose == "final")
        rows = affordable_rows(task.workload) + sum(int(batch.lengths.sum()) for batch in batches)
        self._announce(_simulating(task, rows, number))
        bench = Testbench(task, request.bundles[number])
        error = bench.check_edges()
        checked, seconds = time.perf_counter(), {}
        for batch in batches:
            cycles, found = bench.run(batch.lengths)
            seconds[batch.size] = bench.seconds_of(cycles) * batch.stands_for
            error = max(error, found)
        self._phases["check"] += checked - started
        self._phases["time"] += time.perf_counter() - checked
        return _Result(seconds, error)


def _simulating(task: Task, rows: int, bundle: int | None = None) -> Step:
    return Step("being simulated", _PREPARE_SECONDS + rows * row_work(task.workload) / _SLOWEST_RATE, bundle)


class Testbench:
    """A bundle, loaded as users load it, with seeded weights. Its methods raise WrongResult."""

    def __init__(self, task: Task, bundle: bytes) -> None:
        self._task, self._program = task, program_of(task.workload.operator)
        self._sampler, kernel = Sampler(self._program), load_kernel(bundle, device=task.target.backend)
        arrays = self._arrays(np.zeros(self._program.segments or 0, np.int64))
        fpga = kernel.bind(**{name: arrays[name] for name in kernel.manifest.signature.constants}).executable
        assert isinstance(fpga, FpgaExecutable) and fpga.loaded and isinstance(fpga.device.transport, Simulator)
        self.design, self._fpga = fpga.design, fpga
        (self._network, self._weights), self._simulator = fpga.loaded, fpga.device.transport

    def check_edges(self) -> float:
        """A tile and a row, empty segments, and 8-bit results, while the memory stalls. Gives the largest error."""
        task, segments = self._task, self._program.segments
        edges = FpgaBackend().edge_lengths(task.workload.operator, Schedule(self._fpga.library.schedule), task.target)
        ragged, short = np.zeros((2, segments or 4), np.int64)
        ragged[len(ragged) // 3], short[0] = 1, 3
        ragged[-1] = min(max(edges), affordable_rows(task.workload) // 2)
        self._simulator.stall(_STALLS)
        try:
            problem = self._quantised(self._arrays(short))
            *hidden, last = problem.requantisations
            self._exact(replace(problem, requantisations=[*hidden, replace(last, bits=8, shift=last.shift + 6)]), short)
            return self.run(ragged)[1]
        finally:
            self._simulator.stall(0)

    def run(self, lengths: Array) -> tuple[int, float]:
        """Its cycles, and its largest difference from float64, as a share of the output's scale."""
        arrays = self._arrays(lengths)
        problem = self._quantised(arrays)
        results, cycles = self._exact(problem, lengths)
        expected = reference_rows(self._program, arrays, _REFERENCE_WORK)
        reference, output = Reference(expected.positions, expected.values), self._network.dequantise(problem, results)
        try:
            # A few outputs can all be near 0 by chance. Sample inputs and weights give sums of about 1.
            return cycles, reference.check(output, self._program.tolerance, least_scale=1.0)
        except WrongResult as error:
            raise WrongResult(f"on {_label(lengths)}, in int8, {error}") from None

    def seconds_of(self, cycles: int) -> float:
        return max(cycles, 1) / (1e6 * self.design.clock_mhz)

    def _arrays(self, lengths: Array) -> dict[str, Array]:
        return self._sampler.inputs({self._program.offsets[0]: lengths}, int(lengths.sum()))

    def _quantised(self, arrays: dict[str, Array]) -> Problem:
        return self._network.quantise(arrays[self.design.input], arrays[self._program.offsets[0]].tolist())

    def _exact(self, problem: Problem, lengths: Array) -> tuple[Array, int]:
        self._simulator.written()
        results, cycles = self._fpga.device.compute(self.design, self._weights, problem)
        size = len(results) * self.design.layers[-1].padded_outputs * results.itemsize
        expected = self._network.reference(problem)
        if (written := self._simulator.written()) != (size, size):
            raise WrongResult(
                f"on {_label(lengths)}, it wrote {written[0]} bytes across {written[1]}, for a result of {size}"
            )
        if len(wrong := np.argwhere(results != expected)):
            at = tuple(wrong[0].tolist())
            raise WrongResult(
                f"on {_label(lengths)}, out{list(at)} is {results[at]} where the integer reference has {expected[at]}"
            )
        return results, cycles


def _label(lengths: Array) -> str:
    return f"lengths {reprlib.repr(lengths.tolist())}"
