"""Time and peak memory at a size and at ten times it: length files, hashing, the parser, bundles, a long sequence."""

from __future__ import annotations

import functools
import gzip
import importlib
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

import ragtune
from ragtune.limits import MAX_LENGTH, MAX_LENGTHS
from ragtune.runtime.target import host_target
from ragtune.summary import summarise
from tuner.backends import get_backend
from tuner.ops import program_of
from tuner.ops.samples import sample_inputs

Job = Callable[[], object]
_LINEAR = {"kind": "linear", "in_features": 64, "out_features": 64}
_DRAWS = 16
"""About as many as a board makes to plan its batches."""


@dataclass(frozen=True)
class Case:
    unit: str
    largest: int
    job: Callable[[Path, int], Job]
    """What to measure, from the file and the size."""
    write: Callable[[Path, int], object] | None = None
    """Makes the file, in another process."""


def _lengths(count: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).lognormal(5, 1, count).astype(np.int64)


def _lines(head: str, line: str) -> Callable[[Path, int], object]:
    def write(path: Path, count: int) -> None:
        with path.open("w") as file:
            file.write(head)
            file.writelines(map(line.format, range(count), _lengths(count).tolist()))

    return write


def _write_gzip(path: Path, count: int) -> None:
    path.write_bytes(gzip.compress("\n".join(map(str, _lengths(count).tolist())).encode(), 1))


def _write_npy(path: Path, count: int) -> None:
    with path.open("wb") as file:
        np.save(file, _lengths(count))


def _write_parquet(path: Path, count: int) -> None:
    table = importlib.import_module("pyarrow").table({"length": _lengths(count)})
    importlib.import_module("pyarrow.parquet").write_table(table, path)


def _reading(path: Path, _: int) -> Job:
    return lambda: ragtune.read_lengths(path)


def _using(shapes: Callable[[int], dict[str, Any]]) -> Callable[[Path, int], Job]:
    """What a job does with its shapes."""

    def use(given: dict[str, Any]) -> object:
        workload = ragtune.Workload(operator=_LINEAR, shapes=given)
        return workload.hash, summarise(workload.shapes), [workload.draw(32, 8, seed) for seed in range(_DRAWS)]

    return lambda _, count: functools.partial(use, shapes(count))


def _parsing(_: Path, statements: int) -> Job:
    terms = " + ".join(f"x[i] * {factor}.5" for factor in range(14))
    compute = ["t0[i] = x[i]", *(f"t{at}[i] = t{at - 1}[i] + {terms}" for at in range(1, statements))]
    fields = {"kind": "expression", "dims": {"i": "offsets"}, "inputs": {"x": ["i"]}, "compute": compute}
    return lambda: program_of(_operator(fields))


def _operator(fields: dict[str, Any]) -> Any:
    return ragtune.Workload(operator=fields, shapes={"lengths": [1]}).operator


def _built(operator: Any) -> bytes:
    backend, target = get_backend("cpu"), host_target()
    return backend.build(operator, backend.space(operator, target, 1).default, target, 1)


def _write_model(path: Path, megabytes: int) -> None:
    """Linear layers of 1 MiB each."""
    from ragtune.runtime.model_bundle import ModelParts
    from ragtune.runtime.parameters import pack_parameters
    from tuner.graph.builder import Builder
    from tuner.graph.compiler import compile_graph
    from tuner.graph.ir import TOKENS, TensorType

    rng, builder = np.random.default_rng(0), Builder()
    rows = builder.input("x", TensorType((TOKENS, 512), "float32"))
    for _ in range(megabytes):
        rows = builder.add("relu", builder.add("linear", rows, builder.constant(rng.random((512, 512), np.float32))))
    model = compile_graph(builder.finish({"y": rows}), "float32")
    libraries, operator = [_built(kernel) for kernel in model.kernels], {"kind": "model", "digest": "0" * 64}
    path.write_bytes(ModelParts(operator, model.steps, libraries).to_bytes(pack_parameters(model.parameters)))


def _long_sequence(fields: dict[str, Any]) -> Case:
    def job(path: Path, rows: int) -> Job:
        arrays = sample_inputs(program_of(_operator(fields)), {"offsets": np.array([rows])})
        return functools.partial(ragtune.load(path), **arrays)

    return Case("tokens", MAX_LENGTH, job, lambda path, _: path.write_bytes(_built(_operator(fields))))


def _file(write: Callable[[Path, int], object]) -> Case:
    return Case("lengths", MAX_LENGTHS, _reading, write)


CASES = {
    "read-text": _file(_lines("", "{1}\n")),
    "read-gzip": _file(_write_gzip),
    "read-csv": _file(_lines("request,length\n", "r{0},{1}\n")),
    "read-json": _file(lambda path, count: path.write_text(json.dumps(_lengths(count).tolist()))),
    "read-json-lines": _file(_lines("", '{{"request": "r{0}", "length": {1}}}\n')),
    "read-npy": _file(_write_npy),
    "read-parquet": _file(_write_parquet),
    "hash-sample": Case("lengths", MAX_LENGTHS, _using(lambda count: {"lengths": _lengths(count).tolist()})),
    "hash-histogram": Case(
        "different lengths", 10**6, _using(lambda count: {"histogram": {str(at): 1 for at in range(count)}})
    ),
    "hash-batches": Case(
        "lengths", MAX_LENGTHS, _using(lambda count: {"batches": _lengths(count // 32 * 32).reshape(-1, 32).tolist()})
    ),
    "parse": Case("statements", 20, _parsing),
    "load-model": Case("MiB of weights", 200, lambda path, _: lambda: ragtune.load(path), _write_model),
    "run-linear": _long_sequence(_LINEAR),
    "run-softmax": _long_sequence({"kind": "segment_softmax", "features": 64}),
    "run-window": _long_sequence({"kind": "attention", "heads": 1, "head_dim": 64, "causal": True, "window": 128}),
}


def _resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def _measure(name: str, path: Path, size: int) -> tuple[float, int]:
    """Processor seconds, and the most memory above what the process held before."""
    job = CASES[name].job(path, size)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before, start = _resident_bytes("VmRSS"), time.process_time()
    job()
    return time.process_time() - start, max(_resident_bytes("VmHWM") - before, 0)


@click.command(help=__doc__)
@click.option("--case", "names", multiple=True, type=click.Choice(list(CASES)), default=tuple(CASES))
@click.option("--shrink", type=click.IntRange(min=1), default=1, help="Divide the sizes by this.")
def main(names: list[str], shrink: int) -> None:
    click.echo("| Case | Size | Seconds | At ten times | Peak MiB | At ten times |")
    click.echo("|---|--:|--:|--:|--:|--:|")
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, fresh:
        for name in names:
            case, path, found = CASES[name], Path(folder, "input"), []
            usual = max(case.largest // shrink // 10, 1)
            for size in (usual, 10 * usual):
                if case.write:
                    case.write(path, size)
                found.append(fresh.submit(_measure, name, path, size).result())
            figures = [f"{seconds:.3g}" for seconds, _ in found] + [f"{peak / 2**20:,.0f}" for _, peak in found]
            click.echo(f"| {name} | {usual:,} {case.unit} | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
