"""`ragtune explain`."""

from __future__ import annotations

import textwrap
from typing import Any

import click

from service.cli.backends import backend_option, device_and_threads
from service.cli.bundle_workload import bundle_options, read_kernel_bundle, workload_of
from service.cli.output import duration, json_option, print_json, print_table


@click.command()
@bundle_options
@backend_option
@json_option
def explain(bundle: str, threads: int | None, backend: str | None, as_json: bool, **shapes: Any) -> None:
    """Show BUNDLE's schedule, rewrites, loop nest and padding, and measure its share of this device's peak."""
    from measure.explain import explain as explain_bundle

    opened = read_kernel_bundle(bundle, "explain")
    workload = workload_of(opened.manifest, **shapes)
    found = explain_bundle(opened, workload, *device_and_threads(opened.kernels, backend, threads))
    if as_json:
        print_json(found.model_dump())
        return
    click.echo(f"{workload.operator.kind} for {found.device_class}, threads={found.threads}\n\nSchedule")
    print_table(("", name, str(value).lower(), found.knobs.get(name, "")) for name, value in found.schedule.items())
    if found.rewrites:
        click.echo("\nRewrites\n" + "\n".join(f"  {line}" for line in found.rewrites))
    click.echo(f"\nLoop nest\n{textwrap.indent(found.loop_nest, '  ')}\n\nA batch of {found.batch_size}")
    rows = [
        ("", "work", f"{found.useful:,.0f} {found.unit}"),
        ("", "padding", f"{found.padding:.1%} of what the kernel computes"),
    ]
    if found.seconds is None or found.bytes_per_second is None:
        rows.append(("", "time", "not measured, since this machine has no such device"))
    else:
        moving = f"moving {found.bytes_per_second / 1e9:.1f} GB/s of arguments"
        rows.append(("", "time", f"{duration(found.seconds)}, {moving}"))
    if found.peak_share is not None:
        peaks = ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {name}" for name, rate in found.peak_flops.items())
        limit = f"{peaks} a core" if found.bound == "arithmetic" else "it is bound by memory"
        rows.append(("", "peak", f"{found.peak_share:.0%} of the measured peak ({limit})"))
    print_table(rows)
