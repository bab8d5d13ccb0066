"""What each technique gains alone, how fast users' own attention runs, and how a long sequence shares out.

Each line times two builds in turns on the same lengths, from the default schedule, and compares their outputs with the
reference. Nothing is searched.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.cases import ATTENTION, CASES, example, expression
from measure import cores, timing
from measure.check import Reference, WrongResult
from measure.inputs import bound_calls
from ragtune import Workload, load
from ragtune.lengths import read_lengths
from ragtune.runtime.target import host_target
from tuner.backends import get_backend
from tuner.ops import program_of
from tuner.ops.reference import reference_rows
from tuner.ops.samples import Sampler, bytes_of

_EFFORT = timing.Effort(seconds=0.8, fewest_passes=7, enough_noise=0.003)


@dataclass(frozen=True)
class Side:
    operator: Mapping[str, Any]
    knobs: Mapping[str, Any] = field(default_factory=dict)
    threads: int = 1


def _calls(side: Side, shapes: Mapping[str, Any]) -> list[functools.partial[Any]]:
    workload, backend, target = (
        Workload.parse({"operator": side.operator, "shapes": shapes}),
        get_backend("cpu"),
        host_target(),
    )
    program, (size, *_) = program_of(workload.operator), workload.batch_sizes()
    schedule = backend.space(workload.operator, target, side.threads).parse(side.knobs)
    kernel = load(backend.build(workload.operator, schedule, target, side.threads), threads=side.threads)
    batches = workload.draw(size, 4, 0)
    small = bytes_of(program, program.inputs[0], batches[0]) < 4 << 20
    sampler, calls = Sampler(program), []
    inputs = [sampler.inputs(lengths, seed) for seed, lengths in enumerate(batches if small else batches[:1])]
    for arrays, call in zip(inputs, bound_calls(kernel, inputs), strict=True):
        expected, out = reference_rows(program, arrays, 2e8), call()
        try:
            Reference(expected.positions, expected.values).check(out, program.tolerance)
        except WrongResult as error:
            raise click.ClickException(f"wrong result from {side}: {error}") from None
        calls.append(functools.partial(call, out=out))
    return calls


def gain(before: Side, after: Side, shapes: Mapping[str, Any]) -> float:
    calls = [_calls(before, shapes), _calls(after, shapes)]
    count = min(map(len, calls))
    with cores.reserve(after.threads):
        times = timing.time_in_turns([c[:count] for c in calls], _EFFORT, lambda _: cores.settle())
    return 1 / times[1].relative


def bandwidth_share(side: Side, shapes: Mapping[str, Any]) -> float:
    """Against the quickest of NumPy's ways to read the same input once."""
    calls = _calls(side, shapes)
    inputs = [call.keywords["x"].reshape(-1) for call in calls]
    readers = [[x.max for x in inputs], [functools.partial(np.dot, x, x) for x in inputs]]
    with cores.reserve(1), threadpool_limits(1):
        times = timing.time_in_turns([calls, *readers], _EFFORT)
    return min(each.relative for each in times[1:])


def _attention(*compute: str, width: int = 64) -> dict[str, Any]:
    dims = {"i": "offsets", "j": "offsets", "h": 8, "d": 64, "e": width}
    return expression(dims, {"q": ["i", "h", "d"], "k": ["j", "h", "d"], "v": ["j", "h", "e"]}, *compute)


_DOT = "sum(d, q[i,h,d] * k[j,h,d])"
_MIX = "out[i,h,e] = sum(j, softmax(j, s[h,i,j]) * v[j,h,e])"
VARIANTS = {  # and each one's multiply-adds, over plain attention's
    "ALiBi": (example("alibi")["operator"], 1.0),
    "tanh soft-capping": (_attention(f"s[h,i,j] = 30 * tanh({_DOT} * 0.004)", _MIX), 1.0),
    "values 96 wide": (_attention(f"s[h,i,j] = {_DOT} * 0.125", _MIX, width=96), 1.25),
    "statements reordered": (
        _attention(
            "w[h,j,e] = v[j,h,e]",
            "r[i,h,d] = 0.125 * q[i,h,d]",
            "p[j,i,h] = softmax(j, sum(d, k[j,h,d] * r[i,h,d]))",
            "out[i,h,e] = sum(j, w[h,j,e] * p[j,i,h])",
        ),
        1.0,
    ),
}
_LINEAR = {"kind": "linear", "in_features": 384, "out_features": 384}
_BY_HAND = _attention(f"w[h,i,j] = exp({_DOT} * 0.125)", "out[i,h,e] = sum(j, w[h,i,j] * v[j,h,e]) / sum(j, w[h,i,j])")
_POOLS = expression(
    {"i": "offsets", "d": 384},
    {"x": ["i", "d"], "y": ["i", "d"]},
    "s[d] = sum(i, x[i,d])",
    "t[i] = max(d, y[i,d])",
    "out[i] = t[i] + s[0]",
)
_OUTER = expression({"i": "offsets", "j": "offsets"}, {"x": ["i", "j"], "y": ["j"]}, "out[i,j] = x[i,j] * y[j]")
_NORM = {"kind": "layer_norm", "features": 384}
TECHNIQUES = [  # the operator, its threads, and the knobs without the technique and with it
    ("One loop over all tokens", "linear 384→384", _LINEAR, 1, {"fuse_tokens": False}, {"fuse_tokens": True}),
    ("Tiles and a tail, against padding to 4 keys", "attention", ATTENTION, 1,
     {"pack_rows": True, "tail_step": 4}, {"pack_rows": True, "tail_step": 1}),
    ("A padded loop, against a split one", "ragged by ragged product", _OUTER, 1,
     {"loop_tail": "split", "loop_vectors": 2}, {"loop_tail": "pad", "loop_vectors": 2}),
    ("Storage padded to 16", "softmax written out", _BY_HAND, 1, {"storage_multiple": 1}, {"storage_multiple": 16}),
    ("Epilogue fused", "linear 384→384, gelu", {**_LINEAR, "activation": "gelu"}, 1,
     {"fuse_epilogue": False}, {"fuse_epilogue": True}),
    ("Producers fused with consumers", "layer_norm 384", _NORM, 1, {"fuse_stages": "none"}, {"fuse_stages": "rows"}),
    ("Independent stages side by side", "two reductions", _POOLS, 2,
     {"side_by_side": False, "fuse_stages": "none"}, {"side_by_side": True, "fuse_stages": "none"}),
    ("Longest first, against in order", "attention", ATTENTION, 2,
     {"balance": "in_order", "tasks_per_thread": 2}, {"balance": "longest_first", "tasks_per_thread": 2}),
    ("Equal cost, against in order", "attention", ATTENTION, 2, {"balance": "in_order"}, {"balance": "equal_cost"}),
    ("Prelude tables", "ragged by ragged product", _OUTER, 2, {"prelude": False}, {"prelude": True}),
    ("Prefetching", "attention", ATTENTION, 1, {"prefetch": False}, {"prefetch": True}),
]  # fmt: skip


def _tables(folder: Path, files: tuple[str, ...]) -> Iterator[str]:
    shapes = [{**read_lengths(folder / f"{name}.txt"), "batch_size": 32} for name in files]
    rule = "--:|" * len(files)
    yield f"| Technique | Operator | Threads | {' | '.join(files)} |\n|---|---|--:|{rule}"
    for name, label, operator, threads, *knobs in TECHNIQUES:
        sides = [Side(operator, each, threads) for each in knobs]
        yield f"| {name} | {label} | {threads} | {' | '.join(f'{gain(*sides, each):.2f}×' for each in shapes)} |"
    gains = [f"{gain(Side(ATTENTION), Side(CASES['causal'].operator), each):.2f}×" for each in shapes]
    yield f"| Skipping masked blocks | causal against plain | 1 | {' | '.join(gains)} |"

    yield f"\n| Share of plain attention's rate | {' | '.join(files)} |\n|---|{rule}"
    for name, (operator, work) in VARIANTS.items():
        yield f"| {name} | {' | '.join(f'{work * gain(Side(ATTENTION), Side(operator), s):.0%}' for s in shapes)} |"

    shares = [f"{bandwidth_share(Side(CASES['segment_reduce'].operator), each):.0%}" for each in shapes]
    yield f"\nsegment_reduce, share of the measured read bandwidth: {', '.join(shares)}"

    lopsided = {"batches": [[2048, 30, 12, 45, 7, 60, 21, 33]]}
    for case in ("attention", "causal"):
        operator = CASES[case].operator
        speedup = gain(Side(operator), Side(operator, threads=2), lopsided)
        yield f"\n{case}, 2 threads over 1, one long sequence: {speedup:.2f}×"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--file", "files", multiple=True, default=("cola", "mnli", "squad"), help="A .txt file of FOLDER. Repeats."
)
def main(folder: Path, files: tuple[str, ...]) -> None:
    for line in _tables(folder, files):
        click.echo(line)


if __name__ == "__main__":
    main()
