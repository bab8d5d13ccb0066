"""What every search strategy is given, and what it answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tuner.space import Schedule, Space
from tuner.trial import Trial


@dataclass(frozen=True)
class Proposal:
    schedule: Schedule
    predicted: float | None = None
    """The cost model's score, if a model chose it: the default's time over this time, so higher is better."""


class Strategy(Protocol):
    def propose(self, space: Space, history: Sequence[Trial], count: int) -> list[Proposal]:
        """Up to `count` legal schedules that are not in `history`; none once the space is used up.

        The default comes first if it has not been tried. `history` holds this job's trials, waiting ones among
        them, and any that earlier jobs stored for the same workload, device class, threads and generator.
        """
