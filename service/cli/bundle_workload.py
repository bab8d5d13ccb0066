"""The options by which a command that runs a bundle says what to run it on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from ragtune import Workload
from ragtune.errors import InputError
from ragtune.runtime.archive import WrongKind
from ragtune.runtime.bundle import Bundle, Source, read_bundle
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.manifest import Manifest
from ragtune.runtime.model_bundle import ModelManifest
from ragtune.runtime.target import usable_cpus
from service.cli.options import together
from service.cli.workload_options import load_lengths, parse_batch_size, parse_columns

bundle_options = together(
    click.argument("bundle"),
    click.option("--lengths", metavar="FILE", help="Draw batches from these lengths, instead of the tuned ones."),
    click.option("--column", "columns", metavar="NAME", multiple=True, help="Its column; or ARGUMENT=COLUMN."),
    click.option("--batch-size", metavar="N[,N...]", help="The default is the tuned one."),
    click.option("--threads", type=click.IntRange(min=1), help="The default is the tuned count."),
)
"""The command gets `bundle` and `threads`; and `lengths`, `columns` and `batch_size`, which are for `workload_of`."""


def read_kernel_bundle(source: Source, command: str) -> Bundle:
    try:
        return read_bundle(source)
    except WrongKind:
        raise InputError(
            f"`ragtune {command}` takes one kernel's bundle, and this is a whole model's: `ragtune bench` times it, "
            "`ragtune check` verifies it, and `ragtune model` shows its time by kernel"
        ) from None


def workload_of(
    manifest: Manifest | ModelManifest, lengths: str | None, columns: Sequence[str], batch_size: str | None
) -> Workload:
    shapes: dict[str, Any] = dict((manifest.workload or {}).get("shapes", {}))
    if lengths:
        tuned_size, laws = shapes.get("batch_size"), shapes.get("indices")
        shapes = load_lengths(lengths, parse_columns(columns)).shapes | ({"indices": laws} if laws else {})
        if "batches" not in shapes and tuned_size:
            shapes.setdefault("batch_size", tuned_size)
    elif columns:
        raise InputError("--column needs --lengths")
    elif not shapes:
        raise InputError("this bundle does not say which lengths it was tuned for: give --lengths")
    if batch_size:
        shapes["batch_size"] = parse_batch_size(batch_size)
    return Workload.parse({"operator": manifest.to_json()["operator"], "shapes": shapes})


def threads_of(kernels: Sequence[Bundle], threads: int | None, device: str = "cpu") -> int:
    executor = get_executor(device)
    for kernel in kernels:
        if executor.name not in (backends := kernel.manifest.backends):
            raise InputError(f"this runs kernels on {executor.title}, and the bundle has one for {backends[0]} alone")
    here = executor.target(device)
    tuned = max((executor.pick(kernel, here).threads for kernel in kernels), default=1)
    threads = threads or min(tuned, usable_cpus())
    if threads > usable_cpus():
        raise InputError(f"--threads is {threads}, but this machine has {usable_cpus()} CPUs to use")
    return threads
