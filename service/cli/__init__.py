"""The `ragtune` command. Each module here holds one topic's commands, and is imported only when one runs."""

from __future__ import annotations

import importlib
from typing import Any

import click

from ragtune.errors import InputError, RagtuneError
from ragtune.version import VERSION

COMMANDS = {
    "tune": "service.cli.tune",
    "model": "service.cli.model",
    "best": "service.cli.best",
    "explain": "service.cli.explain",
    "candidates": "service.cli.candidates",
    "hash": "service.cli.workloads",
    "lengths": "service.cli.workloads",
    "bench": "service.cli.bench",
    "host": "ragtune.host.command",
    "serve": "service.cli.serve",
    "search": "service.cli.serve",
    "token": "service.cli.tokens",
    "device": "service.cli.devices",
    "doctor": "service.cli.doctor",
    "worker": "service.cli.worker",
    "jobs": "service.cli.jobs",
    "cancel": "service.cli.jobs",
    "devices": "service.cli.devices",
    "bests": "service.cli.bests",
    "promote": "service.cli.bests",
    "pin": "service.cli.bests",
    "unpin": "service.cli.bests",
    "rollback": "service.cli.bests",
    "costmodel": "service.cli.costmodels",
    "export": "service.cli.history",
    "import": "service.cli.history",
    "prune": "service.cli.history",
    "drift": "service.cli.drift",
    "check": "service.cli.check",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        values = vars(importlib.import_module(COMMANDS[cmd_name])).values()
        return next(value for value in values if isinstance(value, click.Command) and value.name == cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (RagtuneError, OSError) as error:
            failure = click.UsageError if isinstance(error, InputError) else click.ClickException
            raise failure(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(VERSION, prog_name="ragtune")
def main() -> None:
    """Tune kernels for ragged tensor operators.

    Exit status: 0 done, 1 failed, 2 bad input.
    """
