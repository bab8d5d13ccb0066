"""The jobs of the chaos run, and what must be true of each when it has ended."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import ragtune
from ragtune.records import Record
from tuner.ops import program_of
from tuner.ops.reference import reference
from tuner.ops.samples import sample_inputs

_LENGTHS = [0, 3, 17, 30]
_OPERATORS: list[tuple[int, Callable[[int], dict[str, Any]]]] = [
    (17, lambda size: {"kind": "linear", "in_features": size, "out_features": 72}),
    (5, lambda size: {"kind": "paged_attention", "heads": 2, "kv_heads": 1, "head_dim": size, "page_size": 4}),
    (5, lambda size: {"kind": "moe", "experts": 4, "top_k": 2, "features": size, "hidden": 16}),
    (
        5,
        lambda size: {
            "kind": "expression",
            "dims": {"j": "offsets", "d": size},
            "inputs": {"q": ["b", "d"], "keys": ["j", "d"]},
            "compute": ["s[j] = sum(d, q[b,d] * keys[j,d])", "top[b] = max(j, s[j])", "place[b] = argmax(j, s[j])"],
            "outputs": ["s", "top", "place"],
        },
    ),
]
"""Trials, and an operator of a given size. No two jobs share one, so none starts from another's trials."""
KINDS = len(_OPERATORS) + 1
"""The last is a model."""
_MODEL_TRIALS = 8
_RANDOM = np.random.default_rng(0)
_WEIGHTS = {
    name: _RANDOM.standard_normal(shape, np.float32) / 4
    for name, shape in {"table": (50, 32), "up": (32, 48), "down": (48, 16)}.items()
}
_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
tiny (int64[batch, sequence] input_ids) => (float[batch, sequence, 16] y) {
    x = Gather(table, input_ids)
    wide = MatMul(x, up)
    positive = Relu(wide)
    y = MatMul(positive, down)
}
"""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def upload_model(client: ragtune.Client) -> str:
    model = onnx.parser.parse_model(_GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in _WEIGHTS.items())
    return str(client.upload_model(model.SerializeToString(), "tiny").digest)


def submit(client: ragtune.Client, number: int, model: str) -> ragtune.Job:
    """The same number gives the same job."""
    lengths: list[Any] = _LENGTHS
    if number % KINDS == len(_OPERATORS):
        trials, operator, lengths = _MODEL_TRIALS, {"kind": "model", "digest": model}, [*_LENGTHS[1:], number]
    else:
        trials, of_size = _OPERATORS[number % KINDS]
        operator = of_size(24 + number // KINDS)
    if operator["kind"] == "paged_attention":
        lengths = [{"offsets": 1, "kv_offsets": length + 1} for length in _LENGTHS]
    workload = {"operator": operator, "shapes": {"batch_size": 4, "lengths": lengths}}
    return client.submit(workload, trials, strategy=("model", "random")[number % 2], idempotency_key=str(number))


def is_model(job: ragtune.Job) -> bool:
    return bool(job.operator.kind == "model")


def audit(job: ragtune.Job, folder: Path) -> None:
    """It succeeded, with its whole budget of different schedules, none of them counted twice."""
    trials, budget = job.wait(600).trials(), job.budget.trials
    require(job.state == "succeeded", f"job {job.id} ended as {job}")
    # A model's kernel that an earlier job has tuned may take its schedule as it is.
    require(job.trials_done == budget or (is_model(job) and job.trials_done < budget), f"{job} missed its budget")
    require([trial.number for trial in trials] == list(range(1, job.trials_done + 1)), f"{job.id} miscounts trials")
    different = {(trial.kernel, str(trial.schedule)) for trial in trials}
    require(len(different) == len(trials), f"{job.id} tried a schedule twice")
    require(all(trial.status == "ok" for trial in trials), f"a fault failed a trial of {job.id}: {trials}")
    told = [event.data.id for event in job.events() if event.event == "trial"]
    require(told == [trial.id for trial in trials], f"the events of {job.id} differ from its trials")
    check_bundle(job.download(folder / f"{job.id}.ragtune"), job.operator)


def check_bundle(path: Path, operator: Record) -> None:
    loaded = ragtune.load(path)
    if operator.kind == "model":
        ids = np.arange(9) * 5
        expected = np.maximum(_WEIGHTS["table"][ids] @ _WEIGHTS["up"], 0) @ _WEIGHTS["down"]
        np.testing.assert_allclose(loaded(input_ids=ids, offsets=[0, 2, 9]), expected, atol=1e-4)
        return
    assert isinstance(loaded, ragtune.Kernel)
    program = program_of(loaded.manifest.operator)
    arrays = sample_inputs(program, dict.fromkeys(program.offsets, np.array([2, 7])))
    results = loaded(**arrays)
    for name, found in zip(program.outputs, results if isinstance(results, tuple) else [results], strict=True):
        expected = reference(program, arrays, name)
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
