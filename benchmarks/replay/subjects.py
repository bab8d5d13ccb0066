"""The recorded workloads, and the schedules that are recorded for each."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.cases import expression, lognormal, uniform
from measure.plan import plan_for
from ragtune import Workload
from ragtune.runtime.target import host_target
from tuner.backends import get_backend
from tuner.space import Schedule, Space

UNIFORM = 120
NEAR_THE_DEFAULT = 80
"""Uniform draws alone seldom beat the default, which would make the best recorded schedule too easy to reach."""
_DRAWS_EACH = 5
"""A small space runs out of different kernels."""


@dataclass(frozen=True)
class Subject:
    operator: dict[str, Any]
    shapes: dict[str, Any]
    threads: int = 1

    @property
    def workload(self) -> Workload:
        return Workload.parse({"operator": self.operator, "shapes": self.shapes})

    def schedules(self) -> list[Schedule]:
        """The default first. No two run the same code on the workload's lengths."""
        workload = self.workload
        batches = [lengths for _, lengths in plan_for(workload, False, 1 << 32).batches]
        lengths = {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}
        space = get_backend("cpu").space(workload.operator, host_target(), self.threads).for_lengths(lengths)
        rng, by_code = random.Random(workload.operator_hash), {space.code_key(space.default): space.default}
        for draw, wanted in ((_near_the_default, NEAR_THE_DEFAULT), (_uniform_tiles, NEAR_THE_DEFAULT + UNIFORM)):
            for _ in range(_DRAWS_EACH * wanted):
                if len(by_code) >= wanted:
                    break
                if (schedule := draw(space, rng)) in space:
                    by_code.setdefault(space.code_key(schedule), schedule)
        return list(by_code.values())


def _near_the_default(space: Space, rng: random.Random) -> Schedule:
    turned = rng.sample(space.knobs, min(rng.randint(1, 5), len(space.knobs)))
    return space.default.changed({knob.name: rng.choice(knob.choices) for knob in turned})


def _uniform_tiles(space: Space, rng: random.Random) -> Schedule:
    """With at most two knobs of the algorithm turned. Turning all would nearly always lose a rewrite that it needs."""
    turned = rng.sample(space.algorithm, min(rng.randint(0, 2), len(space.algorithm)))
    return space.sample(rng).changed({name: space.default[name] for name in space.algorithm if name not in turned})


def _zipf(batch_size: int, exponent: float, least: int, most: int) -> dict[str, Any]:
    return {"batch_size": batch_size, "distribution": {"name": "zipf", "exponent": exponent, "min": least, "max": most}}


def _records(batch_size: int, **bounds: tuple[int, int]) -> dict[str, Any]:
    rng = random.Random(0)
    lengths = [{name: rng.randint(*each) for name, each in bounds.items()} for _ in range(64)]
    return {"batch_size": batch_size, "lengths": lengths}


_ATTENTION = {"kind": "attention", "heads": 6, "head_dim": 40}
_WINDOW = {"kind": "attention", "heads": 4, "kv_heads": 2, "head_dim": 64, "causal": True, "window": 96}
_LINEAR = {"kind": "linear", "in_features": 600, "out_features": 328, "bias": True, "activation": "gelu"}
_LATE_INTERACTION = expression(
    {"i": "offsets", "j": "doc_offsets", "d": 96},
    {"q": ["i", "d"], "doc": ["j", "d"]},
    "s[i,j] = sum(d, q[i,d] * doc[j,d])",
    "best[i] = max(j, s[i,j])",
    "out[b] = sum(i, best[i])",
)
_NEIGHBOUR_SUM = expression(
    {"e": "offsets", "n": {"typical": 50000}, "d": 48},
    {"x": ["n", "d"], "col": {"dims": ["e"], "index_into": "n"}},
    "out[b,d] = sum(e, x[col[e],d])",
)
_DECODING = {"kind": "attention", "heads": 12, "kv_heads": 4, "head_dim": 80, "cross": True}
_MOVING_MAXIMUM = expression(
    {"i": "offsets", "j": "offsets", "d": 24}, {"x": ["j", "d"]}, "out[i,d] = max(j, x[j,d], j <= i and j > i - 20)"
)
_RELU_ATTENTION = expression(
    {"i": "offsets", "j": "offsets", "h": 3, "d": 24, "e": 40},
    {"q": ["i", "h", "d"], "k": ["j", "h", "d"], "v": ["j", "h", "e"]},
    "s[h,i,j] = sum(d, maximum(q[i,h,d], 0) * maximum(k[j,h,d], 0))",
    "out[i,h,e] = sum(j, s[h,i,j] * v[j,h,e])",
)
_DENSITY = expression(
    {"i": "offsets", "j": "point_offsets", "d": 20},
    {"x": ["i", "d"], "y": ["j", "d"]},
    "s[i,j] = sum(d, (x[i,d] - y[j,d]) * (x[i,d] - y[j,d]))",
    "out[i] = sum(j, exp(-0.05 * s[i,j]))",
)
_ATTENTION_POOLING = expression(
    {"i": "offsets", "d": 96},
    {"x": ["i", "d"], "w": ["d"]},
    "s[i] = sum(d, x[i,d] * w[d])",
    "p[i] = softmax(i, s[i])",
    "out[b,d] = sum(i, p[i] * x[i,d])",
)
SUBJECTS = {
    "attention_short": Subject(_ATTENTION, lognormal(48, 14, 0.5, 64)),
    "attention_long": Subject(_ATTENTION, lognormal(3, 160, 0.4, 400)),
    "window_bfloat16": Subject({**_WINDOW, "dtype": "bfloat16"}, lognormal(6, 120, 0.7, 500)),
    "linear": Subject(_LINEAR, lognormal(8, 35, 0.6, 200)),
    "linear_few_rows": Subject(_LINEAR, lognormal(2, 5, 0.6, 24)),
    "linear_int8": Subject(
        {"kind": "linear", "in_features": 768, "out_features": 1000, "precision": "int8"}, lognormal(8, 22, 0.5, 100)
    ),
    "experts": Subject(
        {"kind": "grouped_matmul", "groups": 12, "in_features": 320, "out_features": 528}, _zipf(12, 0.9, 0, 200), 2
    ),
    "vgemm": Subject({"kind": "vgemm"}, _records(16, m_offsets=(8, 160), n_offsets=(8, 160), k_offsets=(8, 160))),
    "late_interaction": Subject(_LATE_INTERACTION, _records(64, offsets=(6, 32), doc_offsets=(30, 220))),
    "layer_norm": Subject({"kind": "layer_norm", "features": 300}, lognormal(32, 50, 0.6, 256)),
    "segment_softmax": Subject({"kind": "segment_softmax", "features": 20}, _zipf(512, 1.2, 1, 400)),
    "neighbour_sum": Subject(_NEIGHBOUR_SUM, _zipf(12000, 1.9, 1, 1000), 2),
    "decoding": Subject(_DECODING, _records(8, offsets=(1, 1), kv_offsets=(100, 900))),
    "moving_maximum": Subject(_MOVING_MAXIMUM, lognormal(32, 200, 0.6, 1000)),
    "relu_attention": Subject(_RELU_ATTENTION, lognormal(12, 120, 0.8, 600)),
    "density": Subject(_DENSITY, _records(12, offsets=(40, 200), point_offsets=(100, 400))),
    "tiny_means": Subject({"kind": "segment_reduce", "reduce": "mean", "features": 6}, uniform(8000, 0, 12)),
    "attention_pooling": Subject(_ATTENTION_POOLING, lognormal(128, 30, 0.8, 400)),
    "int4": Subject({"kind": "linear", "in_features": 1024, "out_features": 1280, "weights": "int4"}, uniform(4, 1, 6)),
    "moe": Subject({"kind": "moe", "experts": 12, "top_k": 2, "features": 256, "hidden": 320}, uniform(4, 4, 20)),
}
