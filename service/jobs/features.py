"""Features, remembered from one search step to the next.

Each step trains on all of a task's trials, and working out their features again would be most of its time.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping

from ragtune import Workload
from ragtune.runtime.target import Target
from tuner.search import Features, features_of
from tuner.space import Schedule
from tuner.trial import Rates

_MOST_SCHEDULES = 30_000
_known: OrderedDict[tuple[str, Schedule], Mapping[str, float]] = OrderedDict()


def remembered_features(workload: Workload, target: Target, threads: int, rates: Rates | None) -> Features:
    subject, work_out = f"{workload.hash}/{target!r}/{threads}/{rates}", features_of(workload, target, threads, rates)

    def features(schedule: Schedule) -> Mapping[str, float]:
        found = _known.pop((subject, schedule), None) or work_out(schedule)
        _known[subject, schedule] = found
        if len(_known) > _MOST_SCHEDULES:
            _known.popitem(last=False)
        return found

    return features
