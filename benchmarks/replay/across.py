"""Whether a prior helps on a class of CPU that it was not trained on."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.replay import runs
from benchmarks.replay.priors import held_out_models
from benchmarks.replay.recording import Recording
from service.jobs.planning import ROUND_SIZE
from tuner.costmodel.grading import grade
from tuner.costmodel.ranker import Ranker

_TRIALS = tuple(1 + rounds * ROUND_SIZE for rounds in (1, 2, 4))


def lines_of(recordings: Sequence[Recording], seeds: int) -> Iterator[str]:
    """No prior has seen the operator that it is tried on, on any CPU."""
    yield f"| Tried on | Prior from | Rank correlation | Regret after {' | '.join(map(str, _TRIALS))} |"
    yield "|---|---|--:|" + "--:|" * len(_TRIALS)
    by_isa = {isa: [each for each in recordings if each.isa == isa] for isa in sorted({r.isa for r in recordings})}
    for isa, tried in by_isa.items():
        yield f"| {isa} | none | | {_regrets(tried, [None] * len(tried), seeds)} |"
        for source, training in {**by_isa, "all": recordings}.items():
            models = held_out_models(tried, training)
            grades = [grade(model, each.examples()) for model, each in zip(models, tried, strict=True)]
            correlation = statistics.median(each.rank_correlation for each in grades)
            yield f"| {isa} | {source} | {correlation:.2f} | {_regrets(tried, models, seeds)} |"


def _regrets(recordings: Sequence[Recording], models: Sequence[Ranker | None], seeds: int) -> str:
    """The means over workloads and seeds."""
    found = [
        runs.regrets(recording, [trial.schedule for trial in run])
        for recording, model in zip(recordings, models, strict=True)
        for run in runs.model_runs(recording, model, seeds, _TRIALS[-1])
    ]
    return " | ".join(f"{np.mean([each[:trials][-1] for each in found]):.1%}" for trials in _TRIALS)
