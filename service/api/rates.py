"""How fast one caller may send requests to one API process: a token bucket for each."""

from __future__ import annotations

from collections import OrderedDict
from time import monotonic

BURST_SECONDS = 5
"""A caller that has been quiet may spend this many seconds' worth at once."""
_MOST_CALLERS = 10_000


class Rates:
    """For one thread, the event loop's."""

    def __init__(self, per_second: float) -> None:
        self.per_second = per_second
        self._full_at: OrderedDict[object, float] = OrderedDict()

    def admit(self, caller: object) -> bool:
        now = monotonic()
        full_at = max(self._full_at.get(caller, now), now) + 1 / self.per_second
        if full_at > now + BURST_SECONDS:
            return False
        self._full_at[caller] = full_at
        self._full_at.move_to_end(caller)
        if len(self._full_at) > _MOST_CALLERS:
            self._full_at.popitem(last=False)
        return True
