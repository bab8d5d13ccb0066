"""Which knobs mattered.

A ridge regression gives each value of each knob an effect on the logarithm of the time. Knobs join it one at a time,
the most helpful first. A knob's importance is how much better trials are then predicted, each left out of the fit in
turn. So one that only fits noise has none, and of knobs that always change together, one takes the credit.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FEWEST_TRIALS = 12
_RIDGE = 1.0
_LEAST_GAIN = 0.002
"""Of the variance of the times."""
_ABSENT = "none"
"""The value of a knob that a schedule does not have."""


def importance(trials: Sequence[tuple[Mapping[str, Any], float]]) -> list[dict[str, Any]]:
    """From schedules with their relative times. The most important knob is first, and the shares sum to 1."""
    if len(trials) < _FEWEST_TRIALS:
        return []
    times = np.log([relative for _, relative in trials])
    knobs = {name: _by_value(trials, name) for name in sorted({name for schedule, _ in trials for name in schedule})}
    knobs = {name: values for name, values in knobs.items() if len(values) > 1}
    mattered = _gains(knobs, times) if np.ptp(times) else {}
    return [
        {
            "name": name,
            "share": gain / sum(mattered.values()),
            "values": [
                {"value": value, "count": int(has.sum()), "speedup": float(np.exp(-np.median(times[has])))}
                for value, has in knobs[name].items()
            ],
        }
        for name, gain in sorted(mattered.items(), key=lambda pair: -pair[1])
    ]


def _gains(knobs: Mapping[str, Mapping[Any, NDArray[np.bool_]]], times: NDArray[np.float64]) -> dict[str, float]:
    left = {name: np.array(list(values.values()), np.float64).T for name, values in knobs.items()}
    design, gains = np.ones((len(times), 1)), {}
    error = _held_out_error(design, times)
    while left:
        errors = {name: _held_out_error(np.hstack([design, columns]), times) for name, columns in left.items()}
        name = min(errors, key=errors.__getitem__)
        if error - errors[name] < _LEAST_GAIN * times.var():
            break
        gains[name], error, design = error - errors[name], errors[name], np.hstack([design, left.pop(name)])
    return gains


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
