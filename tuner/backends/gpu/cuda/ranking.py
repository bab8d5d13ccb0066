"""The places of a row's k largest terms.

for rank in k:
    for step in band, by its block:
        each lane keeps its best term of those that come after the last one found
    store the place of the lanes' best
"""

from __future__ import annotations

from tuner.backends.gpu.cuda.scope import Scope
from tuner.backends.gpu.cuda.steps import Steps
from tuner.backends.gpu.cuda.values import Value, both, compare, constant, position, select
from tuner.lowering.definitions import read_of
from tuner.lowering.stages import Selection
from tuner.ops.ir import Expr

_LARGEST = 2**31 - 1
"""The key of a NaN, and the place of no term."""


def emit_ranking(steps: Steps, stage: Selection) -> None:
    scope, rank, axis = steps.scope, stage.rank, steps.axis
    code, kind = scope.code, "int64" if scope.is_integer(rank.term) else "int32"
    highest = 2**63 - 1 if kind == "int64" else _LARGEST
    last_key = code.variable("last_key", constant(highest, kind), steps.results)
    last_place = code.variable("last_place", position(-1), steps.results)
    with code.loop(0, scope.segment.extent(rank.rank) if rank.rank else 1) as number:
        keys = code.variable("keys", constant(-highest - 1, kind), steps.shape)
        places = code.variable("places", position(_LARGEST), steps.shape)
        with steps.each() as here:
            key, place = code.let(_key(here, rank.term), "key"), here.indices[rank.index]
            is_later = (key < last_key) | (compare("==", key, last_key) & (place > last_place))
            is_better = (key > keys) | compare("==", places, _LARGEST)
            included = both(here.inside([rank.index]), here.holds(rank.condition))
            wins = code.let(is_later & is_better if included is None else is_later & is_better & included, "wins")
            code.assign(keys, select(wins, key, keys))
            code.assign(places, select(wins, place, places))
        code.assign(last_key, keys.reduced("max", axis, keep=True))
        code.assign(last_place, select(compare("==", keys, last_key), places, _LARGEST).reduced("min", axis, keep=True))
        here = scope.at({rank.rank: number} if rank.rank else {})
        here.write(read_of(stage.target), select(last_place < _LARGEST, last_place, -1))


def _key(scope: Scope, term: Expr) -> Value:
    """An integer that is ordered as the terms are. The two zeros are equal, and so are all NaNs."""
    if scope.is_integer(term):
        return scope.integer(term).cast("int64")
    value = scope.number(term)
    bits = scope.code.let(value.bits_as("int32"))
    size = bits & _LARGEST
    return select(compare("==", value, value), select(bits < 0, 0 - size, size), _LARGEST)
