"""Models from the recordings: the prior that ships, and for each recording one that never saw its operator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from benchmarks.replay.recording import Recording
from tuner.costmodel.grading import grade
from tuner.costmodel.ranker import PRIORS, Ranker
from tuner.costmodel.training import train


def held_out_models(recordings: Sequence[Recording]) -> dict[str, Ranker]:
    examples = [(each.workload.operator_hash, each.examples()) for each in recordings]
    without = {left: train([each for key, each in examples if key != left]) for left in dict(examples)}
    return {each.name: without[each.workload.operator_hash] for each in recordings}


def write_prior(recordings: Sequence[Recording]) -> None:
    models = held_out_models(recordings)
    notes = {
        "generator_version": min(each.generator_version for each in recordings),
        "held_out": [asdict(grade(models[each.name], each.examples())) for each in recordings],
    }
    (PRIORS / "cpu.json.gz").write_bytes(train([each.examples() for each in recordings], notes=notes).saved)
