"""What all families read from a config.json."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from ragtune.errors import InputError

ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    **{name: name for name in ("relu", "tanh", "sigmoid")},
}
"""Our operators, by transformers' names."""
CLASSIFIERS = ("SequenceClassification", "TokenClassification", "QuestionAnswering")
MOST_DISTANCE = 65536
"""The farthest that a table of relative positions may reach, and where text is cut if nothing else limits it."""

Epsilon = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def named(*names: str) -> Any:
    """A setting with several spellings. The first that a file has is taken."""
    return Field(validation_alias=AliasChoices(*names))


class BaseConfig(BaseModel):
    """What is read from any model's config.json, an ONNX export's included."""

    model_config = ConfigDict(protected_namespaces=())

    model_type: str = ""
    tokenizer_class: str | None = None
    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None
    id2label: dict[int, str | int] | None = None
    problem_type: str | None = None
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None

    @property
    def head(self) -> str:
        """`SequenceClassification` for `BertForSequenceClassification`."""
        return (self.architectures or [""])[0].partition("For")[2]


class NetworkConfig(BaseConfig):
    """A family's settings. Their defaults are those of transformers, and tables' sizes are read from the weights."""

    model_config = ConfigDict(extra="allow")

    heads: ClassVar[tuple[str, ...]] = CLASSIFIERS
    """Those that the family has."""

    @property
    def prefix(self) -> str:
        """Before the network's names in the checkpoint of a model with a head."""
        return "model"

    def check(self) -> None:
        """Raises InputError for a setting that is not built."""

    def require(self, **built: Any) -> None:
        """Settings that would change the computation, each with the one value that is built, or None for none."""
        for name, value in built.items():
            if (given := (self.model_extra or {}).get(name)) not in (None, value):
                only = "" if value is None else f", only {value!r}"
                raise InputError(f"{name} {given!r} is not supported in a {self.model_type} model{only}")


def check_activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise InputError(f"the activation {name!r} is not supported; use one of {', '.join(ACTIVATIONS)}")


def check_heads(heads: int, width: int) -> None:
    if width % heads:
        raise InputError(f"{heads} heads do not divide the hidden size, {width}")
