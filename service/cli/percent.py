"""An option that is a percentage."""

from __future__ import annotations

import click

from ragtune.errors import InputError


def parse_percent(_: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        if 0 <= (number := float(text.removesuffix("%"))) <= 1e9:
            return number
    except ValueError:
        pass
    raise InputError(f"{option.opts[0]} takes a percentage such as 10 or 2.5%, not {text!r}")
