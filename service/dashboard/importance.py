"""Which knobs mattered.

A ridge regression gives each value of each knob an effect on the logarithm of the time. A knob's importance is how much
worse trials are predicted, each left out of the fit in turn, without that knob. So one that only fits noise has none.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FEWEST_TRIALS = 12
_RIDGE = 1.0
_ABSENT = "none"
"""The value of a knob that a schedule does not have."""


def importance(trials: Sequence[tuple[Mapping[str, Any], float]]) -> list[dict[str, Any]]:
    """From schedules with their relative times. The most important knob is first, and the shares sum to 1."""
    if len(trials) < _FEWEST_TRIALS:
        return []
    times = np.log([relative for _, relative in trials])
    knobs = {name: _by_value(trials, name) for name in sorted({name for schedule, _ in trials for name in schedule})}
    knobs = {name: values for name, values in knobs.items() if len(values) > 1}
    if not knobs or np.ptp(times) == 0:
        return []
    design = np.array([np.ones(len(times)), *(has for values in knobs.values() for has in values.values())]).T
    owners = np.array(["", *(name for name, values in knobs.items() for _ in values)])
    whole = _held_out_error(design, times)
    losses = {name: _held_out_error(design[:, owners != name], times) - whole for name in knobs}
    mattered = {name: loss for name, loss in losses.items() if loss > 0}
    if _held_out_error(design[:, np.isin(owners, ["", *mattered])], times) >= times.var():
        return []
    return [
        {
            "name": name,
            "share": loss / sum(mattered.values()),
            "values": [
                {"value": value, "count": int(has.sum()), "speedup": float(np.exp(-np.median(times[has])))}
                for value, has in knobs[name].items()
            ],
        }
        for name, loss in sorted(mattered.items(), key=lambda pair: -pair[1])
    ]


def _by_value(trials: Sequence[tuple[Mapping[str, Any], float]], name: str) -> dict[Any, NDArray[np.bool_]]:
    column = [schedule.get(name, _ABSENT) for schedule, _ in trials]
    numbers = {value: at for at, value in enumerate(sorted(set(column), key=lambda v: (isinstance(v, str), v)))}
    codes = np.array([numbers[value] for value in column])
    return {value: codes == at for value, at in numbers.items()}


def _held_out_error(design: NDArray[np.float64], times: NDArray[np.float64]) -> float:
    penalty = np.diag([0.0] + [_RIDGE] * (design.shape[1] - 1))
    spread = design @ np.linalg.inv(design.T @ design + penalty)
    leverage = (spread * design).sum(axis=1)
    residuals = times - design @ (times @ spread)
    return float(np.mean((residuals / (1 - leverage)) ** 2))
