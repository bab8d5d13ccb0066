"""The nodes of sentence-transformers' modules that act on vectors, or that score a causal model's next token."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from ragtune.errors import InputError
from tuner.graph.architectures.base import Network, dense, width_of
from tuner.graph.builder import Builder
from tuner.graph.frontends.files import Files
from tuner.graph.frontends.sentence import EMBEDDING, Layout, Module
from tuner.graph.frontends.weights import Checkpoint

SCORES = "scores"

_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "Sigmoid": "sigmoid", "SiLU": "silu"}


class _Wiring(BaseModel):
    module_input_name: str | None = None
    module_output_name: str | None = None


class _Dense(BaseModel):
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class _LogitScore(BaseModel):
    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None


def add_modules(builder: Builder, files: Files, modules: Iterable[Module], x: str, feature: str) -> tuple[str, str]:
    """`x` is what sentence-transformers calls `feature`. Gives the result, and its name there."""
    for module in modules:
        builder.origin = module.path
        if module.kind in ("Dense", "Normalize"):
            wiring = files.settings(module.config, _Wiring)
            read = wiring.module_input_name or (feature if module.kind == "Dense" and feature != SCORES else EMBEDDING)
            written = wiring.module_output_name or read
            if read != feature or written not in ((feature, SCORES) if feature == EMBEDDING else (feature,)):
                raise InputError(
                    f"the model's {module.config} has the module_input_name {read!r} and the module_output_name "
                    f"{written!r}, but at that place a module must work on {feature!r}"
                )
            feature = written
        if module.kind == "Dense":
            x = _dense(builder, files, module, x)
        elif module.kind == "LayerNorm":
            x = _layer_norm(builder, files, module, x)
        elif module.kind == "Normalize":
            x = normalize(builder, x)
    return x, feature


def add_logit_score(network: Network[Any], files: Files, layout: Layout, hidden: str) -> str:
    """The logit of "yes" at the last token, less that of "no"."""
    builder, config = network.builder, files.settings(layout.modules[0].config, _LogitScore)
    builder.origin = "pooling"
    last = builder.add("pool", hidden, how="last")
    if config.false_token_id is None:
        return network.token_logits(last, [config.true_token_id])
    both = network.token_logits(last, [config.true_token_id, config.false_token_id])
    return builder.add("subtract", *(builder.add("slice", both, axis=-1, start=at, stop=at + 1) for at in (0, 1)))


def truncate(builder: Builder, x: str, width: int | None) -> str:
    return builder.add("slice", x, axis=-1, start=0, stop=width) if width and width < width_of(builder, x) else x


def normalize(builder: Builder, x: str) -> str:
    norm = builder.add("sqrt", builder.add("reduce", builder.add("multiply", x, x), how="sum"))
    return builder.add("divide", x, builder.add("maximum", norm, builder.constant(1e-12)))


def activation_of(path: str) -> str | None:
    """The name of a class is only looked up, never imported."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in _ACTIVATIONS:
        raise InputError(f"the activation {path!r} is not supported; use torch.nn's {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _dense(builder: Builder, files: Files, module: Module, x: str) -> str:
    config, weights = files.settings(module.config, _Dense), Checkpoint(files, module.path)
    y = dense(builder, weights, "linear", x, config.out_features, bias=config.bias)
    if activation := activation_of(config.activation_function):
        y = builder.add(activation, y)
    if not config.use_residual:
        return y
    if width_of(builder, x) != config.out_features:
        x = dense(builder, weights, "residual", x, config.out_features, bias=False)
    return builder.add("add", y, x)


def _layer_norm(builder: Builder, files: Files, module: Module, x: str) -> str:
    weights, width = Checkpoint(files, module.path), width_of(builder, x)
    weight, bias = (builder.constant(weights.get(f"norm.{part}", width)) for part in ("weight", "bias"))
    return builder.add("layer_norm", x, weight, bias, eps=1e-5)
