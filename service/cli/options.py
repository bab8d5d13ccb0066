"""What the commands' options have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from ragtune.errors import InputError
from ragtune.labels import check_labels, parse_label

Command = TypeVar("Command", bound=Callable[..., Any])


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """One decorator for several. The help lists them in this order."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def label_option(help_text: str) -> Callable[[Command], Command]:
    return click.option("--label", "labels", metavar="KEY=VALUE", multiple=True, callback=_parse_labels, help=help_text)


def _parse_labels(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for key, value in map(parse_label, given):
        if labels.setdefault(key, value) != value:
            raise InputError(f"--label gives {key!r} two values, {labels[key]!r} and {value!r}, and a job has only one")
    return check_labels(labels)


def parse_percent(_: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        if 0 <= (number := float(text.removesuffix("%"))) <= 1e9:
            return number
    except ValueError:
        pass
    raise InputError(f"{option.opts[0]} takes a percentage such as 10 or 2.5%, not {text!r}")
