"""A bundle that is loaded on a device, to be checked and timed."""

from __future__ import annotations

import functools
import warnings
from typing import ClassVar

from measure import timing
from measure.case import Case
from measure.padding import PaddedCase
from ragtune.runtime.kernel import Kernel
from ragtune.runtime.loading import load_kernel
from ragtune.runtime.manifest import Manifest
from tuner.backends import get_backend
from tuner.space import Schedule
from tuner.trial import Rates
from workers.measuring.messages import Task


class Candidate:
    """It is loaded and called as users do it. A device that needs more has a subclass."""

    load_seconds: ClassVar[float] = 10.0
    slowest_rate: ClassVar[float] = 2e8
    """Multiply-adds a second. A kernel that is slower still has hung."""
    is_brief: ClassVar[bool] = False
    """Its calls are slow and their times mean little, so it gets few batches and few passes."""
    thins: ClassVar[bool] = True
    """Whether a trial may time a sample of a costly batch. A sample would leave most of a GPU idle."""

    def __init__(self, task: Task, bundle: bytes) -> None:
        self.task, self.error = task, 0.0
        self.manifest = self._load(bundle)
        self._bound: dict[tuple[int, ...], Kernel] = {}

    def _load(self, bundle: bytes) -> Manifest:
        with warnings.catch_warnings(action="ignore"):  # A baseline library warns that it is one.
            self._kernel = load_kernel(bundle, self.task.threads, self.task.runs_on)
        return self._kernel.manifest

    def edge_lengths(self) -> list[int]:
        backend, operator = get_backend(self.task.target.backend), self.task.workload.operator
        return [
            length
            for library in self.manifest.libraries
            for length in backend.edge_lengths(operator, Schedule(library.schedule), library.target)
        ]

    def rewritten_lengths(self) -> list[dict[str, int]]:
        backend, operator = get_backend(self.task.target.backend), self.task.workload.operator
        return [
            lengths
            for library in self.manifest.libraries
            for lengths in backend.rewritten_lengths(operator, Schedule(library.schedule), library.target)
        ]

    def call(self, case: Case | PaddedCase) -> timing.Call:
        """What is timed. Weights are bound, as they are in a program that serves."""
        constants = {name: case.arrays[name] for name in self.manifest.signature.constants}
        key = tuple(map(id, constants.values()))
        if key not in self._bound:
            self._bound[key] = self._kernel.bind(**constants) if constants else self._kernel
        arrays = {name: array for name, array in case.arrays.items() if name not in constants}
        outs = tuple(out.array for out in case.outs)
        return functools.partial(self._bound[key], **arrays, out=outs if len(outs) > 1 else outs[0])

    def run(self, case: Case) -> None:
        """What is checked. A device with memory of its own copies the case there and back, with its guard zones."""
        self.call(case)()

    def fetch_weights(self) -> None:
        """After the last `run`: copy back the inputs that were left on the device, so that a change to them shows."""

    def rates(self) -> Rates | None:
        """The device's, measured now, for the cost model."""
        return None
