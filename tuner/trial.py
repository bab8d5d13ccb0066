"""What trying a schedule gives. Pydantic validates and serialises these classes as they are."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from ragtune.validation import FEW_FIELDS, AtMost
from tuner.portfolio import is_portfolio
from tuner.space import Schedule

FailureStatus = Literal["build_error", "wrong_result", "timeout", "crash"]
Phases = Annotated[dict[str, float], AtMost(1000)]

TIE = 0.01
"""A challenger must be faster than the incumbent by this share, however quiet the timing."""


@dataclass(frozen=True)
class Failure:
    status: FailureStatus
    detail: str
    phases: Phases = field(default_factory=dict)
    """Wall seconds spent before it failed, by phase."""


@dataclass(frozen=True)
class Rates:
    """What one core of a device was measured to do in a second."""

    multiply_adds: float
    read_bytes: float


@dataclass(frozen=True)
class Measurement:
    """A schedule that gave right results, timed in turns with the control (the default schedule)."""

    seconds: float
    """The mean time of a batch. With several batch sizes, `relative` times the control's weighted mean."""
    relative: float = 1.0
    """The objective: time over the control's time, averaged over batch sizes by weight. Rounds compare by it."""
    noise: float = 0.0
    """The standard error of `relative`, as a share of it."""
    error: float = 0.0
    """The largest difference from the float64 reference, as a share of the output's scale."""
    by_batch_size: Annotated[dict[int, float], AtMost(10_000)] = field(default_factory=dict)
    """Mean seconds at each batch size."""
    phases: Phases = field(default_factory=dict)
    """Wall seconds by phase: `prepare`, `load`, `check`, `wait` (for cores) and `time`."""
    rates: Annotated[Rates, FEW_FIELDS] | None = None
    """The device's, if they were measured with this trial."""

    @property
    def control_seconds(self) -> float:
        return self.seconds / self.relative

    def beats(self, incumbent: Measurement) -> bool:
        """Whether this is faster by more than a tie and the noise."""
        return self.relative < incumbent.relative * (1 - max(TIE, self.noise, incumbent.noise))


Outcome = Measurement | Failure


@dataclass(frozen=True)
class Trial:
    schedule: Schedule
    outcome: Outcome | None = None
    """None while the trial waits for a board."""


def fastest(history: Iterable[Trial], count: int) -> list[Schedule]:
    """The best measured schedules, each once. The best that is no portfolio leads, so that it always meets them."""
    timed = [(trial.outcome.relative, trial.schedule) for trial in history if isinstance(trial.outcome, Measurement)]
    ranked = [schedule for _, schedule in sorted(timed, key=lambda pair: pair[0])]
    singles = [schedule for schedule in ranked if not is_portfolio(schedule)]
    return list(dict.fromkeys(singles[:1] + ranked))[:count]


def winner(finals: Iterable[Trial], incumbent: Schedule) -> Trial | None:
    """The best of finalists that were timed together. None if every one failed.

    A tie keeps the incumbent, and a portfolio that only ties with a single schedule loses to it.
    """
    timed = {trial.schedule: trial.outcome for trial in finals if isinstance(trial.outcome, Measurement)}
    if not timed:
        return None
    best = min(timed, key=lambda schedule: timed[schedule].relative)
    single = min((each for each in timed if not is_portfolio(each)), key=lambda s: timed[s].relative, default=best)
    if not timed[best].beats(timed[single]):
        best = single
    if incumbent in timed and not timed[best].beats(timed[incumbent]):
        best = incumbent
    return Trial(best, timed[best])


def winners(
    finals: Sequence[Trial], rivals: Collection[Schedule], default: Schedule, stored: Schedule | None
) -> tuple[Schedule, Schedule] | None:
    """The schedule to serve after a final round, and the job's own result, which is never one of the `rivals`.

    The `stored` best is the one to beat, unless it was slower than the default. None if the job has no result.
    """
    timed = {trial.schedule: trial.outcome for trial in finals if isinstance(trial.outcome, Measurement)}
    to_beat = stored if stored is not None and stored in timed and timed[stored].relative <= 1 else default
    served = winner(finals, to_beat)
    own = [trial for trial in finals if trial.schedule not in rivals]
    result = winner(own, to_beat) if served and served.schedule in rivals else served
    return (served.schedule, result.schedule) if served and result else None
