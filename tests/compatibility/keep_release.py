"""`python -m tests.compatibility.keep_release` keeps what this version stores and offers, in releases/VERSION.

Run it once for each release, on x86-64, and commit the folder. Every later version is tested against every folder.
"""

import argparse
import gzip
import json
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np

import ragtune
from ragtune.runtime.bundle import merge_bundles
from ragtune.runtime.executors.base import get_executor
from tests.compatibility import surface
from tests.support.commands import command_line
from tests.support.models import upload_of, write_model
from tuner.backends import get_backend

RELEASES = Path(__file__).with_name("releases")
_EXAMPLES = Path(__file__).parents[2] / "examples"
_LINEAR = {"kind": "linear", "in_features": 8, "out_features": 12, "bias": True, "activation": "gelu"}
_SAMPLE = {"batch_size": 4, "lengths": [12, 40, 7, 31, 7]}
_SHAPES = [
    {"lengths": [1]},
    {"batch_size": [1, 8, 32], "histogram": {"12": 5, "40": 1}},
    {"batch_size": {"1": 90, "64": 10}, "lengths": [3, 0, 9]},
    {"batches": [[3, 0, 9], [4, 4, 4]]},
    {"distribution": {"name": "lognormal", "median": 40, "sigma": 0.6, "max": 512}},
    {"distribution": {"name": "uniform", "min": 1, "max": 64}},
    {"distribution": {"name": "normal", "mean": 30, "std": 7.5, "max": 64}},
    {"distribution": {"name": "zipf", "exponent": 1.2, "max": 100}},
]
_ATTENTION = {"kind": "attention", "heads": 8, "head_dim": 64}
_OPERATORS = [
    _LINEAR | {"precision": "int8"},
    _LINEAR | {"dtype": "bfloat16", "bias": False, "activation": "none"},
    _ATTENTION | {"causal": True, "kv_heads": 2, "scale": 0.1, "window": 16, "dtype": "float16"},
    {"kind": "segment_reduce", "features": 16, "reduce": "mean"},
    {"kind": "segment_softmax", "features": 16},
    {"kind": "layer_norm", "features": 16, "eps": 1e-12},
    {"kind": "model", "digest": "ab" * 32},
    {"kind": "model", "digest": "ab" * 32, "precision": "int8", "calibration": "cd" * 32, "accelerator": "fpga"},
]
_OTHERS = [
    (_ATTENTION | {"cross": True}, {"lengths": [{"offsets": 12, "kv_offsets": 900}, {"offsets": 1, "kv_offsets": 3}]}),
    ({"kind": "vgemm"}, {"lengths": [{"m_offsets": 3, "n_offsets": 4, "k_offsets": 5}]}),
    *(({"kind": kind}, {"batch_size": 1, "lengths": [5, 9]}) for kind in ("trmm", "tradd", "trmul")),
]


def keep_hashes(folder):
    pairs = [*((_ATTENTION, each) for each in _SHAPES), *((each, _SAMPLE) for each in _OPERATORS), *_OTHERS]
    workloads = [{"operator": operator, "shapes": shapes} for operator, shapes in pairs]
    workloads += [json.loads(path.read_text()) for path in sorted(_EXAMPLES.glob("*.json"))]
    parsed = [(each, ragtune.Workload.parse(each)) for each in workloads]
    rows = {one.hash: {"operator_hash": one.operator_hash, "workload": each} for each, one in parsed}
    _write_rows(folder / "hashes.json", rows)


def keep_surface(folder):
    _write_rows(folder / "surface.json", dict(sorted(surface.current().items())))


def keep_stored(folder):
    """Tune a kernel and a model as a user does. A tuned bundle has a baseline library, which any x86-64 CPU runs."""
    with tempfile.TemporaryDirectory() as root, command_line(Path(root)) as cli:
        server, url = cli.serve("--no-worker")
        worker = cli.start("worker", "--server", url, "--name", "board")
        options = ("--server", url, "--strategy", "random", "--trials", 2)
        workload = cli.write("linear.json", {"operator": _LINEAR, "shapes": _SAMPLE})
        jobs = {"kernel": cli.json("tune", workload, *options, "--out", folder / "kernel.ragtune")}
        upload_of(write_model(cli.folder / "tiny", layers=1, width=16), folder)
        options += ("--lengths", cli.write("lengths.txt", "3\n12\n"), "--batch-size", 4)
        jobs["model"] = cli.json("model", "tiny", *options, "--out", folder / "model.ragtune")
        cli.run("pin", jobs["kernel"]["workload_hash"], "--server", url)
        cli.run("export", "--out", folder / "history.jsonl.gz", "--server", url)
        worker.terminate()
        cli.finish(worker)
        with httpx.Client(base_url=url, trust_env=False) as http:
            answers = {path: http.get(path).raise_for_status().json() for path in _paths(jobs)}
        _write_rows(folder / "answers.json", answers)
        cli.run("token", "create", "--role", "admin", "--name", "keeper", "--server", url)
        server.terminate()
        cli.finish(server)
        with closing(sqlite3.connect(cli.home / "ragtune.db")) as database:
            database.execute("VACUUM INTO ?", [f"{root}/copy.db"])
        (folder / "ragtune.db.gz").write_bytes(gzip.compress(Path(root, "copy.db").read_bytes()))
    operator, backend = ragtune.Workload(operator=_LINEAR, shapes=_SAMPLE).operator, get_backend("opencl")
    target = get_executor("opencl").target("opencl").baseline()
    (folder / "gpu.ragtune").write_bytes(backend.build(operator, backend.space(operator, target, 1).default, target, 1))
    fields, backend = {"kind": "attention", "heads": 2, "head_dim": 16, "dtype": "bfloat16"}, get_backend("cuda")
    workload, hopper = ragtune.Workload(operator=fields, shapes=_SAMPLE), backend.target_named("sm_90")
    operator = workload.operator
    built = [backend.build(operator, backend.space(operator, t, 1).default, t, 1) for t in (hopper, hopper.baseline())]
    (folder / "cuda.ragtune").write_bytes(merge_bundles([(each, {}) for each in built], workload.to_json()))
    _keep_calls(folder, jobs)


def _paths(jobs):
    for job in jobs.values():
        yield from (f"/v1/jobs/{job['id']}{tail}" for tail in ("", "/trials"))
        yield from (f"/v1/workloads/{job['workload_hash']}{tail}" for tail in ("", "/best"))
    yield f"/v1/jobs/{jobs['model']['id']}/kernels"


def _keep_calls(folder, jobs):
    rng = np.random.default_rng(0)
    shapes = {"x": (5, 8), "weight": (12, 8), "bias": (12,)}
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    texts = ["the cat", "", "A longer one, with marks!"]
    calls = {
        "hashes": {kind: job["workload_hash"] for kind, job in jobs.items()},
        "arrays": {name: values.tolist() for name, values in arrays.items()},
        "result": ragtune.load(folder / "kernel.ragtune")(**arrays, offsets=[0, 2, 5]).tolist(),
        "texts": texts,
        "vectors": ragtune.load(folder / "model.ragtune").embed(texts).tolist(),
    }
    _write_rows(folder / "calls.json", calls)


def _write_rows(path, rows):
    """A line for each, so that a difference is easy to read."""
    lines = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if (kept := RELEASES / ragtune.__version__).exists():
        parser.error(f"{kept} is there already, and a release's files never change: raise the version first")
    with tempfile.TemporaryDirectory() as folder:
        for keep in (keep_hashes, keep_surface, keep_stored):
            keep(Path(folder))
        shutil.copytree(folder, kept)


if __name__ == "__main__":
    main()
