"""What a bundle does: its schedule, its loop nest, its padding, and how near the core's peak it runs."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable

from pydantic import BaseModel

from ragtune import Workload
from ragtune.errors import InputError
from ragtune.runtime.bundle import Bundle
from ragtune.runtime.kernel import Kernel
from tuner import cores
from tuner.backends import get_backend
from tuner.backends.cpu.accounting import Work, work_of
from tuner.backends.cpu.plan import Plan
from tuner.ops.samples import Sampler, bytes_of
from tuner.space import Schedule

_BATCH_BYTES = 256 << 20
_SECONDS = 1.0


class Explanation(BaseModel):
    device_class: str
    threads: int
    schedule: dict[str, bool | int | str]
    knobs: dict[str, str]
    """What each knob means."""
    loop_nest: str
    batch_size: int
    unit: str
    useful: float
    """In `unit`, for a batch."""
    padding: float
    """The share of what the kernel computes that is thrown away."""
    seconds: float
    bytes_per_second: float
    """Of the arguments and the result, each counted once."""
    peak_flops: dict[str, float]
    """Of one core, measured, for each arithmetic in use."""
    peak_share: float | None
    """The time that the useful multiply-adds would take at the peak of every thread, over the time taken."""


def explain(bundle: Bundle, workload: Workload, threads: int | None) -> Explanation:
    """Timed here and now, on the commonest batch size, in turns with the peak."""
    from tuner.backends.cpu.peak import peak_loop

    kernel = Kernel(bundle, threads)
    library, operator, backend = kernel.library, workload.operator, get_backend("cpu")
    if library.generator_version != backend.generator_version:
        raise InputError("this bundle was built by another version of the compiler: tune it again to explain it")
    space = backend.space(operator, library.target, library.threads)
    schedule = space.parse(Schedule(library.schedule))
    plan, weights = Plan(operator, schedule, library.target), workload.batch_sizes()
    size = max(weights, key=weights.__getitem__)
    batches = workload.draw(size, 8, 0, held_out=True)
    volumes = [sum(bytes_of(plan.program, t, b) for t in (*plan.program.inputs, plan.program.result)) for b in batches]
    batches = batches[: max(1, _BATCH_BYTES // max(*volumes, 1))]

    works = [work for lengths in batches for work in work_of(plan, lengths)]
    counted: list[Work] = [work for work in works if work.arithmetic] or works
    peaks = {name: peak_loop(plan, name) for name in {work.arithmetic for work in counted if work.arithmetic}}
    sampler = Sampler(plan.program)
    inputs = [sampler.inputs(lengths, seed) for seed, lengths in enumerate(batches)]
    constants = {name: inputs[0][name] for name in kernel.manifest.signature.constants}
    bound = kernel.bind(**constants)
    calls = [functools.partial(bound, **{n: a for n, a in each.items() if n not in constants}) for each in inputs]
    with cores.reserve(kernel.threads):
        times = _median_seconds([*calls, *(call for call, _ in peaks.values())])
    seconds = sum(times[: len(calls)])
    rates = {
        name: amount / taken for (name, (_, amount)), taken in zip(peaks.items(), times[len(calls) :], strict=True)
    }

    useful, computed = sum(work.useful for work in counted), sum(work.computed for work in counted)
    at_peak = sum(work.useful / rates[work.arithmetic] for work in counted if work.arithmetic)
    return Explanation(
        device_class=library.target.device_class,
        threads=kernel.threads,
        schedule=dict(schedule),
        knobs={knob.name: knob.help for knob in space.knobs},
        loop_nest=backend.describe(operator, schedule, library.target),
        batch_size=size,
        unit="multiply-adds" if rates else "elements",
        useful=useful / len(batches),
        padding=1 - useful / computed if computed else 0.0,
        seconds=seconds / len(batches),
        bytes_per_second=sum(volumes[: len(batches)]) / seconds,
        peak_flops={name: 2 * rate for name, rate in rates.items()},
        peak_share=at_peak / kernel.threads / seconds if rates else None,
    )


def _median_seconds(calls: list[Callable[[], object]]) -> list[float]:
    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + _SECONDS
    while len(samples[0]) < 3 or time.perf_counter() < deadline:
        for call, taken in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in samples]
