"""What the commands' options have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ragtune.errors import InputError

Command = TypeVar("Command", bound=Callable[..., Any])


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """One decorator for several. The help lists them in this order."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def parse_percent(_: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        if 0 <= (number := float(text.removesuffix("%"))) <= 1e9:
            return number
    except ValueError:
        pass
    raise InputError(f"{option.opts[0]} takes a percentage such as 10 or 2.5%, not {text!r}")
