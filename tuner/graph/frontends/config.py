"""A Hugging Face model's config.json."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from ragtune.errors import InputError
from tuner.graph.frontends.families import FAMILIES, Family
from tuner.graph.frontends.files import Files, join

ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    **{name: name for name in ("relu", "tanh", "sigmoid")},
}


class BaseConfig(BaseModel):
    """What is read from any model's config.json, an ONNX export's included."""

    model_config = ConfigDict(protected_namespaces=())

    model_type: str = ""
    tokenizer_class: str | None = None
    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None

    @property
    def head(self) -> str:
        """`SequenceClassification` for `BertForSequenceClassification`."""
        return (self.architectures or [""])[0].partition("For")[2]


def _also(name: str, distilbert: str) -> Any:
    return Field(validation_alias=AliasChoices(name, distilbert))


class EncoderConfig(BaseConfig):
    """The defaults are those of transformers. The tables' sizes are read from the weights."""

    hidden_size: Annotated[PositiveInt, _also("hidden_size", "dim")] = 768
    num_hidden_layers: Annotated[NonNegativeInt, _also("num_hidden_layers", "n_layers")] = 12
    num_attention_heads: Annotated[PositiveInt, _also("num_attention_heads", "n_heads")] = 12
    hidden_act: Annotated[str, _also("hidden_act", "activation")] = "gelu"
    layer_norm_eps: float = Field(1e-12, ge=0, allow_inf_nan=False)
    pad_token_id: NonNegativeInt | None = None
    position_embedding_type: str = "absolute"
    is_decoder: bool = False
    add_cross_attention: bool = False

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]


def read_config(files: Files, folder: str) -> EncoderConfig:
    name = join(folder, "config.json")
    if not files.has(name):
        raise InputError(f"the model has no {name}")
    base = files.settings(name, BaseConfig)
    if base.auto_map:
        raise InputError(
            "the model needs code of its own (config.json has auto_map), which ragtune never runs; export it to ONNX"
        )
    if base.model_type not in FAMILIES:
        raise InputError(
            f"the model type {base.model_type!r} is not supported; the types are {', '.join(FAMILIES)}. "
            "Another encoder may work as an ONNX export"
        )
    config = files.settings(name, EncoderConfig)
    if config.is_decoder or config.add_cross_attention:
        raise InputError("the model is configured as a decoder; only encoders are supported")
    if config.position_embedding_type != "absolute":
        raise InputError(f"position_embedding_type {config.position_embedding_type!r} is not supported, only absolute")
    if config.hidden_act not in ACTIVATIONS:
        raise InputError(f"the activation {config.hidden_act!r} is not supported; use one of {', '.join(ACTIVATIONS)}")
    if config.hidden_size % config.num_attention_heads:
        raise InputError(f"{config.num_attention_heads} heads do not divide the hidden size, {config.hidden_size}")
    return config
