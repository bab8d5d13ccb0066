"""The recorded workloads, and the schedules that are recorded for each."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Any

from ragtune import Workload
from ragtune.runtime.target import Target, host_target
from tuner.backends import get_backend
from tuner.search.random_search import draw_new
from tuner.space import Schedule

UNIFORM = 400
NEAR_THE_DEFAULT = 100
"""Uniform draws alone seldom beat the default, which would make the best recorded schedule too easy to reach."""


@dataclass(frozen=True)
class Subject:
    operator: dict[str, Any]
    shapes: dict[str, Any]
    threads: int = 1
    narrow: bool = False
    """Built for AVX2 on a machine with AVX-512, so that not every recording has one vector width."""

    @property
    def workload(self) -> Workload:
        return Workload.parse({"operator": self.operator, "shapes": self.shapes})

    @property
    def target(self) -> Target:
        host = host_target()
        return host.model_copy(update={"isa": "avx2"}) if self.narrow and host.isa == "avx512" else host

    def schedules(self) -> list[Schedule]:
        """The default first. Subjects with one operator get the same ones, and so share their binaries."""
        space = get_backend("cpu").space(self.workload.operator, self.target, self.threads)
        rng = random.Random(self.workload.operator_hash)
        chosen = dict.fromkeys([space.default])
        for _ in range(100 * NEAR_THE_DEFAULT):
            turned = rng.sample(space.knobs, min(rng.randint(1, 5), len(space.knobs)))
            schedule = space.default.changed({knob.name: rng.choice(knob.choices) for knob in turned})
            if schedule in space and len(chosen) < NEAR_THE_DEFAULT:
                chosen[schedule] = None
        return [*chosen, *draw_new(space, chosen, UNIFORM + NEAR_THE_DEFAULT - len(chosen), rng)]


def _lognormal(batch_size: int, median: int, sigma: float, most: int) -> dict[str, Any]:
    distribution = {"name": "lognormal", "median": median, "sigma": sigma, "max": most}
    return {"batch_size": batch_size, "distribution": distribution}


def _zipf(batch_size: int, exponent: float, least: int, most: int) -> dict[str, Any]:
    return {"batch_size": batch_size, "distribution": {"name": "zipf", "exponent": exponent, "min": least, "max": most}}


def _records(batch_size: int, **bounds: tuple[int, int]) -> dict[str, Any]:
    rng = random.Random(0)
    lengths = [{name: rng.randint(*each) for name, each in bounds.items()} for _ in range(64)]
    return {"batch_size": batch_size, "lengths": lengths}


_ATTENTION = {"kind": "attention", "heads": 6, "head_dim": 40}
_WINDOW = {"kind": "attention", "heads": 4, "kv_heads": 2, "head_dim": 64, "causal": True, "window": 96}
_LINEAR = {"kind": "linear", "in_features": 600, "out_features": 328, "bias": True, "activation": "gelu"}
_LATE_INTERACTION = {
    "kind": "expression",
    "dims": {"i": "offsets", "j": "doc_offsets", "d": 96},
    "inputs": {"q": ["i", "d"], "doc": ["j", "d"]},
    "compute": ["s[i,j] = sum(d, q[i,d] * doc[j,d])", "best[i] = max(j, s[i,j])", "out[b] = sum(i, best[i])"],
}
_NEIGHBOUR_SUM = {
    "kind": "expression",
    "dims": {"e": "offsets", "n": {"typical": 50000}, "d": 48},
    "inputs": {"x": ["n", "d"], "col": {"dims": ["e"], "index_into": "n"}},
    "compute": ["out[b,d] = sum(e, x[col[e],d])"],
}
SUBJECTS = {
    "attention_short": Subject(_ATTENTION, _lognormal(48, 14, 0.5, 64)),
    "attention_long": Subject(_ATTENTION, _lognormal(3, 160, 0.4, 400)),
    "window_bfloat16": Subject({**_WINDOW, "dtype": "bfloat16"}, _lognormal(6, 120, 0.7, 500)),
    "linear": Subject(_LINEAR, _lognormal(8, 35, 0.6, 200)),
    "linear_few_rows": Subject(_LINEAR, _lognormal(2, 5, 0.6, 24)),
    "linear_int8": Subject(
        {"kind": "linear", "in_features": 768, "out_features": 1000, "precision": "int8"}, _lognormal(8, 22, 0.5, 100)
    ),
    "experts": Subject(
        {"kind": "grouped_matmul", "groups": 12, "in_features": 320, "out_features": 528}, _zipf(12, 0.9, 0, 200), 2
    ),
    "vgemm_avx2": Subject(
        {"kind": "vgemm"}, _records(16, m_offsets=(8, 160), n_offsets=(8, 160), k_offsets=(8, 160)), narrow=True
    ),
    "late_interaction": Subject(_LATE_INTERACTION, _records(64, offsets=(6, 32), doc_offsets=(30, 220))),
    "layer_norm": Subject({"kind": "layer_norm", "features": 300}, _lognormal(32, 50, 0.6, 256)),
    "segment_softmax": Subject({"kind": "segment_softmax", "features": 20}, _zipf(512, 1.2, 1, 400)),
    "neighbour_sum": Subject(_NEIGHBOUR_SUM, _zipf(12000, 1.9, 1, 1000), 2),
}
