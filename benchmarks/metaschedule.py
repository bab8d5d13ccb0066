"""A job beside TVM's MetaSchedule, which tunes the dense product at the batch's mean size. Both use one thread.

Both may lay the weights out ahead, and both may compile on every core. The two results are then timed in turns.
"""

from __future__ import annotations

import functools
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.command import tune
from benchmarks.jobs import arguments_of, calls_of, time_together
from ragtune import Workload

DEPTH, COLUMNS = 512, 2048
WORKLOAD = Workload.parse(
    {
        "operator": {"kind": "linear", "in_features": DEPTH, "out_features": COLUMNS},
        "shapes": {"batch_size": 32, "distribution": {"name": "lognormal", "median": 38, "sigma": 0.5, "max": 256}},
    }
)
_SIZE = 32
ROWS = _SIZE * round(float(WORKLOAD.quantiles(4096)["offsets"].mean()))
"""A multiple of 32, which suits MetaSchedule: its tiles must divide the loops."""


def _target() -> Any:
    import tvm

    return tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": 1})


def _skip_foreign_intrinsics() -> None:
    """MetaSchedule parses every GPU's intrinsics in each of its processes. Sparing it that only shortens its time."""
    import importlib.util
    import sys

    name = "tvm.s_tir.tensor_intrin"
    if name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
        importlib.import_module(f"{name}.x86")


def tune_dense(folder: Path, trials: int) -> Any:
    """The best module. Everything is MetaSchedule's default, but for rounds of 32 trials."""
    os.environ["TVM_NUM_THREADS"] = "1"
    from tvm import te
    from tvm.s_tir import meta_schedule

    _skip_foreign_intrinsics()
    x, weight = te.placeholder((ROWS, DEPTH), name="x"), te.placeholder((COLUMNS, DEPTH), name="weight")
    k = te.reduce_axis((0, DEPTH), "k")
    attributes = {"layout_free_placeholders": [weight]}
    out = te.compute((ROWS, COLUMNS), lambda i, j: te.sum(x[i, k] * weight[j, k], k), "out", attrs=attributes)
    function = te.create_prim_func([x, weight, out])
    database = meta_schedule.tune_tir(
        function,
        _target(),
        str(folder),
        trials,
        num_trials_per_iter=32,
        builder=meta_schedule.builder.LocalBuilder(initializer=_skip_foreign_intrinsics),
        num_tuning_cores=len(os.sched_getaffinity(0)),
        seed=1,
    )
    return meta_schedule.tir_integration.compile_tir(database, function, _target()).mod


def dense_call(module: Any, batch: dict[str, Any], expected: np.ndarray) -> Callable[[], object]:
    """It is checked whole, and timed as MetaSchedule times it: without the step that lays the weights out."""
    import tvm
    from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

    x, weight, out = (tvm.runtime.tensor(array) for array in (batch["x"], batch["weight"], np.zeros_like(expected)))
    tvm.compile(module, _target()).jit()(x, weight, out)
    np.testing.assert_allclose(out.numpy(), expected, atol=1e-4 * np.abs(expected).max())
    stripped = RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)
    shape = [int(size) for size in stripped["main"].params[1].shape]
    laid_out = tvm.runtime.tensor(np.resize(batch["weight"], shape))
    return functools.partial(tvm.compile(stripped, _target()).jit(), x, laid_out, out)


def compare(module: Any, its_wall: float, its_trials: int, budgets: Sequence[int], folder: Path) -> None:
    jobs = [tune(WORKLOAD, folder / f"job-{trials}", trials=trials) for trials in budgets]
    batches = arguments_of(WORKLOAD, [{"offsets": np.full(_SIZE, ROWS // _SIZE)}])
    ours = [calls_of(bundle, batches) for _, bundle, _ in jobs]
    timed = time_together([[dense_call(module, batches[0], ours[0][0]().copy())], *ours], 5.0)
    names = [f"MetaSchedule, {its_trials} trials", *(f"`ragtune tune --trials {trials}`" for trials in budgets)]
    click.echo(f"| {ROWS} × {DEPTH} × {COLUMNS} | Wall time | GFLOP/s | Speed over MetaSchedule's |\n|---|--:|--:|--:|")
    for name, wall, each in zip(names, [its_wall, *(wall for _, _, wall in jobs)], timed, strict=True):
        rate = 2 * ROWS * DEPTH * COLUMNS / each.seconds / 1e9
        click.echo(f"| {name} | {wall:.0f} s | {rate:.0f} | {1 / each.relative:.2f} |")


@click.command(help=__doc__)
@click.option("--its-trials", type=click.IntRange(min=1), default=128, show_default=True)
@click.option("--trials", "budgets", type=click.IntRange(min=0), multiple=True, default=[0, 17], show_default=True)
def main(its_trials: int, budgets: Sequence[int]) -> None:
    with tempfile.TemporaryDirectory(prefix="ragtune-") as folder:
        started = time.perf_counter()
        module = tune_dense(Path(folder), its_trials)
        compare(module, time.perf_counter() - started, its_trials, budgets, Path(folder))


if __name__ == "__main__":
    main()
