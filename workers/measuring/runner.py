"""In the child: load bundles as users do, check them, and time them."""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from measure import cores, timing
from measure.case import Case
from measure.cases import Cases
from measure.check import WrongResult
from measure.padding import NotMeasured, PaddedCase, affordable, is_ragged, padding_ratio
from measure.timing import Timing
from tuner.trial import Failure, Measurement
from workers.measuring.candidate import Candidate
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

_PREPARE_SECONDS = 1800.0
_PREPARING = Step("computing the reference", _PREPARE_SECONDS)
_BRIEF = timing.Effort(seconds=0.05, fewest_passes=2, enough_noise=math.inf)


@dataclass
class _Control:
    key: tuple[Task, bytes]
    candidate: Candidate
    leader: float = 1.0
    """The lowest relative time of the trials beside it, with a margin for their noise."""
    whole: tuple[Timing, Timing] | None = None
    """Its times on thinned batches and on whole ones."""


class Runner:
    """Keeps the latest task's cases, and its control, from one request to the next."""

    def __init__(self, announce: Announce, kind: type[Candidate]) -> None:
        self._announce, self._kind = announce, kind
        self._cases: Cases | None = None
        self._control: _Control | None = None
        self._phases: dict[str, float] = defaultdict(float)
        self._suspect: int | None = None

    def __call__(self, request: RunRequest) -> RunAnswer:
        self._phases.clear()
        try:
            return self._run(request)
        except WrongResult as error:
            return BundleFailure(Failure("wrong_result", str(error), dict(self._phases)), self._suspect)

    def padding(self, request: PaddingRequest) -> float | NotMeasured:
        """On the batches of the final round, which has checked this bundle."""
        task = request.task
        self._tell(Step("waiting for cores", math.inf))
        with cores.reserve(task.threads):
            self._tell(Step("padding the batches", _PREPARE_SECONDS))
            cases = self._cases_of(task, request.memory_bytes)
            plan, program = cases.plan(True), cases.program
            if not any(is_ragged(batch) for _, batch in plan.batches):
                return 1.0
            places = affordable(program, plan.batches, request.timed.by_batch_size, request.memory_bytes)
            if isinstance(places, NotMeasured):
                return places
            real = [cases.planned(True)[place][1] for place in places]
            sizes, lengths = zip(*(plan.batches[place] for place in places), strict=True)
            full = [PaddedCase(program, batch, case) for batch, case in zip(lengths, real, strict=True)]
            candidate = self._kind(task, request.bundle)

            def before_turn(_: int) -> None:
                self._tell(Step("being timed", sum(2 * self._allowance(request, case) for case in full)))
                if task.threads > 1:
                    cores.settle()

            calls = [candidate.call(case) for case in real], [candidate.call(case) for case in full]
            return padding_ratio(*calls, sizes, plan.weights, before_turn)

    def _cases_of(self, task: Task, memory_bytes: int) -> Cases:
        if self._cases is None or self._cases.workload != task.workload:
            self._cases = self._control = None  # Free the old task's memory first.
            self._cases = Cases(task.workload, memory_bytes, self._kind.is_brief, self._kind.thins)
        return self._cases

    def _run(self, request: RunRequest) -> list[Measurement] | Checked:
        task, final = request.task, request.purpose == "final"
        with contextlib.ExitStack() as stack:
            with self._phase("wait", Step("waiting for cores", math.inf)):
                stack.enter_context(cores.reserve(task.threads))
            with self._phase("prepare", _PREPARING):
                cases = self._cases_of(task, request.memory_bytes)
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
            rates = None
            if not final and len(candidates) == 1:
                with self._phase("time", Step("measuring the device", _PREPARE_SECONDS)):
                    rates = candidates[0].rates()
        return [
            replace(measurement_of(result, candidate.error, self._phases), rates=rates)
            for result, candidate in zip(results, candidates, strict=True)
        ]

    def _trial(self, request: RunRequest, candidates: list[Candidate], cases: Cases) -> list[Timing]:
        control = self._control
        assert control is not None
        results = self._timed(request, candidates, cases, False, timing.TRIAL, control.leader)
        control.leader = min(control.leader, results[-1].relative * (1 + 2 * results[-1].noise))
        if cases.plan(False).is_thinned:
            # The control runs once on whole batches, which says what a time on the thinned ones stands for.
            if control.whole is None:
                control.whole = results[0], self._timed(request, candidates[:1], cases, True, timing.ONCE)[0]
            results = [timing.scaled(result, *control.whole) for result in results]
        return results

    def _timed(
        self,
        request: RunRequest,
        candidates: list[Candidate],
        cases: Cases,
        held_out: bool,
        effort: timing.Effort,
        leader: float = 1.0,
    ) -> list[Timing]:
        with self._phase("prepare", _PREPARING):
            planned = cases.planned(held_out)

        def before_turn(number: int) -> None:
            self._tell(Step("being timed", sum(2 * self._allowance(request, case) for _, case in planned), number))
            if request.task.threads > 1:
                cores.settle()

        with self._phase("time", Step("being timed", _PREPARE_SECONDS)):
            return timing.time_in_turns(
                [[candidate.call(case) for _, case in planned] for candidate in candidates],
                replace(_BRIEF, drops_losers=effort.drops_losers) if cases.brief else effort,
                before_turn,
                [size for size, _ in planned],
                cases.plan(held_out).weights,
                leader,
            )

    def _checked(self, request: RunRequest, number: int, cases: Cases, batches: list[Case]) -> Candidate:
        key = (request.task, request.bundles[number])
        is_control = number == 0 and request.purpose == "trial"
        if is_control and self._control and self._control.key == key:
            return self._control.candidate
        with self._phase("load", Step("loading", max(request.limits.call_seconds, self._kind.load_seconds), number)):
            candidate = self._kind(*key)
        with self._phase("prepare", _PREPARING):
            checks = [*cases.edges(candidate.edge_lengths(), candidate.rewritten_lengths()), *batches]
        usual_scales = [max(scales) for scales in zip(*(batch.scales for batch in batches), strict=True)]
        with self._phase("check", Step("being checked", _PREPARE_SECONDS)):
            for case in checks:
                for out in case.outs:
                    out.poison()
                input_bytes = sum(array.nbytes for array in case.arrays.values())  # They may be packed or copied first.
                seconds = self._allowance(request, case) + input_bytes / self._kind.slowest_rate
                self._tell(Step(f"running on {case.label}", seconds, number))
                candidate.run(case)
                self._tell(Step("being checked", _PREPARE_SECONDS, number))
                try:
                    candidate.error = max(candidate.error, case.verify(usual_scales))
                except WrongResult as error:
                    raise WrongResult(f"on {case.label}, {error}") from None
            candidate.fetch_weights()
            # Cases share their weights, so each array is read once.
            for guarded, name in {each: name for case in checks for name, each in case.inputs.items()}.items():
                if not guarded.is_unchanged():
                    raise WrongResult(f"it wrote to its input {name}")
        if is_control:
            self._control = _Control(key, candidate)
        return candidate

    def _allowance(self, request: RunRequest | PaddingRequest, case: Case | PaddedCase) -> float:
        return request.limits.call_seconds + case.work / self._kind.slowest_rate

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
