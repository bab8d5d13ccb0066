"""Time sentence-transformers' `encode` and `predict` on a bundle, in turns with its own `embed` and `score`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

from measure import cores
from measure.timing import Effort, time_in_turns
from ragtune.files import read_bytes
from ragtune.texts import parse_texts

_SINGLES = 16


def methods_of(bundle: Path, threads: int) -> tuple[str, Callable[[Any], Any], Callable[[Any], Any]]:
    """Both run the one loaded model, so they share its weights' place in memory and its threads."""
    from ragtune.integrations.sentence_transformers import load

    wrapped = load(bundle, threads)
    model = wrapped[0].model
    if model.manifest.text.score:
        return "predict / score", model.score, wrapped.predict
    return "encode / embed", model.embed, wrapped.encode


def rows_of(bundle: Path, texts: list[str], threads: int, seconds: float) -> Iterator[str]:
    names, own, wrapped = methods_of(bundle, threads)
    entries = list(zip(texts, texts[1:] + texts[:1], strict=True)) if names.startswith("predict") else texts
    for label, batches in {str(len(entries)): [entries], "1": [[each] for each in entries[:_SINGLES]]}.items():
        for batch in batches:
            np.testing.assert_allclose(wrapped(batch), own(batch), rtol=1e-5, atol=1e-6)
        calls = [[functools.partial(method, batch) for batch in batches] for method in (own, wrapped)]
        with cores.reserve(threads):
            ours, theirs = time_in_turns(calls, Effort(seconds, fewest_passes=3))
        times = f"{ours.seconds * 1e3:.2f} | {theirs.seconds * 1e3:.2f}"
        yield f"| {bundle.stem} | {names} | {label} | {times} | {theirs.relative:.3f} ± {theirs.noise:.3f} |"


@click.command(help=__doc__)
@click.argument("bundles", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--texts", "path", required=True, type=click.Path(exists=True, path_type=Path), help="A file of texts.")
@click.option("--column", default=None, help="Its column, if it has several.")
@click.option("--count", default=256, show_default=True, type=click.IntRange(2), help="Texts in the large call.")
@click.option("--threads", default=1, show_default=True, type=click.IntRange(1))
@click.option("--seconds", default=10.0, show_default=True, help="For each row.")
def main(bundles: list[Path], path: Path, column: str | None, count: int, threads: int, seconds: float) -> None:
    entries = parse_texts(read_bytes(path), path.name, [column] if column else []).texts
    texts = [entries[at][0] for at in np.random.default_rng(0).permutation(len(entries))[:count]]
    click.echo("| Bundle | Methods | Texts a call | Its own, ms | Through the library, ms | Ratio |")
    click.echo("|---|---|--:|--:|--:|--:|")
    for bundle in bundles:
        for row in rows_of(bundle, texts, threads, seconds):
            click.echo(row)


if __name__ == "__main__":
    main()
