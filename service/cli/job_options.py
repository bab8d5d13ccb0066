"""The options by which a command says what a job may spend, and on what."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from ragtune import files
from ragtune.errors import InputError
from ragtune.limits import MAX_JOB_SECONDS, MAX_PRIORITY, MAX_THREADS, MAX_TRIALS
from service.cli.options import label_option, together
from service.cli.output import check_not_an_input


def _parse_fix(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    held = {name.strip(): value for name, equals, value in (text.partition("=") for text in given) if equals}
    if len(held) != len(given):
        raise InputError(f"--fix takes KNOB=VALUE, once for each knob, not {' '.join(given)}")
    return held


def _read_schedule(context: click.Context, _: click.Parameter, path: str | None) -> dict[str, Any] | None:
    """An object of knobs, or what `ragtune best --json` prints."""
    if path is None:
        return None
    check_not_an_input(context.params["out"], path)
    value = files.read_json(path)
    if not isinstance(value, dict):
        raise InputError(f"{files.display_name(path)} must hold a JSON object of knobs and their values")
    return value["schedule"] if isinstance(value.get("schedule"), dict) else value


fix_option = click.option(
    "--fix", metavar="KNOB=VALUE", multiple=True, callback=_parse_fix, help="Hold a knob at one value. It repeats."
)

_SECONDS = click.FloatRange(0, MAX_JOB_SECONDS, min_open=True)
job_options = together(
    click.option(
        "--trials",
        type=click.IntRange(0, MAX_TRIALS),
        help="Schedules to try; 0 only builds the default. With no budget, up to 64, or 192 for a model.",
    ),
    click.option("--seconds", type=_SECONDS, help="End the search after this long."),
    click.option(
        "--threads", type=click.IntRange(1, MAX_THREADS), default=1, help="Threads to tune for; 1 by default."
    ),
    click.option("--device", "devices", metavar="NAME", multiple=True, help="A board or a device class. It repeats."),
    click.option(
        "--strategy",
        type=click.Choice(["model", "random"]),
        default="model",
        help="Search with the cost model (the default), or at random as a yardstick.",
    ),
    click.option("--seed", type=int, default=0, help="Seeds the search."),
    click.option("--priority", type=click.IntRange(-MAX_PRIORITY, MAX_PRIORITY), default=0, help="Higher goes first."),
    fix_option,
    click.option(
        "--schedule", metavar="FILE", callback=_read_schedule, help="Time one schedule: a JSON object of knobs."
    ),
    click.option("--compare", is_flag=True, help="Time the winner beside ONNX Runtime and PyTorch."),
    label_option("A label to find the job by. It repeats."),
)
"""The command gets the keyword arguments of `Client.submit`."""
