"""The families of Hugging Face models, each written straight over packed tokens."""

from __future__ import annotations

from typing import Any

from tuner.graph.architectures import bert
from tuner.graph.architectures.base import Network

FAMILIES: dict[str, type[Network[Any]]] = {
    **dict.fromkeys(bert.VARIANTS, bert.Bert),
}
"""By config.json's `model_type`."""
