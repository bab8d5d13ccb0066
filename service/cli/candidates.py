"""`ragtune candidates`"""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import click

from measure.kit.candidates import write_candidates
from measure.kit.packing import usual_pythons
from service.cli.job_options import fix_option
from service.cli.output import json_option, note, print_json
from service.cli.workload_options import load_workload, workload_options
from tuner.backends import get_backend


@click.command()
@workload_options
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="A new folder.")
@click.option("--arch", default="sm_90", show_default=True, help="The GPU's architecture: sm_80 is A100, sm_90 H100.")
@click.option("--count", type=click.IntRange(1, 1000), default=24, show_default=True, help="The first is the default.")
@click.option("--seed", type=int, default=0, help="Seeds the choice of schedules.")
@click.option(
    "--python", "pythons", metavar="3.N", multiple=True, help="The GPU machine's Python. [3.12, and this one]"
)
@fix_option
@json_option
def candidates(
    out: Path, arch: str, count: int, seed: int, pythons: list[str], fix: dict[str, str], as_json: bool, **source: Any
) -> None:
    """Compile CUDA bundles of a workload, with no GPU and no service.

    On a machine with a GPU, CuPy and PyTorch, `python FOLDER` then checks and times them.
    """
    workload, target = load_workload(**source), get_backend("cuda").target_named(arch)
    written = write_candidates(out, workload, target, fix, count, seed, pythons or usual_pythons(), note)
    if as_json:
        print_json({"path": str(out), "arch": arch, "candidates": written})
    else:
        click.echo(
            f"compiled {len(written)} for {arch}, none of them run yet. On a GPU: python {shlex.quote(str(out))}"
        )
