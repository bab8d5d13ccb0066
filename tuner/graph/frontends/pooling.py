"""sentence-transformers' Pooling and SpladePooling: from a row for each token to one for each sequence."""

from __future__ import annotations

from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from ragtune.errors import InputError
from tuner.graph.builder import Builder
from tuner.graph.frontends.files import Files, join
from tuner.graph.frontends.sentence import Layout, Purpose

# In the order in which their results are joined.
_OLD_KEYS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_PLAIN = {"cls": "first", "max": "max", "mean": "mean", "lasttoken": "last"}
_FAR_BELOW = -1e30


class Pooling(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True

    @property
    def modes(self) -> list[str]:
        if self.pooling_mode:
            return [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        old = self.model_extra or {}
        return [mode for key, mode in _OLD_KEYS.items() if old.get(f"pooling_mode_{key}")] or ["mean"]


class _SpladePooling(BaseModel):
    pooling_strategy: Literal["max", "sum"] = "max"
    activation_function: Literal["relu", "log1p_relu"] = "relu"


class _Causality(BaseModel):
    is_causal: bool = True


def read_pooling(files: Files, layout: Layout) -> Pooling:
    """Without a module, as in sentence-transformers: a causal language model's last token, or else the mean."""
    if layout.purpose is not Purpose.POOLED:
        name = join(layout.folder, "config.json")
        is_causal = layout.network.head == "CausalLM" and files.settings(name, _Causality).is_causal
        return Pooling(pooling_mode="lasttoken" if is_causal else "mean")
    if not files.has(name := layout.modules[0].config):
        raise InputError(f"the model has no {name}, which says how to pool")
    return files.settings(name, Pooling)


def add_pooling(builder: Builder, pooling: Pooling, x: str, longest: int, prompt_mask: str | None) -> str:
    """`prompt_mask` is an input that marks the tokens to leave out."""
    if unknown := [mode for mode in pooling.modes if mode not in _OLD_KEYS.values()]:
        raise InputError(
            f"the pooling mode {unknown[0]!r} is not supported; use one of {', '.join(_OLD_KEYS.values())}"
        )
    builder.origin = "pooling"
    if prompt_mask:
        kept = builder.add("gather", builder.constant([[1.0], [0.0]]), builder.add("zeros_unless_given", prompt_mask))
        parts = [_pool_kept(builder, x, mode, longest, kept) for mode in pooling.modes]
    else:
        parts = [_pool(builder, x, mode, longest) for mode in pooling.modes]
    return parts[0] if len(parts) == 1 else builder.add("concatenate", builder.add("tuple", *parts), axis=-1)


def add_splade_pooling(builder: Builder, files: Files, layout: Layout, logits: str) -> str:
    config = files.settings(layout.modules[0].config, _SpladePooling)
    builder.origin = "pooling"

    def saturated(x: str) -> str:
        x = builder.add("relu", x)
        for _ in range(2 if config.activation_function == "log1p_relu" else 1):
            x = builder.add("log", builder.add("add", x, builder.constant(1.0)))
        return x

    if config.pooling_strategy == "sum":
        return builder.add("pool", saturated(logits), how="sum")
    # The function never falls, so it can follow the maximum, and is then computed once a sequence.
    return saturated(builder.add("pool", logits, how="max"))


def _pool(builder: Builder, x: str, mode: str, longest: int) -> str:
    add = builder.add
    if mode in _PLAIN:
        return add("pool", x, how=_PLAIN[mode])
    if mode == "mean_sqrt_len_tokens":
        return add("multiply", add("pool", x, how="mean"), add("sqrt", add("lengths")))
    ranks = _ranks(builder, longest)
    return add("divide", _weighted_sum(builder, x, ranks), _total(builder, ranks))


def _pool_kept(builder: Builder, x: str, mode: str, longest: int, kept: str) -> str:
    """`kept` is 0 on the first tokens of a sequence, and 1 on the rest."""
    add, one = builder.add, builder.constant(1.0)
    if mode == "lasttoken":
        return add("pool", add("multiply", x, kept), how="last")
    if mode == "max":
        lowered = add("multiply", add("subtract", one, kept), builder.constant(_FAR_BELOW))
        return add("pool", add("add", x, lowered), how="max")
    if mode == "cls":
        count = add("pool", kept, how="sum")
        # If no token is kept, the very first is taken.
        skipped = add("multiply", add("subtract", add("lengths"), count), add("minimum", count, one))
        distance = add("abs", add("subtract", _ranks(builder, longest), add("add", skipped, one)))
        return _weighted_sum(builder, x, add("relu", add("subtract", one, distance)))
    weights = add("multiply", kept, _ranks(builder, longest)) if mode == "weightedmean" else kept
    total = _total(builder, weights)
    divisor = add("sqrt", total) if mode == "mean_sqrt_len_tokens" else total
    return add("divide", _weighted_sum(builder, x, weights), divisor)


def _ranks(builder: Builder, longest: int) -> str:
    """Each token's place in its sequence, from 1."""
    table = builder.constant(np.arange(1.0, longest + 1)[:, None])
    return builder.add("gather", table, builder.add("positions", start=0))


def _weighted_sum(builder: Builder, x: str, weights: str) -> str:
    return builder.add("pool", builder.add("multiply", x, weights), how="sum")


def _total(builder: Builder, weights: str) -> str:
    """Never 0, so that it can divide."""
    return builder.add("maximum", builder.add("pool", weights, how="sum"), builder.constant(1e-9))
