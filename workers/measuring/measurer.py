"""The worker's side of the measuring children."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from measure.bench.session import timing_environment
from measure.padding import NotMeasured
from measure.plan import plan_for
from measure.roofline import Roofline
from ragtune.errors import InputError
from ragtune.runtime.target import Target, usable_cpus
from tuner.backends import get_backend
from tuner.space import Schedule
from tuner.trial import Failure, Measurement, Outcome
from wire.messages import Findings
from wire.room import require_scratch_room
from workers.board import memory_bytes
from workers.measuring.messages import (
    BuildRequest,
    Built,
    BundleFailure,
    Checked,
    FinaliseRequest,
    Interrupted,
    Limits,
    ModelPaddingRequest,
    ModelRequest,
    ModelResult,
    ModelRooflineRequest,
    PaddingRequest,
    PeerRequest,
    PlanRequest,
    RooflineRequest,
    RunRequest,
    Task,
)
from workers.measuring.process import Child, Role

log = logging.getLogger(__name__)

_MOST_REQUESTS = 1000
"""A child is then replaced, so that nothing it leaks adds up."""


class Measurer:
    """Two long-lived children, started on first use and again after each death. They die with this process.

    One builds. The other runs kernels without the compiler, as users do, and is quick to replace after a crash.

    Whatever a candidate does comes back as a `Failure`. Calls raise only `Interrupted`, and `InputError` when the
    task itself cannot run on this device (too big for its memory, more threads than CPUs): that fails the job.
    A failure while the scratch disk is full is no fault of the candidate's, and is raised as a `RagtuneError`.
    One thread makes the calls; any thread may `interrupt` or `close`.
    """

    def __init__(self, limits: Limits | None = None) -> None:
        self._limits = limits or Limits()
        self._memory_bytes = self._limits.memory_bytes or memory_bytes() * 4 // 5
        self._interrupted = threading.Event()
        self._builder = _ChildSlot("build", self._interrupted, self._note_wait)
        self._runner = _ChildSlot("run", self._interrupted, self._note_wait)
        self.waiting_for = ""
        """What has held up the running call for a while."""

    def start(self, builds_for: str | None = "cpu") -> None:
        """Start the children now, without waiting, so that they and a back end's compiler load before any work."""
        with contextlib.suppress(Interrupted):
            if builds_for:
                self._builder.fill([get_backend(builds_for).compiler])
            self._runner.fill()

    def build(self, task: Task, schedule: Schedule, target: Target | None = None) -> Built | Failure:
        """A one-library bundle, for `target` (the baseline, say) if given, or else for the task's."""
        built: Built | Failure = self._ask(self._builder, BuildRequest(task, schedule, target or task.target))
        return built

    def finalise(self, task: Task, bundle: bytes) -> Built | Failure:
        """The bundle after `BoardDevice.finalise`."""
        built: Built | Failure = self._ask(self._builder, FinaliseRequest(task, bundle))
        return built

    def measure(self, task: Task, bundle: bytes, control: bytes | None = None) -> Outcome:
        """Check one bundle, then time it in turns with `control`, the default schedule's bundle.

        Call it for each trial of a round. The default itself needs no control, and its `relative` is 1.
        """
        bundles = [bundle] if control is None or control == bundle else [control, bundle]
        answer: list[Outcome] | BundleFailure = self._run(task, bundles, "trial")
        if not isinstance(answer, BundleFailure):
            return answer[-1]
        if len(bundles) > 1 and answer.bundle == 0:
            return _because_of_the_control(answer.failure)
        return answer.failure

    def retime(self, task: Task, finalists: Sequence[bytes], control: bytes) -> tuple[Outcome, list[Outcome]]:
        """Check and time all in turns, on held-out batches. Returns the control's outcome, and each finalist's.

        A finalist may be the control. `tuner.trial.winner` picks from the outcomes.
        """
        bundles = [control, *finalists]
        outcomes = _without_failures(lambda left: self._run(task, left, "final"), bundles, _because_of_the_control)
        return outcomes[control], [outcomes[bundle] for bundle in finalists]

    def check(self, task: Task, bundle: bytes) -> Checked | Failure:
        """Check without timing, as for the baseline library."""
        answer: Checked | BundleFailure = self._run(task, [bundle], "check")
        return answer.failure if isinstance(answer, BundleFailure) else answer

    def run_models(self, request: ModelRequest) -> dict[bytes, ModelResult | Failure]:
        """By assembly. Whole models get a child of their own, so that their weights are freed afterwards."""
        with self._own_child("whole") as slot:

            def ask(left: Sequence[bytes]) -> Any:
                return slot.ask(replace(request, assemblies=tuple(left)), self._memory_bytes)

            return _without_failures(ask, request.assemblies, lambda failure: failure)

    def plan_model(self, request: PlanRequest) -> Findings | Failure:
        with self._own_child("whole") as slot:
            found: Findings | Failure = self._ask(slot, request)
            return found

    def padding(self, task: Task, bundle: bytes, timed: Measurement) -> float | NotMeasured:
        """A finalist's time on padded batches, over its time on real ones. `timed` is from `retime`."""
        request = PaddingRequest(task, bundle, timed, self._limits, self._memory_bytes)
        ratio: float | NotMeasured = self._figure(self._runner, request)
        return ratio

    def model_padding(self, request: ModelPaddingRequest) -> float | NotMeasured:
        with self._own_child("whole") as slot:
            ratio: float | NotMeasured = self._figure(slot, request)
            return ratio

    def roofline(self, task: Task, bundle: bytes) -> Roofline | NotMeasured:
        roof: Roofline | NotMeasured = self._figure(self._builder, RooflineRequest(task, bundle, self._memory_bytes))
        return roof

    def model_roofline(self, task: Task, assembly: bytes) -> Roofline | NotMeasured:
        roof: Roofline | NotMeasured = self._figure(self._builder, ModelRooflineRequest(task, assembly))
        return roof

    def peer(self, task: Task, bundle: bytes, library: str) -> float | NotMeasured:
        """The library's best time over the bundle's. It gets a child of its own, in which nothing else has loaded."""
        with self._own_child("peer", timing_environment(task.threads)) as slot:
            ratio: float | NotMeasured = self._figure(slot, PeerRequest(task, bundle, library))
            return ratio

    def interrupt(self) -> None:
        """Make the running call, and every later one until `resume`, raise `Interrupted` at once."""
        self._interrupted.set()

    def resume(self) -> None:
        """Take calls again. Call it when a round starts."""
        self._interrupted.clear()

    def close(self) -> None:
        """Interrupt, and end the children."""
        self.interrupt()
        self._builder.close()
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _note_wait(self, words: str) -> None:
        self.waiting_for = words
        if words:
            log.warning("waiting for %s", words)

    def _own_child(self, role: Role, environment: Mapping[str, str] | None = None) -> contextlib.closing[_ChildSlot]:
        return contextlib.closing(_ChildSlot(role, self._interrupted, self._note_wait, environment))

    def _ask(self, slot: _ChildSlot, request: object) -> Any:
        """For a request about one bundle, which is to blame for any failure."""
        answer = slot.ask(request, self._memory_bytes)
        return answer.failure if isinstance(answer, BundleFailure) else answer

    def _figure(self, slot: _ChildSlot, request: object) -> Any:
        """Whatever goes wrong becomes the reason that it was not measured."""
        answer = self._ask(slot, request)
        return NotMeasured(answer.detail) if isinstance(answer, Failure) else answer

    def _admit(self, task: Task) -> None:
        if task.threads > usable_cpus():
            raise InputError(f"{task.threads} threads were asked for, but this device has {usable_cpus()} CPUs to use")
        for held_out in (False, True):
            plan_for(task.workload, held_out, self._memory_bytes)

    def _run(self, task: Task, bundles: Sequence[bytes], purpose: Literal["check", "trial", "final"]) -> Any:
        self._admit(task)
        request = RunRequest(task, tuple(bundles), purpose, self._limits, self._memory_bytes)
        return self._runner.ask(request, self._memory_bytes)


class _ChildSlot:
    """The place of one child, filled again whenever it is empty."""

    def __init__(
        self,
        role: Role,
        interrupted: threading.Event,
        on_wait: Callable[[str], None],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._role: Role = role
        self._environment = environment
        self._interrupted, self._on_wait = interrupted, on_wait
        self._child: Child | None = None
        self._lock = threading.RLock()

    def fill(self, preloaded: Sequence[str] = ()) -> Child:
        with self._lock:
            if self._interrupted.is_set():
                raise Interrupted("measuring was interrupted")
            if self._child is None or not self._child.is_alive:
                self.close()
                self._child = Child(self._role, self._environment, preloaded)
            return self._child

    def close(self) -> None:
        with self._lock:
            if self._child:
                self._child.kill()
            self._child = None

    def ask(self, request: object, memory_bytes: int) -> Any:
        answer, was_killed = self._ask_once(request, memory_bytes)
        if was_killed:  # Only a second death is put down to the candidate.
            answer, _ = self._ask_once(request, memory_bytes)
        if isinstance(answer, BundleFailure):
            require_scratch_room()
        return answer

    def _ask_once(self, request: object, memory_bytes: int) -> tuple[Any, bool]:
        with self._lock:
            child, trusted = self.fill(), False
            try:
                answer = child.ask(request, memory_bytes, self._interrupted, self._on_wait)
                # A kernel that went wrong in any way may have damaged the memory that later checks rely on.
                trusted = not isinstance(answer, BundleFailure) or answer.failure.status == "build_error"
                return answer, not trusted and child.was_killed
            finally:
                self._on_wait("")
                if not trusted or child.requests >= _MOST_REQUESTS:
                    self.close()


def _without_failures(
    ask: Callable[[Sequence[bytes]], Any], bundles: Sequence[bytes], for_the_others: Callable[[Failure], Failure]
) -> dict[bytes, Any]:
    """One that fails is left out, and the rest are asked for again. If the first, the control, fails, all do."""
    outcomes: dict[bytes, Any] = {}
    while left := [bundle for bundle in dict.fromkeys(bundles) if bundle not in outcomes]:
        answer = ask(left)
        if not isinstance(answer, BundleFailure):
            outcomes.update(zip(left, answer, strict=True))
        elif answer.bundle:
            outcomes[left[answer.bundle]] = answer.failure
        else:
            outcomes.update(dict.fromkeys(left, for_the_others(answer.failure)))
            outcomes[bundles[0]] = answer.failure
    return outcomes


def _because_of_the_control(failure: Failure) -> Failure:
    return replace(failure, detail=f"the default schedule, timed beside it, failed: {failure.detail}")
