"""A search in a job's rounds, with no service."""

from __future__ import annotations

from collections.abc import Callable

from service.jobs.planning import ROUND_SIZE
from tuner.search import Strategy
from tuner.space import Schedule, Space
from tuner.trial import Outcome, Trial


def run_rounds(strategy: Strategy, space: Space, outcome: Callable[[Schedule], Outcome], trials: int) -> list[Trial]:
    """The default alone, and then a round at a time."""
    history: list[Trial] = []
    while proposals := strategy.propose(space, history, min(ROUND_SIZE if history else 1, trials - len(history))):
        history += [Trial(each.schedule, outcome(each.schedule)) for each in proposals]
    return history
