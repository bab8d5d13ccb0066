"""What sentence-transformers adds to an encoder: pooling, dense layers, normalisation, and how text is prepared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt, RootModel

from ragtune.errors import InputError
from ragtune.runtime.text_settings import Text
from tuner.graph.architectures.base import dense, width_of
from tuner.graph.architectures.config import BaseConfig
from tuner.graph.builder import Builder
from tuner.graph.frontends.files import Files, Settings, join
from tuner.graph.frontends.tokenizer_classes import TokenizerConfig
from tuner.graph.frontends.weights import Checkpoint, weight_files

EMBEDDING = "sentence_embedding"

_FIRST_MODULES = ("Transformer", "Pooling")
_MODEL_CONFIG = "config_sentence_transformers.json"
_TRANSFORMER_CONFIGS = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "xlm-roberta")]
# In the order in which their results are joined.
_OLD_POOLING_KEYS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_PLAIN_POOLING = {"cls": "first", "max": "max", "mean": "mean", "lasttoken": "last"}
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "Sigmoid": "sigmoid", "SiLU": "silu"}


class _Module(BaseModel):
    path: str = ""
    type: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]

    @property
    def config(self) -> str:
        return join(self.path, "config.json")


class _ModelConfig(BaseModel):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None

    @property
    def prompt(self) -> str:
        return self.prompts.get(self.default_prompt_name or "") or ""


class _TransformerConfig(BaseModel):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    processing_kwargs: dict[str, Any] | None = None


class _Pooling(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True

    @property
    def modes(self) -> list[str]:
        if self.pooling_mode:
            return [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        old = self.model_extra or {}
        return [mode for key, mode in _OLD_POOLING_KEYS.items() if old.get(f"pooling_mode_{key}")] or ["mean"]


class _OnEmbedding(BaseModel):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _Dense(_OnEmbedding):
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


def _modules(files: Files) -> list[_Module]:
    if not files.has("modules.json"):
        return []
    modules = files.settings("modules.json", RootModel[list[_Module]]).root
    for place, module in enumerate(modules):
        if not module.type.startswith("sentence_transformers."):
            raise InputError(f"the module {module.type} is code of the model's own, which ragtune never runs")
        allowed = [_FIRST_MODULES[place]] if place < len(_FIRST_MODULES) else list(_LATER_MODULES)
        if module.kind not in allowed:
            raise InputError(
                f"the sentence-transformers module {module.kind} is not supported at place {place}: "
                f"a Transformer comes first, then Pooling, then any of {', '.join(_LATER_MODULES)}"
            )
    return modules


def _settings(files: Files, name: str, kind: type[Settings]) -> Settings:
    """sentence-transformers reads its own files only where there is a list of modules."""
    return files.settings(name, kind) if files.has("modules.json") else kind()


def encoder_folder(files: Files) -> str:
    return next((module.path for module in _modules(files)), "")


def has_pooling(files: Files) -> bool:
    return len(_modules(files)) > 1


def module_files(files: Files) -> list[str]:
    names = ["modules.json", _MODEL_CONFIG, *(join(encoder_folder(files), name) for name in _TRANSFORMER_CONFIGS)]
    for module in _modules(files)[1:]:
        names.append(module.config)
        if module.kind in ("Dense", "LayerNorm"):
            names += weight_files(files, module.path)
    return list(filter(files.has, names))


def add_embedding(builder: Builder, files: Files, hidden: str, longest: int) -> str:
    """A model that lists no modules gets the mean of its tokens, as in sentence-transformers."""
    modules, model = _modules(files), _settings(files, _MODEL_CONFIG, _ModelConfig)
    if len(modules) > 1 and not files.has(modules[1].config):
        raise InputError(f"the model has no {modules[1].config}, which says how to pool")
    pooling = files.settings(modules[1].config, _Pooling) if len(modules) > 1 else _Pooling()
    if model.prompt and not pooling.include_prompt:
        raise InputError("pooling that leaves out the default prompt (include_prompt: false) is not supported")
    builder.origin = "pooling"
    parts = [_pool(builder, hidden, mode, longest) for mode in pooling.modes]
    x = parts[0] if len(parts) == 1 else builder.add("concatenate", builder.add("tuple", *parts), axis=-1)
    for module in modules[2:]:
        builder.origin = module.path
        x = _LATER_MODULES[module.kind](builder, files, module, x)
    if model.truncate_dim and model.truncate_dim < width_of(builder, x):
        x = builder.add("slice", x, axis=-1, start=0, stop=model.truncate_dim)
    return x


def _pool(builder: Builder, x: str, mode: str, longest: int) -> str:
    add = builder.add
    if mode in _PLAIN_POOLING:
        return add("pool", x, how=_PLAIN_POOLING[mode])
    if mode == "mean_sqrt_len_tokens":
        return add("multiply", add("pool", x, how="mean"), add("sqrt", add("lengths")))
    if mode == "weightedmean":
        ranks = add("gather", builder.constant(np.arange(1.0, longest + 1)[:, None]), add("positions", start=0))
        total = add("maximum", add("pool", ranks, how="sum"), builder.constant(1e-9))
        return add("divide", add("pool", add("multiply", x, ranks), how="sum"), total)
    raise InputError(f"the pooling mode {mode!r} is not supported; use one of {', '.join(_OLD_POOLING_KEYS.values())}")


def _activation(path: str) -> str | None:
    """The name of a class is only looked up, never imported."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in _ACTIVATIONS:
        raise InputError(f"the activation {path!r} is not supported; use torch.nn's {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _dense(builder: Builder, files: Files, module: _Module, x: str) -> str:
    config, weights = files.settings(module.config, _Dense), Checkpoint(files, module.path)
    y = dense(builder, weights, "linear", x, config.out_features, bias=config.bias)
    if activation := _activation(config.activation_function):
        y = builder.add(activation, y)
    if not config.use_residual:
        return y
    if width_of(builder, x) != config.out_features:
        x = dense(builder, weights, "residual", x, config.out_features, bias=False)
    return builder.add("add", y, x)


def _layer_norm(builder: Builder, files: Files, module: _Module, x: str) -> str:
    weights, width = Checkpoint(files, module.path), width_of(builder, x)
    weight, bias = (builder.constant(weights.get(f"norm.{part}", width)) for part in ("weight", "bias"))
    return builder.add("layer_norm", x, weight, bias, eps=1e-5)


def _normalize(builder: Builder, files: Files, module: _Module, x: str) -> str:
    files.settings(module.config, _OnEmbedding)
    norm = builder.add("sqrt", builder.add("reduce", builder.add("multiply", x, x), how="sum"))
    return builder.add("divide", x, builder.add("maximum", norm, builder.constant(1e-12)))


_LATER_MODULES: dict[str, Callable[[Builder, Files, _Module, str], str]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": _normalize,
    "Dropout": lambda builder, files, module, x: x,
}


def describe_text(files: Files, longest: int, *, embedding: str | None, score: str | None, labels: int = 0) -> Text:
    """`labels` is the width of the output `score`."""
    folder, model = encoder_folder(files), _settings(files, _MODEL_CONFIG, _ModelConfig)
    names = [join(folder, name) for name in _TRANSFORMER_CONFIGS]
    encoder = _settings(files, next(filter(files.has, names), names[0]), _TransformerConfig)
    if encoder.processing_kwargs:
        raise InputError("the model sets processing_kwargs for sentence-transformers, which are not supported")
    tokenizer = files.settings(join(folder, "tokenizer_config.json"), TokenizerConfig)
    squashed = score is not None and _ends_in_sigmoid(files, model, labels)
    return Text(
        max_length=int(min(encoder.max_seq_length or tokenizer.model_max_length or longest, longest)),
        lower_case=encoder.do_lower_case,
        prompt=model.prompt,
        embedding=embedding,
        score=score,
        activation="sigmoid" if squashed else "none",
    )


def _ends_in_sigmoid(files: Files, model: _ModelConfig, labels: int) -> bool:
    config = files.settings(join(encoder_folder(files), "config.json"), BaseConfig)
    path = (
        model.activation_fn
        or config.sentence_transformers.get("activation_fn")
        or config.sbert_ce_default_activation_function
    )
    if not path:
        return labels == 1
    if (activation := _activation(str(path))) not in (None, "sigmoid"):
        raise InputError(f"a cross-encoder's activation must be Identity or Sigmoid, not {path!r}")
    return activation == "sigmoid"
