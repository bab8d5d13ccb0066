"""`ragtune doctor`"""

from __future__ import annotations

from dataclasses import asdict

import click

from service import doctor as checks
from service.cli.connect import server_options
from service.cli.output import json_option, print_json, print_table


@click.command()
@server_options
@click.option("--no-build", is_flag=True, help="Leave out the compiler, for a board that does not build.")
@json_option
def doctor(server: str | None, token: str | None, no_build: bool, as_json: bool) -> None:
    """Check this machine, and the service that --server or the settings name.

    The exit status is 1 if any check fails.
    """
    findings = checks.examine(server, token, builds=not no_build)
    is_well = all(finding.status != "failed" for finding in findings)
    if as_json:
        print_json({"ok": is_well, "checks": [asdict(finding) for finding in findings]})
    else:
        print_table((finding.status, finding.name, " ".join(finding.detail.split())) for finding in findings)
    if not is_well:
        raise SystemExit(1)
