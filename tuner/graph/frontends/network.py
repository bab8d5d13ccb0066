"""A Hugging Face folder's network: its family, its settings and its weights."""

from __future__ import annotations

from typing import Any

from tuner.graph.architectures import FAMILIES
from tuner.graph.architectures.base import Network
from tuner.graph.builder import Builder
from tuner.graph.frontends.config import read_config
from tuner.graph.frontends.files import Files
from tuner.graph.frontends.weights import Checkpoint


def open_network(builder: Builder, files: Files, folder: str) -> Network[Any]:
    config = read_config(files, folder)
    return FAMILIES[config.model_type](builder, config, Checkpoint(files, folder, config.prefix))
