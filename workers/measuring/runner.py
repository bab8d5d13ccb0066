"""In the child: load bundles as users do, check them, and time them."""

from __future__ import annotations

import contextlib
import functools
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ragtune.runtime.kernel import Kernel, load
from tuner import cores
from tuner.backends import get_backend
from tuner.space import Schedule
from tuner.trial import Failure, Measurement
from workers.measuring import timing
from workers.measuring.cases import Case, Cases, WrongResult
from workers.measuring.messages import Announce, Blame, Checked, RunRequest, Step, Task
from workers.measuring.plan import plan_for

_SLOWEST_RATE = 2e8
"""Multiply-adds a second. A kernel that is slower still has hung."""
_PREPARE_SECONDS = 1800.0


class Candidate:
    def __init__(self, task: Task, bundle: bytes) -> None:
        with warnings.catch_warnings(action="ignore"):  # A baseline library warns that it is one.
            self._kernel = load(bundle, threads=task.threads)
        manifest = self._kernel.manifest
        backend = get_backend(task.target.backend)
        self.edge_lengths = [
            length
            for library in manifest.libraries
            for length in backend.edge_lengths(task.workload.operator, Schedule(library.schedule), library.target)
        ]
        self._constants = manifest.signature.constants
        self._bound: dict[tuple[int, ...], Kernel] = {}
        self.error = 0.0

    def call(self, case: Case) -> timing.Call:
        """Weights are bound, as they are in a program that serves."""
        constants = {name: case.arrays[name] for name in self._constants}
        key = tuple(map(id, constants.values()))
        if key not in self._bound:
            self._bound[key] = self._kernel.bind(**constants) if constants else self._kernel
        arrays = {name: array for name, array in case.arrays.items() if name not in constants}
        return functools.partial(self._bound[key], **arrays, out=case.out.array)


class Runner:
    """Keeps the latest task's cases, and its control, from one request to the next."""

    def __init__(self, announce: Announce) -> None:
        self._announce = announce
        self._cases: Cases | None = None
        self._control: tuple[tuple[Task, bytes], Candidate] | None = None
        self._phases: dict[str, float] = defaultdict(float)
        self._suspect: int | None = None

    def __call__(self, request: RunRequest) -> list[Measurement] | Checked | Blame:
        self._phases.clear()
        try:
            return self._run(request)
        except WrongResult as error:
            return Blame(Failure("wrong_result", str(error), dict(self._phases)), self._suspect)

    def _run(self, request: RunRequest) -> list[Measurement] | Checked:
        task, final = request.task, request.purpose == "final"
        with contextlib.ExitStack() as stack:
            with self._phase("wait", Step("waiting for cores", math.inf)):
                stack.enter_context(cores.reserve(task.threads))
            with self._phase("prepare", Step("computing the reference", _PREPARE_SECONDS)):
                if self._cases is None or self._cases.workload != task.workload:
                    self._cases = self._control = None  # Free the old task's memory first.
                    self._cases = Cases(task.workload, request.memory_bytes)
                planned = self._cases.any_planned() if request.purpose == "check" else self._cases.planned(final)
            batches = [case for _, case in planned]
            candidates = [
                self._checked(request, number, self._cases, batches) for number in range(len(request.bundles))
            ]
            if request.purpose == "check":
                return Checked(candidates[0].error, dict(self._phases))

            def before_turn(number: int) -> None:
                self._tell(Step("being timed", sum(2 * self._allowance(request, case) for case in batches), number))
                if task.threads > 1:
                    cores.settle()

            with self._phase("time", Step("being timed", _PREPARE_SECONDS)):
                results = timing.time_in_turns(
                    [[candidate.call(case) for case in batches] for candidate in candidates],
                    [size for size, _ in planned],
                    plan_for(task.workload, final, request.memory_bytes).weights,
                    timing.FINAL if final else timing.TRIAL,
                    before_turn,
                )
        return [
            replace(result, error=candidate.error, phases=dict(self._phases))
            for result, candidate in zip(results, candidates, strict=True)
        ]

    def _checked(self, request: RunRequest, number: int, cases: Cases, batches: list[Case]) -> Candidate:
        key = (request.task, request.bundles[number])
        is_control = number == 0 and request.purpose == "trial"
        if is_control and self._control and self._control[0] == key:
            return self._control[1]
        with self._phase("load", Step("loading", max(request.limits.call_seconds, 10.0), number)):
            candidate = Candidate(*key)
        with self._phase("prepare", Step("computing the reference", _PREPARE_SECONDS)):
            checks = [*cases.edges(candidate.edge_lengths), *batches]
        weight_bytes = sum(array.nbytes for array in checks[0].arrays.values())  # The empty batch holds only weights.
        with self._phase("check", Step("being checked", _PREPARE_SECONDS)):
            for case in checks:
                case.out.poison()
                seconds = self._allowance(request, case) + weight_bytes / _SLOWEST_RATE
                self._tell(Step(f"running on {case.label}", seconds, number))
                candidate.call(case)()
                self._tell(Step("being checked", _PREPARE_SECONDS, number))
                try:
                    candidate.error = max(candidate.error, case.verify(max(batch.scale for batch in batches)))
                except WrongResult as error:
                    raise WrongResult(f"on {case.label}, {error}") from None
            # Cases share their weights, so each array is read once.
            for guarded, name in {each: name for case in checks for name, each in case.inputs.items()}.items():
                if not guarded.is_unchanged():
                    raise WrongResult(f"it wrote to its input {name}")
        if is_control:
            self._control = (key, candidate)
        return candidate

    @staticmethod
    def _allowance(request: RunRequest, case: Case) -> float:
        return request.limits.call_seconds + case.work / _SLOWEST_RATE

    def _tell(self, step: Step) -> None:
        self._suspect = step.bundle
        self._announce(step)

    @contextlib.contextmanager
    def _phase(self, name: str, step: Step) -> Iterator[None]:
        self._tell(step)
        start = time.perf_counter()
        try:
            yield
        finally:
            self._phases[name] += time.perf_counter() - start
