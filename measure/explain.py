"""What a bundle does: its schedule, rewrites, loop nest and padding, and how near the roofline it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from measure import cores
from measure.inputs import bound_calls
from measure.roofline import has_roofline, roofline_of
from measure.timing import Call, Effort, SelfTimed, time_in_turns
from ragtune import Workload
from ragtune.errors import InputError
from ragtune.runtime.bundle import Bundle
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.kernel import Kernel
from tuner.backends import get_backend
from tuner.ops import program_of
from tuner.ops.samples import Lengths, Sampler, segment_count, total_bytes
from tuner.space import Schedule

_BATCH_BYTES = 256 << 20
_EFFORT = Effort(seconds=1.0, fewest_passes=3)


class Explanation(BaseModel):
    device_class: str
    threads: int
    schedule: dict[str, bool | int | str]
    knobs: dict[str, str]
    """What each knob means."""
    rewrites: list[str]
    """A line for each change of algorithm that the schedule makes."""
    loop_nest: str
    batch_size: int
    unit: str
    useful: float
    """In `unit`, for a batch."""
    padding: float
    """The share of what the kernel computes that is thrown away."""
    seconds: float | None
    """None on a machine with no such device."""
    bytes_per_second: float | None
    """Of the arguments and the result, each counted once."""
    peak_flops: dict[str, float]
    """Of one core, measured, for each arithmetic in use."""
    peak_share: float | None
    """The roofline's time over the time taken."""
    bound: Literal["arithmetic", "memory"] | None
    """Which of the two sets the roofline."""


def explain(bundle: Bundle, workload: Workload, device: str, threads: int) -> Explanation:
    """Timed here and now, on the commonest batch size. All but the time can be told with no such device."""
    operator, executor = bundle.manifest.operator, get_executor(device)
    try:
        executor.target(device)
    except InputError:
        kernel, library = None, next(each for each in bundle.manifest.libraries if each.target.backend == executor.name)
    else:
        kernel = Kernel(bundle, threads, device)
        library = kernel.library
        kernel = None if executor.target(device).is_emulated else kernel  # Its time would say nothing.
    backend, target = get_backend(executor.name), library.target
    if library.generator_version != backend.generator_version:
        raise InputError(
            "this bundle was built by another version of the compiler, so its loops cannot be shown: tune it again to "
            "explain it. It still runs, and `ragtune bench` and `ragtune check` take it"
        )
    space = backend.space(operator, target, library.threads)
    schedule, batches = space.parse(Schedule(library.schedule)), _batches(workload)

    works = backend.work(operator, schedule, target, batches)
    counted = [work for work in works if work.arithmetic] or works
    useful, computed = sum(work.useful for work in counted), sum(work.computed for work in counted)
    arithmetics = {work.arithmetic for work in counted if work.arithmetic}
    seconds = _time(kernel, workload, batches) if kernel else None
    roof = roofline_of(kernel, batches) if kernel and has_roofline(target) else None
    mean_bytes = sum(total_bytes(program_of(operator), batch) for batch in batches) / len(batches)
    return Explanation(
        device_class=target.device_class,
        threads=kernel.threads if kernel else 1,
        schedule=dict(schedule),
        knobs={knob.name: knob.help for knob in space.knobs},
        rewrites=backend.rewrites(operator, schedule, target),
        loop_nest=backend.describe(operator, schedule, target),
        batch_size=segment_count(batches[0]),
        unit="multiply-adds" if arithmetics else "elements",
        useful=useful / len(batches),
        padding=max(1 - useful / computed, 0.0) if computed else 0.0,
        seconds=seconds,
        bytes_per_second=mean_bytes / seconds if seconds else None,
        peak_flops={name: 2 * rate for name, rate in roof.peaks.items()} if roof else {},
        peak_share=roof.share_of(seconds) if roof and seconds else None,
        bound=roof.bound if roof else None,
    )


def _batches(workload: Workload) -> Sequence[Lengths]:
    program, weights = program_of(workload.operator), workload.batch_sizes()
    batches = workload.draw(max(weights, key=weights.__getitem__), 8, 0, held_out=True)
    largest = max(1, *(total_bytes(program, batch) for batch in batches))
    return batches[: max(1, _BATCH_BYTES // largest)]


def _time(kernel: Kernel, workload: Workload, batches: Sequence[Lengths]) -> float:
    sampler = Sampler(program_of(kernel.manifest.operator), laws=workload.shapes.indices)
    inputs = [sampler.inputs(lengths, seed) for seed, lengths in enumerate(batches)]
    calls: Sequence[Call] = [SelfTimed(timer) for arrays in inputs if (timer := kernel.executable.timer(arrays))]
    calls = calls or bound_calls(kernel, inputs)
    with cores.reserve(kernel.threads):
        return time_in_turns([calls], _EFFORT)[0].seconds
