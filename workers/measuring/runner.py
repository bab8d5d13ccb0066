"""In the child: load bundles as users do, check them, and time them."""

from __future__ import annotations

import abc
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ragtune.runtime.manifest import Manifest
from tuner import cores
from tuner.backends import get_backend
from tuner.space import Schedule
from tuner.trial import Failure, Measurement
from workers.backends import equipment
from workers.fpga_runner import SimulatedRunner
from workers.measuring import timing
from workers.measuring.case import Case, WrongResult
from workers.measuring.cases import Cases
from workers.measuring.messages import Announce, Blame, Checked, RunRequest, Step, Task
from workers.measuring.rates import host_rates

_SLOWEST_RATE = 2e8
"""Multiply-adds a second. A kernel that is slower still has hung."""
_EMULATION_COST = 100
_PREPARE_SECONDS = 1800.0


class Candidate(abc.ABC):
    """A bundle, loaded on the device."""

    def __init__(self, task: Task, manifest: Manifest) -> None:
        backend = get_backend(task.target.backend)
        self.edge_lengths = [
            length
            for library in manifest.libraries
            for length in backend.edge_lengths(task.workload.operator, Schedule(library.schedule), library.target)
        ]
        self.error = 0.0

    @abc.abstractmethod
    def call(self, case: Case) -> timing.Call:
        """What is timed. Weights are bound, as they are in a program that serves."""

    def run(self, case: Case) -> None:
        """What is checked. A device with memory of its own copies the case there and back, with its guard zones."""
        self.call(case)()


@dataclass
class _Control:
    key: tuple[Task, bytes]
    candidate: Candidate
    leader: float = 1.0
    """The lowest relative time of the trials beside it, with a margin for their noise."""
    whole: tuple[Measurement, Measurement] | None = None
    """Its times on thinned batches and on whole ones."""


def _slowest_rate(task: Task) -> float:
    return _SLOWEST_RATE / (_EMULATION_COST if task.target.is_emulated else 1)


class Runner:
    """Keeps the latest task's cases, and its control, from one request to the next."""

    def __init__(self, announce: Announce) -> None:
        self._announce = announce
        self._cases: Cases | None = None
        self._control: _Control | None = None
        self._phases: dict[str, float] = defaultdict(float)
        self._suspect: int | None = None
        self._simulated = SimulatedRunner(announce)

    def __call__(self, request: RunRequest) -> list[Measurement] | Checked | Blame:
        if request.task.target.backend == "fpga":
            return self._simulated(request)
        self._phases.clear()
        try:
            return self._run(request)
        except WrongResult as error:
            return Blame(Failure("wrong_result", str(error), dict(self._phases)), self._suspect)

    def _run(self, request: RunRequest) -> list[Measurement] | Checked:
        task, final, brief = request.task, request.purpose == "final", request.task.target.is_emulated
        with contextlib.ExitStack() as stack:
            with self._phase("wait", Step("waiting for cores", math.inf)):
                stack.enter_context(cores.reserve(task.threads))
            with self._phase("prepare", Step("computing the reference", _PREPARE_SECONDS)):
                if self._cases is None or (self._cases.workload, self._cases.brief) != (task.workload, brief):
                    self._cases = self._control = None  # Free the old task's memory first.
                    self._cases = Cases(task.workload, request.memory_bytes, brief)
                cases = self._cases
                planned = cases.any_planned() if request.purpose == "check" else cases.planned(final)
            batches = [case for _, case in planned]
            candidates = [self._checked(request, number, cases, batches) for number in range(len(request.bundles))]
            if request.purpose == "check":
                return Checked(candidates[0].error, dict(self._phases))
            if final:
                self._control = None  # The next job's trials start a race of their own.
                results = self._timed(request, candidates, cases, True, timing.FINAL)
            else:
                results = self._trial(request, candidates, cases)
        return [
            replace(result, error=candidate.error, phases=dict(self._phases))
            for result, candidate in zip(results, candidates, strict=True)
        ]

    def _trial(self, request: RunRequest, candidates: list[Candidate], cases: Cases) -> list[Measurement]:
        control, target = self._control, request.task.target
        assert control is not None
        results = self._timed(request, candidates, cases, False, timing.TRIAL, control.leader)
        control.leader = min(control.leader, results[-1].relative * (1 + 2 * results[-1].noise))
        if cases.plan(False).is_thinned:
            # The control runs once on whole batches, which says what a time on the thinned ones stands for.
            if control.whole is None:
                control.whole = results[0], self._timed(request, candidates[:1], cases, True, timing.ONCE)[0]
            results = [timing.scaled(result, *control.whole) for result in results]
        if len(candidates) == 1 and target.backend == "cpu" and not target.is_emulated:
            with self._phase("time", Step("measuring the device", _PREPARE_SECONDS)):
                return [replace(results[0], rates=host_rates())]
        return results

    def _timed(
        self,
        request: RunRequest,
        candidates: list[Candidate],
        cases: Cases,
        held_out: bool,
        effort: timing.Effort,
        leader: float = 1.0,
    ) -> list[Measurement]:
        with self._phase("prepare", Step("computing the reference", _PREPARE_SECONDS)):
            planned = cases.planned(held_out)

        def before_turn(number: int) -> None:
            self._tell(Step("being timed", sum(2 * self._allowance(request, case) for _, case in planned), number))
            if request.task.threads > 1:
                cores.settle()

        with self._phase("time", Step("being timed", _PREPARE_SECONDS)):
            return timing.time_in_turns(
                [[candidate.call(case) for _, case in planned] for candidate in candidates],
                [size for size, _ in planned],
                cases.plan(held_out).weights,
                replace(timing.EMULATED, drops_losers=effort.drops_losers) if cases.brief else effort,
                before_turn,
                leader,
            )

    def _checked(self, request: RunRequest, number: int, cases: Cases, batches: list[Case]) -> Candidate:
        key = (request.task, request.bundles[number])
        is_control = number == 0 and request.purpose == "trial"
        if is_control and self._control and self._control.key == key:
            return self._control.candidate
        loading = 10.0 if request.task.target.backend == "cpu" else 120.0  # A GPU's driver compiles as it loads.
        with self._phase("load", Step("loading", max(request.limits.call_seconds, loading), number)):
            candidate = equipment(request.task.target.backend).candidate(*key)
        with self._phase("prepare", Step("computing the reference", _PREPARE_SECONDS)):
            checks = [*cases.edges(candidate.edge_lengths), *batches]
        with self._phase("check", Step("being checked", _PREPARE_SECONDS)):
            for case in checks:
                case.out.poison()
                input_bytes = sum(array.nbytes for array in case.arrays.values())  # They may be packed or copied first.
                seconds = self._allowance(request, case) + input_bytes / _slowest_rate(request.task)
                self._tell(Step(f"running on {case.label}", seconds, number))
                candidate.run(case)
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
            self._control = _Control(key, candidate)
        return candidate

    @staticmethod
    def _allowance(request: RunRequest, case: Case) -> float:
        return request.limits.call_seconds + case.work / _slowest_rate(request.task)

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
