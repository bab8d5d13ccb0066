"""Portfolios worth a trial: the leader, paired with another good schedule on one side of a length."""

from __future__ import annotations

from collections.abc import Sequence

from tuner.costmodel import Features
from tuner.portfolio import PREFIX, THRESHOLD, THRESHOLDS
from tuner.space import Schedule, Space

_SMALLEST_SHARE = 0.1
"""Each side must get this much of the work, or no gain on it could be measured."""


def pairings(space: Space, elite: Sequence[Schedule], features: Features) -> list[Schedule]:
    leader, pairs = elite[0], []
    for other in elite[1:]:
        theirs = leader.changed({name: other[name] for name in space.swappable})
        for long, short in ((leader, theirs), (theirs, leader)):
            changes = {PREFIX + name: value for name, value in short.items() if value != long[name]}
            if changes and (pair := long.changed({**changes, THRESHOLD: THRESHOLDS[0]})) in space:
                pairs.append(pair)
    if not pairs:
        return []
    shares = {length: features(pairs[0].changed({THRESHOLD: length}))["short_share"] for length in THRESHOLDS}
    useful = [length for length, share in shares.items() if _SMALLEST_SHARE <= share <= 1 - _SMALLEST_SHARE]
    return [pair.changed({THRESHOLD: length}) for pair in pairs for length in useful]
