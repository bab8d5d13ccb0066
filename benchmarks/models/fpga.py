"""MiniLM with its linear layers on the simulated FPGA, beside float32, on sentences that calibration never saw."""

from __future__ import annotations

import subprocess
from pathlib import Path

import click

import ragtune
from benchmarks.command import RAGTUNE
from benchmarks.models.accuracy import real_sentences
from benchmarks.models.cases import CASES, MINILM, TUNED_ON


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("work", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--trials", type=click.IntRange(min=0), default=0, show_default=True)
@click.option("--sentences", "count", type=click.IntRange(1, 64), default=6, show_default=True)
def main(folder: Path, work: Path, trials: int, count: int) -> None:
    sentences, samples, bundle = real_sentences(256), work / "calibration.txt", work / "minilm-fpga.ragtune"
    if not bundle.exists():
        samples.write_text("\n".join(sentences[1::2]))
        flags = {"lengths": folder / TUNED_ON, "precision": "int8", "calibration": samples, "backend": "fpga"}
        options = [f"--{name}={value}" for name, value in (flags | {"trials": trials, "out": bundle}).items()]
        subprocess.run([RAGTUNE, "model", MINILM, *options], check=True)
    model, unseen = ragtune.load(bundle), sentences[::2][:: 128 // count][:count]
    cosines = (model.embed(unseen) * ragtune.load(CASES["minilm"].bundle(folder, work, 0)).embed(unseen)).sum(1)
    (device,) = model.accelerators
    click.echo(f"{count} sentences, {device.cycles:,} simulated cycles")
    click.echo(f"Cosine to float32: mean {cosines.mean():.4f}, least {cosines.min():.4f}")


if __name__ == "__main__":
    main()
