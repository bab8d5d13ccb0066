"""Run each definition of flashinfer-bench as one ragtune kernel, and compare every output with its own reference's.

DEFINITIONS is flashinfer_trace/definitions in a checkout of flashinfer-ai/flashinfer-bench, at commit ecafa9c2c. The
references in it are Python, and are run. A kernel has the default schedule, and takes the inputs as they are given:
the host only makes views, and converts indices to another format. The exit status is 1 if any result differs.
"""

from __future__ import annotations

import multiprocessing
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from benchmarks.flashinfer.checking import Verdict, check
from benchmarks.flashinfer.definition import Definition


def table(verdicts: Sequence[Verdict]) -> Iterator[str]:
    yield "| Family | Expressed and matching | Of | The rest need |"
    yield "|---|--:|--:|---|"
    for family in sorted({each.family for each in verdicts}):
        own = [each for each in verdicts if each.family == family]
        needs = Counter(each.needs or "a fix, as the results differ" for each in own if not each.matches)
        rest = "; ".join(f"{count}: {need}" for need, count in needs.items())
        yield f"| `{family}` | {sum(each.matches for each in own)} | {len(own)} | {rest} |"
    yield f"| All | {sum(each.matches for each in verdicts)} | {len(verdicts)} |  |"


@click.command(help=__doc__)
@click.argument("folder", metavar="DEFINITIONS", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", default="", help="A regular expression, which a definition's name must contain.")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Of the inputs.")
def main(folder: Path, only: str, seed: int) -> None:
    definitions = [Definition.read(path) for path in sorted(folder.rglob("*.json")) if re.search(only, path.stem)]
    if not definitions:
        raise click.UsageError(f"{folder} has no definition" + (f" that matches {only}" if only else ""))
    verdicts = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as builder:
        for definition in definitions:
            verdicts.append(check(definition, builder, seed))
            click.echo(f"{definition.name}: {verdicts[-1]}")
    click.echo("\n" + "\n".join(table(verdicts)))
    if any(each.problems for each in verdicts):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
