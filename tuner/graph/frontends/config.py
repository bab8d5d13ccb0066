"""A Hugging Face model's config.json."""

from __future__ import annotations

from ragtune.errors import InputError
from tuner.graph.architectures import FAMILIES
from tuner.graph.architectures.config import BaseConfig, NetworkConfig
from tuner.graph.frontends.files import Files, join


def read_config(files: Files, folder: str) -> NetworkConfig:
    name = join(folder, "config.json")
    if not files.has(name):
        raise InputError(f"the model has no {name}")
    base = files.settings(name, BaseConfig)
    if base.model_type not in FAMILIES:
        code = (
            " It brings code of its own (config.json has auto_map), which ragtune never runs." if base.auto_map else ""
        )
        raise InputError(
            f"the model type {base.model_type!r} is not supported; the types are {', '.join(FAMILIES)}.{code} "
            "Another encoder may work as an ONNX export"
        )
    config = files.settings(name, FAMILIES[base.model_type].config_class)
    config.require(quantization_config=None, per_layer_config=None)
    config.check()
    return config
