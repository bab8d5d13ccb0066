"""`python -m tests.compatibility.keep_release` keeps what this version stores and offers, in releases/VERSION.

Run it once for each release, on x86-64, and commit the folder. Every later version is tested against every folder.
"""

import argparse
import gzip
import itertools
import json
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np

import ragtune
from ragtune.integrations.c import export
from ragtune.runtime.bundle import merge_bundles
from ragtune.runtime.executors.base import get_executor
from tests.compatibility import samples, surface
from tests.support.commands import command_line
from tests.support.cpus import HOST, as_tuple, assert_matches, inputs
from tests.support.models import upload_of, write_model
from tuner.backends import get_backend

RELEASES = Path(__file__).with_name("releases")
_EXAMPLES = Path(__file__).parents[2] / "examples"


def keep_hashes(folder):
    workloads = [{"operator": operator, "shapes": shapes} for operator, shapes in samples.HASHED]
    workloads += [json.loads(path.read_text()) for path in sorted(_EXAMPLES.glob("*.json"))]
    parsed = [(each, ragtune.Workload.parse(each)) for each in workloads]
    rows = {one.hash: {"operator_hash": one.operator_hash, "workload": each} for each, one in parsed}
    _write_rows(folder / "hashes.json", rows)


def keep_surface(folder):
    _write_rows(folder / "surface.json", dict(sorted(surface.current().items())))
    _write_rows(folder / "integrations.json", dict(sorted(surface.of_integrations().items())))


def keep_stored(folder):
    """Tune kernels and models as a user does. A tuned bundle has a baseline library, which any x86-64 CPU runs."""
    with tempfile.TemporaryDirectory() as root, command_line(Path(root)) as cli:
        server, url = cli.serve("--no-worker")
        worker = cli.start("worker", "--server", url, "--name", "board")
        jobs = _tune(cli, url, folder)
        cli.run("pin", jobs["kernel"]["workload_hash"], "--server", url)
        cli.run("export", "--out", folder / "history.jsonl.gz", "--server", url)
        cli.run("export", "--job", jobs["kernel"]["id"], "--out", folder / "unlabelled.jsonl.gz", "--server", url)
        worker.terminate()
        cli.finish(worker)
        with httpx.Client(base_url=url, trust_env=False) as http:
            answers = {path: http.get(path).raise_for_status().json() for path in _paths(jobs)}
        _write_rows(folder / "answers.json", answers)
        _keep_events(folder, url, jobs)
        cli.run("token", "create", "--role", "admin", "--name", "keeper", "--server", url)
        server.terminate()
        cli.finish(server)
        with closing(sqlite3.connect(cli.home / "ragtune.db")) as database:
            database.execute("VACUUM INTO ?", [f"{root}/copy.db"])
        (folder / "ragtune.db.gz").write_bytes(gzip.compress(Path(root, "copy.db").read_bytes()))
    _keep_calls(folder, jobs)


def _tune(cli, url, folder):
    def job(name, *arguments, trials):
        options = ("--server", url, "--strategy", "random", "--trials", trials, "--out", folder / f"{name}.ragtune")
        return cli.json(*arguments, *options)

    linear = cli.write("linear.json", {"operator": samples.LINEAR, "shapes": samples.SAMPLE})
    typed = cli.write("typed.json", {"operator": samples.TYPED, "shapes": samples.SAMPLE})
    labels = [f"--label={key}={value}" for key, value in samples.LABELS.items()]
    upload_of(write_model(cli.folder / "tiny", layers=1, width=16), folder)
    lengths = cli.write("lengths.txt", "3\n12\n")
    words = itertools.permutations(["the", "cat", "ran", "up", "hill"], 3)
    texts = cli.write("texts.txt", "\n".join(map(" ".join, words)))
    return {
        "kernel": job("kernel", "tune", linear, trials=2),
        "model": job("model", "model", "tiny", "--lengths", lengths, "--batch-size", 4, trials=2),
        "typed": job("typed", "tune", typed, *labels, trials=0),
        "quality": job("quality", "model", "tiny", "--texts", texts, "--quality", 0.99, "--batch-size", 4, trials=0),
    }


def _paths(jobs):
    for job in jobs.values():
        yield from (f"/v1/jobs/{job['id']}{tail}" for tail in ("", "/trials"))
        yield from (f"/v1/workloads/{job['workload_hash']}{tail}" for tail in ("", "/best"))
    yield from (f"/v1/jobs/{jobs[kind]['id']}/kernels" for kind in ("model", "quality"))
    yield from (f"/v1/{listed}?label=team=search" for listed in ("jobs", "workloads"))


def _keep_events(folder, url, jobs):
    """Each job was queued, ran and succeeded."""
    with ragtune.Client(url) as client:
        events = itertools.islice(client.events(after=0), 3 * len(jobs))
        _write_rows(folder / "events.json", {str(event.id): event for event in events})


def _keep_calls(folder, jobs):
    rng = np.random.default_rng(0)
    shapes = {"x": (5, 8), "weight": (12, 8), "bias": (12,)}
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    calls = {
        "hashes": {kind: job["workload_hash"] for kind, job in jobs.items()},
        "arrays": {name: values.tolist() for name, values in arrays.items()},
        "result": ragtune.load(folder / "kernel.ragtune")(**arrays, offsets=[0, 2, 5]).tolist(),
        "texts": samples.TEXTS,
        "vectors": ragtune.load(folder / "model.ragtune").embed(samples.TEXTS).tolist(),
    }
    _write_rows(folder / "calls.json", calls)


def keep_operators(folder):
    """Each bundle with the arguments of a call, and its results as `result0`, `result1` and so on."""
    for name, (operator, shapes) in samples.BUILT.items():
        (folder / f"{name}.ragtune").write_bytes(_built(operator, shapes, HOST))
    for name in ("typed", *samples.BUILT):
        kernel = ragtune.load(folder / f"{name}.ragtune")
        operator = kernel.manifest.operator
        lengths = {"offsets": [2, 0, 5], "kv_offsets": [9, 1, 5]}
        arrays = inputs(operator, {each: lengths[each] for each in operator.offsets_arguments})
        results = as_tuple(kernel(**arrays))
        assert_matches(operator, results, arrays)
        np.savez_compressed(folder / f"{name}.npz", **arrays, **{f"result{at}": one for at, one in enumerate(results)})


def keep_gpus(folder):
    operator = ragtune.Workload(operator=samples.LINEAR, shapes=samples.SAMPLE).operator
    (folder / "gpu.ragtune").write_bytes(_default(operator, get_executor("opencl").target("opencl").baseline()))
    attention = {"kind": "attention", "heads": 2, "head_dim": 16, "dtype": "bfloat16"}
    (folder / "cuda.ragtune").write_bytes(_built(attention, samples.SAMPLE, get_backend("cuda").target_named("sm_90")))


def _built(operator, shapes, target):
    workload = ragtune.Workload(operator=operator, shapes=shapes)
    built = [(_default(workload.operator, each), {}) for each in (target, target.baseline())]
    return merge_bundles(built, workload.to_json())


def _default(operator, target):
    backend = get_backend(target.backend)
    return backend.build(operator, backend.space(operator, target, 1).default, target, 1)


def keep_host(folder):
    with tempfile.TemporaryDirectory() as root, command_line(Path(root)) as cli:
        process = cli.start("host", folder / "model.ragtune", "--port", 0)
        url = next(line for line in process.stderr if "serving at" in line).split()[-1]
        with httpx.Client(base_url=url, trust_env=False) as http:
            rows = {
                path: {"request": request, "answer": http.post(path, json=request).raise_for_status().json()}
                for path, request in samples.HOST_REQUESTS.items()
            }
    _write_rows(folder / "host.json", rows)


def keep_c_program(folder):
    with tempfile.TemporaryDirectory() as exported:
        export(folder / "typed.ragtune", exported)
        for name in ("example.c", "ragtune_bundle.h"):
            shutil.copy(Path(exported, name), folder)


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
        for keep in (keep_hashes, keep_surface, keep_stored, keep_operators, keep_gpus, keep_host, keep_c_program):
            keep(Path(folder))
        shutil.copytree(folder, kept)


if __name__ == "__main__":
    main()
