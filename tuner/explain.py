"""What a bundle does: its schedule, its loop nest, its padding, and how near the core's peak it runs."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pydantic import BaseModel

from ragtune import Workload
from ragtune.errors import InputError
from ragtune.operators import Operator
from ragtune.runtime.arrays import Array
from ragtune.runtime.bundle import Bundle
from ragtune.runtime.gpu.device import open_device, parse_device
from ragtune.runtime.gpu.kernel import GpuKernel
from ragtune.runtime.kernel import Kernel
from ragtune.runtime.manifest import Library
from tuner import cores
from tuner.backends import get_backend
from tuner.backends.cpu.accounting import Work, work_of
from tuner.backends.cpu.plan import Plan
from tuner.backends.gpu.accounting import Work as GpuWork
from tuner.backends.gpu.accounting import work_of as gpu_work_of
from tuner.backends.gpu.plan import Plan as GpuPlan
from tuner.ops import program_of
from tuner.ops.samples import Lengths, Sampler, segment_count, total_bytes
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
    seconds: float | None
    """None for a GPU's bundle, on a machine with no such GPU."""
    bytes_per_second: float | None
    """Of the arguments and the result, each counted once."""
    peak_flops: dict[str, float]
    """Of one core, measured, for each arithmetic in use."""
    peak_share: float | None
    """The time that the useful multiply-adds would take at the peak of every thread, over the time taken."""


def explain(bundle: Bundle, workload: Workload, device: str, threads: int) -> Explanation:
    """Timed here and now, on the commonest batch size."""
    program, weights = program_of(workload.operator), workload.batch_sizes()
    batches = workload.draw(max(weights, key=weights.__getitem__), 8, 0, held_out=True)
    batches = batches[: max(1, _BATCH_BYTES // max(1, *(total_bytes(program, batch) for batch in batches)))]
    sampler = Sampler(program)
    inputs = (sampler.inputs(lengths, seed) for seed, lengths in enumerate(batches))
    if device == "cpu":
        return _on_cpu(Kernel(bundle, threads), batches, list(inputs))
    return _on_gpu(bundle, device, batches, inputs)


def _schedule(operator: Operator, library: Library) -> Schedule:
    backend = get_backend(library.target.backend)
    if library.generator_version != backend.generator_version:
        raise InputError("this bundle was built by another version of the compiler: tune it again to explain it")
    return backend.space(operator, library.target, library.threads).parse(Schedule(library.schedule))


def _explanation(
    operator: Operator,
    library: Library,
    batches: Sequence[Lengths],
    works: Sequence[Work | GpuWork],
    seconds: float | None,
    **more: Any,
) -> Explanation:
    """The works and the seconds are of all the batches together."""
    backend, schedule = get_backend(library.target.backend), _schedule(operator, library)
    useful, computed = sum(work.useful for work in works), sum(work.computed for work in works)
    return Explanation(
        device_class=library.target.device_class,
        schedule=dict(schedule),
        knobs={knob.name: knob.help for knob in backend.space(operator, library.target, library.threads).knobs},
        loop_nest=backend.describe(operator, schedule, library.target),
        batch_size=segment_count(batches[0]),
        useful=useful / len(batches),
        padding=max(1 - useful / computed, 0.0) if computed else 0.0,
        seconds=seconds and seconds / len(batches),
        bytes_per_second=seconds and sum(total_bytes(program_of(operator), batch) for batch in batches) / seconds,
        **more,
    )


def _on_cpu(kernel: Kernel, batches: Sequence[Lengths], inputs: Sequence[dict[str, Array]]) -> Explanation:
    """In turns with the peak."""
    from tuner.backends.cpu.peak import peak_loop

    library, operator = kernel.library, kernel.manifest.operator
    plan = Plan(operator, _schedule(operator, library), library.target)
    works = [work for lengths in batches for work in work_of(plan, lengths)]
    counted: list[Work] = [work for work in works if work.arithmetic] or works
    peaks = {name: peak_loop(plan, name) for name in {work.arithmetic for work in counted if work.arithmetic}}
    constants = {name: inputs[0][name] for name in kernel.manifest.signature.constants}
    bound = kernel.bind(**constants)
    calls = [functools.partial(bound, **{n: a for n, a in each.items() if n not in constants}) for each in inputs]
    with cores.reserve(kernel.threads):
        times = _median_seconds([*calls, *(call for call, _ in peaks.values())])
    seconds = sum(times[: len(calls)])
    rates = {
        name: amount / taken for (name, (_, amount)), taken in zip(peaks.items(), times[len(calls) :], strict=True)
    }
    at_peak = sum(work.useful / rates[work.arithmetic] for work in counted if work.arithmetic)
    return _explanation(
        operator,
        library,
        batches,
        counted,
        seconds,
        threads=kernel.threads,
        unit="multiply-adds" if rates else "elements",
        peak_flops={name: 2 * rate for name, rate in rates.items()},
        peak_share=at_peak / kernel.threads / seconds if rates else None,
    )


def _on_gpu(bundle: Bundle, device: str, batches: Sequence[Lengths], inputs: Iterable[dict[str, Array]]) -> Explanation:
    """All but the time can be told with no such device."""
    operator, seconds = bundle.manifest.operator, None
    try:
        open_device(device)
    except InputError:
        library = next(each for each in bundle.manifest.libraries if each.target.backend == parse_device(device)[0])
    else:
        kernel = GpuKernel(bundle, device)
        library, seconds = kernel.library, sum(_kernel_seconds(kernel, arrays) for arrays in inputs)
    plan = GpuPlan(operator, _schedule(operator, library), library.target)
    works = [work for lengths in batches for work in gpu_work_of(plan, lengths)]
    counted = [work for work in works if work.multiplies] or works
    unit = "multiply-adds" if counted[0].multiplies else "elements"
    return _explanation(
        operator, library, batches, counted, seconds, threads=1, unit=unit, peak_flops={}, peak_share=None
    )


def _kernel_seconds(kernel: GpuKernel, arrays: dict[str, Array]) -> float:
    with kernel.device.queue(kernel.stream) as queue:
        tensors = {each.name: queue.upload(arrays[each.name]) for each in kernel.manifest.signature.inputs}
        batch = kernel.runner.batch(arrays, {name: tensor.shape for name, tensor in tensors.items()})
        timer = kernel.runner.prepare(queue, batch, tensors, {}, None).timer()
        return statistics.median(timer() for _ in range(3))


def _median_seconds(calls: list[Callable[[], object]]) -> list[float]:
    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + _SECONDS
    while len(samples[0]) < 3 or time.perf_counter() < deadline:
        for call, taken in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in samples]
