"""The peak resident memory of a fresh process that loads MiniLM and computes the hidden states of one batch."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

import click
import numpy as np

from benchmarks.models.cases import CASES, minilm_onnx
from measure.bench.peers.models.onnx_runtime import optimised_file
from measure.bench.peers.models.original import Original

_START = """
import json, sys, numpy as np
path, lengths = sys.argv[1], json.loads(sys.argv[2])
ids = np.random.default_rng(0).integers(0, 30000, sum(lengths))
offsets = np.concatenate([[0], np.cumsum(lengths)])
"""
_END = "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
_OURS = """
import ragtune
hidden = ragtune.load(path, threads=1)(input_ids=ids, offsets=offsets)
"""
# One sequence at a time, from a file that is already optimised, is the least that it can use.
_ONNX_RUNTIME = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
hidden = []
for row in np.split(ids[None], offsets[1:-1], axis=1):
    given = {"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": np.zeros_like(row)}
    hidden.append(session.run(None, given)[0])
"""


def peak_megabytes(program: str, path: Path, lengths: list[int]) -> float:
    command = [sys.executable, "-c", _START + program + _END, path, json.dumps(lengths)]
    return int(subprocess.run(command, check=True, capture_output=True).stdout) * 1024 / 1e6


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("work", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path, work: Path) -> None:
    runs = (_OURS, CASES["minilm"].bundle(folder, work, 0)), (_ONNX_RUNTIME, optimised_file(Original(minilm_onnx()))[0])
    click.echo("| Lengths | Bundle, MB | ONNX Runtime, MB |\n|---|--:|--:|")
    for file in sorted(folder.glob("*.txt")):
        lengths = np.random.default_rng(0).choice(np.loadtxt(file, dtype=int), 32).tolist()
        click.echo(f"| {file.stem} | {' | '.join(f'{peak_megabytes(*run, lengths):.0f}' for run in runs)} |")


if __name__ == "__main__":
    main()
