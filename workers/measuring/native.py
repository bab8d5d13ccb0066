"""A bundle that runs on this CPU, loaded as users load it."""

from __future__ import annotations

import functools
import warnings

from ragtune.runtime.kernel import Kernel, load
from workers.measuring import timing
from workers.measuring.case import Case
from workers.measuring.messages import Task
from workers.measuring.runner import Candidate


class NativeCandidate(Candidate):
    def __init__(self, task: Task, bundle: bytes) -> None:
        with warnings.catch_warnings(action="ignore"):  # A baseline library warns that it is one.
            self._kernel = load(bundle, threads=task.threads)
        super().__init__(task, self._kernel.manifest)
        self._constants = self._kernel.manifest.signature.constants
        self._bound: dict[tuple[int, ...], Kernel] = {}

    def call(self, case: Case) -> timing.Call:
        constants = {name: case.arrays[name] for name in self._constants}
        key = tuple(map(id, constants.values()))
        if key not in self._bound:
            self._bound[key] = self._kernel.bind(**constants) if constants else self._kernel
        arrays = {name: array for name, array in case.arrays.items() if name not in constants}
        return functools.partial(self._bound[key], **arrays, out=case.out.array)
