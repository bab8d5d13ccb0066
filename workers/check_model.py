"""As check.py, for a whole model's bundle: `python -P -m workers.check_model BUNDLE`.

A bundle holds no original. So each kernel is checked against the reference, and the whole against the same model with
the default schedules, which it is also timed beside.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from measure import cores, timing
from measure.check import difference
from measure.plan import sample_of
from ragtune import Workload
from ragtune.runtime.model import Model
from ragtune.runtime.model_bundle import LooseModel, ModelParts, open_model
from tuner.graph.check import LEAST_COSINE, MOST_ERROR
from tuner.trial import Measurement
from workers.check import Expectation, best_timing, checked, default_bundle, has_passed, main
from workers.measuring import Measurer, Task
from workers.measuring.loaded import random_batches
from workers.measuring.messages import measurement_of
from workers.measuring.model_batches import timed_lengths

_CHECKED_TOKENS = 256
_TIMING = replace(timing.FINAL, seconds=4.0)


def examine(path: str, task: Task, expected: Expectation) -> dict[str, Any]:
    with open_model(path) as reader:
        steps, manifest, parameters = reader.steps, reader.manifest, reader.parameter_file()
        kernels = reader.kernels()
    lengths = timed_lengths(task, steps, True)
    shapes = {"batches": [sample_of(lengths[0], _CHECKED_TOKENS).tolist()]}
    tasks = [replace(task, workload=Workload(operator=each.manifest.operator, shapes=shapes)) for each in kernels]
    with Measurer() as measurer:
        measurer.start(task.target.backend)
        libraries = [
            {"kernel": number} | checked(measurer, own, kernel, library)
            for number, (kernel, own) in enumerate(zip(kernels, tasks, strict=True))
            for library in kernel.manifest.libraries
        ]
        if not all(map(has_passed, libraries)):
            return {"libraries": libraries}
        built = [default_bundle(measurer, own) for own in tasks]
    default = LooseModel(ModelParts(manifest.operator, steps, built).to_bytes(), parameters)
    models = [Model(each, task.threads, task.runs_on) for each in (default, path)]
    outputs = (manifest.text.main_output,) if manifest.text else tuple(steps.outputs)
    calls = [
        [functools.partial(one, output=outputs, **each) for each in random_batches(steps, lengths)] for one in models
    ]
    libraries.append(_agreement(manifest.operator, task, *(row[0]() for row in calls)))
    if not has_passed(libraries[-1]):
        return {"libraries": libraries}

    def time() -> Measurement:
        with cores.reserve(task.threads):
            sizes, weights = [len(batch) for batch in lengths], task.workload.batch_sizes()
            return measurement_of(timing.time_in_turns(calls, _TIMING, sizes=sizes, weights=weights)[1], 0.0, {})

    found = best_timing(time, expected)
    assert isinstance(found, dict)
    return {"libraries": libraries, **found}


def _agreement(operator: dict[str, Any], task: Task, default: Sequence[Any], ours: Sequence[Any]) -> dict[str, Any]:
    """Each side has rounding of its own, so the bounds are wider than those against an original."""
    precision = "int8" if "quality" in operator else operator.get("precision", "float32")
    allowed = 2 * math.sqrt(1 - LEAST_COSINE[precision] ** 2) if precision in LEAST_COSINE else 10 * MOST_ERROR
    gaps = [difference(found, wanted) for found, wanted in zip(ours, default, strict=True)]
    return {
        "device_class": task.target.device_class,
        "threads": task.threads,
        "status": "ok" if all(gap <= allowed for gap in gaps) else "wrong_result",
        "detail": f"the whole model is within {max(gaps):.1e} of its outputs' scale from the default schedules'",
    }


if __name__ == "__main__":
    main(examine)
