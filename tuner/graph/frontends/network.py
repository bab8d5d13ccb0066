"""A Hugging Face folder's network: its family, its settings and its weights."""

from __future__ import annotations

from typing import Any

from ragtune.runtime.arrays import Array
from tuner.graph.architectures import FAMILIES
from tuner.graph.architectures.base import Network
from tuner.graph.builder import Builder
from tuner.graph.frontends.config import read_config
from tuner.graph.frontends.files import Files
from tuner.graph.frontends.weights import Checkpoint


class _Watched(Checkpoint):
    """It knows which of its tensors nothing has read."""

    def __init__(self, files: Files, folder: str, prefix: str) -> None:
        super().__init__(files, folder, prefix)
        self._unread = set(self._stored)

    def get(self, name: str, *shape: int | None) -> Array:
        self._unread.discard(name)
        return super().get(name, *shape)

    def unread(self) -> list[str]:
        return sorted(self._unread)


def open_network(builder: Builder, files: Files, folder: str) -> Network[Any]:
    config = read_config(files, folder)
    return FAMILIES[config.model_type](builder, config, _Watched(files, folder, config.prefix))
