"""Models from the recordings: the prior that ships, and for each recording one that never saw its operator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from benchmarks.replay.recording import Recording
from tuner.costmodel.grading import grade
from tuner.costmodel.ranker import PRIORS, Ranker
from tuner.costmodel.training import train


def held_out_models(recordings: Sequence[Recording], training: Sequence[Recording]) -> list[Ranker]:
    """For each recording, a model that is trained on those of `training` that have another operator."""
    examples = [(each.workload.operator_hash, each.examples()) for each in training]
    operators = [each.workload.operator_hash for each in recordings]
    without = {left: train([each for key, each in examples if key != left]) for left in dict.fromkeys(operators)}
    return [without[operator] for operator in operators]


def write_prior(recordings: Sequence[Recording]) -> None:
    models = held_out_models(recordings, recordings)
    grades = [asdict(grade(model, each.examples())) for model, each in zip(models, recordings, strict=True)]
    prior = train([each.examples() for each in recordings], notes={"held_out": grades})
    (PRIORS / "cpu.json.gz").write_bytes(prior.saved)
