"""The options by which a command that runs a bundle says what to run it on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from ragtune import Workload
from ragtune.errors import InputError
from ragtune.runtime.bundle import Bundle, Source, read_bundle
from ragtune.runtime.cpu import pick_library
from ragtune.runtime.manifest import Manifest
from ragtune.runtime.model_bundle import ModelManifest, is_model_bundle
from ragtune.runtime.target import usable_cpus
from service.cli.connect import Command
from service.cli.workload_options import load_lengths, parse_batch_size, parse_columns


def bundle_options(command: Command) -> Command:
    """The command gets `bundle`, `lengths`, `columns`, `batch_size` and `threads`."""
    for decorate in (
        click.option("--threads", type=click.IntRange(min=1), help="The default is the tuned count."),
        click.option("--batch-size", metavar="N[,N...]", help="The default is the tuned one."),
        click.option("--column", "columns", metavar="NAME", multiple=True, help="Its column; or ARGUMENT=COLUMN."),
        click.option("--lengths", metavar="FILE", help="Draw batches from these lengths, instead of the tuned ones."),
        click.argument("bundle"),
    ):
        command = decorate(command)
    return command


def read_kernel_bundle(source: Source, command: str) -> Bundle:
    if is_model_bundle(source):
        raise InputError(
            f"`ragtune {command}` takes one kernel's bundle, and this is a whole model's: `ragtune bench` times it, "
            "and `ragtune model` checks it against the original again and shows its time by kernel"
        )
    return read_bundle(source)


def workload_of(
    manifest: Manifest | ModelManifest, lengths: str | None, columns: Sequence[str], batch_size: str | None
) -> Workload:
    shapes: dict[str, Any] = dict((manifest.workload or {}).get("shapes", {}))
    if lengths:
        tuned_size, shapes = shapes.get("batch_size"), load_lengths(lengths, parse_columns(columns)).shapes
        if "batches" not in shapes and tuned_size:
            shapes.setdefault("batch_size", tuned_size)
    elif columns:
        raise InputError("--column needs --lengths")
    elif not shapes:
        raise InputError("this bundle does not say which lengths it was tuned for: give --lengths")
    if batch_size:
        shapes["batch_size"] = parse_batch_size(batch_size)
    operator = manifest.operator if isinstance(manifest, ModelManifest) else manifest.operator.canonical()
    return Workload.parse({"operator": operator, "shapes": shapes})


def threads_of(manifest: Manifest | ModelManifest, threads: int | None) -> int:
    kernels = manifest.kernels if isinstance(manifest, ModelManifest) else [manifest]
    for kernel in kernels:
        if "cpu" not in (backends := {library.target.backend for library in kernel.libraries}):
            raise InputError(f"this runs kernels on the CPU, and the bundle has one that is for {min(backends)} alone")
    tuned = max((pick_library(kernel.libraries, None).threads for kernel in kernels), default=1)
    threads = threads or min(tuned, usable_cpus())
    if threads > usable_cpus():
        raise InputError(f"--threads is {threads}, but this machine has {usable_cpus()} CPUs to use")
    return threads
