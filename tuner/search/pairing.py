"""Portfolios worth a trial: the leader, paired with another good schedule on one side of a length."""

from __future__ import annotations

from collections.abc import Sequence

from tuner.portfolio import PREFIX, THRESHOLD, THRESHOLDS
from tuner.search import Features
from tuner.space import Schedule, Space

_SMALLEST_SHARE = 0.1
"""Each side must get this much of the work, or no gain on it could be measured."""


def pairings(space: Space, elite: Sequence[Schedule], features: Features) -> list[Schedule]:
    leader, found = elite[0], []
    for other in elite[1:]:
        theirs = leader.changed({name: other[name] for name in space.swappable})
        for long, short in ((leader, theirs), (theirs, leader)):
            changes = {PREFIX + name: value for name, value in short.items() if value != long[name]}
            found += [long.changed(changes)] if changes else []
    found = [each for each in found if each.changed({THRESHOLD: THRESHOLDS[0]}) in space]
    useful = [
        length
        for length in (THRESHOLDS if found else ())
        if _SMALLEST_SHARE <= features(found[0].changed({THRESHOLD: length}))["short_share"] <= 1 - _SMALLEST_SHARE
    ]
    return [each.changed({THRESHOLD: length}) for each in found for length in useful]
