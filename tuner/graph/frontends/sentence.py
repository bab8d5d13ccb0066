"""A sentence-transformers folder: the modules that follow the network, and their settings."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, RootModel

from ragtune.errors import InputError
from tuner.graph.architectures.config import BaseConfig
from tuner.graph.frontends.files import Files, Settings, join
from tuner.graph.frontends.weights import weight_files

EMBEDDING = "sentence_embedding"
MODEL_CONFIG = "config_sentence_transformers.json"
CHAT_TEMPLATE, STANFORD_METADATA = "chat_template.jinja", "artifact.metadata"

_TRANSFORMER_CONFIGS = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "xlm-roberta")]
_PYLATE_DENSE = "pylate.models.Dense.Dense"
_PLAIN_TASK = "feature-extraction"
_ON_VECTORS = ("Dense", "LayerNorm", "Normalize", "Dropout")


class Purpose(Enum):
    """What the modules make of the network's output."""

    NONE = "nothing"
    POOLED = "one vector"
    SPARSE = "SPLADE's weights"
    TOKENS = "ColBERT's vectors"
    LOGIT_SCORE = "a causal reranker's score"


_SECOND_MODULES = {"Pooling": Purpose.POOLED, "SpladePooling": Purpose.SPARSE, "LogitScore": Purpose.LOGIT_SCORE}
_LATER_MODULES = {Purpose.POOLED: _ON_VECTORS, Purpose.TOKENS: ("Dense", "Normalize", "MultiVectorMask")}
_TASKS = {Purpose.SPARSE: "fill-mask", Purpose.LOGIT_SCORE: "text-generation"}
"""The head that transformers must put on the network, where the modules read logits."""


class Module(BaseModel):
    path: str = ""
    type: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]

    @property
    def config(self) -> str:
        return join(self.path, "config.json")


class ModelConfig(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: str | None = None
    truncate_dim: PositiveInt | None = None
    max_active_dims: PositiveInt | None = None
    activation_fn: str | None = None


class Expansion(BaseModel):
    model_config = ConfigDict(extra="forbid")

    strategy: Literal["fixed", "min"]
    length: PositiveInt
    attend: bool = False
    token: str | None = None


class Lengths(BaseModel):
    """Of queries and documents."""

    query_length: PositiveInt | None = None
    document_length: PositiveInt | None = None
    query_expansion: Expansion | None = None


class _Modality(BaseModel):
    method: Literal["forward"] = "forward"
    method_output_name: Literal["last_hidden_state", "logits"] = "last_hidden_state"
    format: Literal["auto", "flat", "structured"] = "auto"


class TransformerConfig(Lengths):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: str | None = None
    processing_kwargs: dict[str, dict[str, Any]] | None = None
    modality_config: dict[str, _Modality] = {}


@dataclass(frozen=True)
class Layout:
    purpose: Purpose
    folder: str
    """The network's."""
    modules: list[Module]
    """Those after the network."""
    is_listed: bool
    """Whether there is a modules.json. sentence-transformers reads its other files only then."""
    model: ModelConfig
    transformer: TransformerConfig
    network: BaseConfig


def read_layout(files: Files) -> Layout:
    modules, folder, is_listed = _modules(files), encoder_folder(files), files.has("modules.json")

    def settings(name: str, kind: type[Settings]) -> Settings:
        return files.settings(name, kind) if is_listed else kind()

    names = [join(folder, name) for name in _TRANSFORMER_CONFIGS]
    transformer = settings(next(filter(files.has, names), names[0]), TransformerConfig)
    model, network = settings(MODEL_CONFIG, ModelConfig), files.settings(join(folder, "config.json"), BaseConfig)
    if other := sorted((transformer.processing_kwargs or {}).keys() - {"chat_template"}):
        raise InputError(f"the model sets processing_kwargs for {other[0]!r}; only those for chat_template are read")
    if is_listed:
        purpose = _purpose(modules[1:], model)
        _check_task(modules, transformer, purpose)
    else:
        purpose = Purpose.TOKENS if "HF_ColBERT" in (network.architectures or ()) else Purpose.NONE
    return Layout(purpose, folder, modules[1:], is_listed, model, transformer, network)


def encoder_folder(files: Files) -> str:
    return next((module.path for module in _modules(files)), "")


def module_files(files: Files) -> list[str]:
    layout = read_layout(files)
    beside = [join(layout.folder, name) for name in (*_TRANSFORMER_CONFIGS, CHAT_TEMPLATE)]
    names = ["modules.json", MODEL_CONFIG, *beside]
    if layout.purpose is Purpose.TOKENS and not layout.is_listed:
        names.append(STANFORD_METADATA)
    for module in layout.modules:
        names.append(module.config)
        if module.kind in ("Dense", "LayerNorm"):
            names += weight_files(files, module.path)
    return list(filter(files.has, names))


def _modules(files: Files) -> list[Module]:
    if not files.has("modules.json"):
        return []
    modules = files.settings("modules.json", RootModel[list[Module]]).root
    for module in modules:
        if not module.type.startswith("sentence_transformers.") and module.type != _PYLATE_DENSE:
            raise InputError(f"the module {module.type} is code of the model's own, which ragtune never runs")
    if modules and modules[0].kind not in ("Transformer", "MLMTransformer"):
        raise _misplaced(modules[0], 0, "a Transformer comes first")
    return modules


def _purpose(modules: list[Module], model: ModelConfig) -> Purpose:
    """`modules` are those after the network."""
    if model.model_type in ("ColBERT", "MultiVectorEncoder") or any(one.type == _PYLATE_DENSE for one in modules):
        purpose, first = Purpose.TOKENS, 0
    elif not modules:
        return Purpose.NONE
    elif modules[0].kind in _SECOND_MODULES:
        purpose, first = _SECOND_MODULES[modules[0].kind], 1
    else:
        raise _misplaced(modules[0], 1, f"after the Transformer comes one of {', '.join(_SECOND_MODULES)}")
    allowed = _LATER_MODULES.get(purpose, ())
    for place, module in enumerate(modules[first:], first + 1):
        if module.kind not in allowed:
            raise _misplaced(module, place, f"a model that gives {purpose.value} has {', '.join(allowed) or 'none'}")
    return purpose


def _check_task(modules: list[Module], transformer: TransformerConfig, purpose: Purpose) -> None:
    if purpose is Purpose.NONE or not modules:
        return
    task = transformer.transformer_task or ("fill-mask" if modules[0].kind == "MLMTransformer" else _PLAIN_TASK)
    if task != (needed := _TASKS.get(purpose, _PLAIN_TASK)):
        raise InputError(f"a model that gives {purpose.value} must have the transformer_task {needed!r}, not {task!r}")


def _misplaced(module: Module, place: int, rule: str) -> InputError:
    return InputError(f"the sentence-transformers module {module.kind} is not supported at place {place}: {rule}")
