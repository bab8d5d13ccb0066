"""What a front end gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ragtune.runtime.text_settings import Text
from tuner.graph.ir import Graph


@dataclass(frozen=True)
class Imported:
    graph: Graph
    """Packed if it came from safetensors, and still padded if it came from ONNX."""
    text: Text | None = None
    tokenizer: bytes | None = None
    """Both are None for a model that came without a tokenizer, or that has no output that answers a text."""
    padded_length: int | None = None
    """The one length that an ONNX file takes, if it was exported so."""
    masked_ids: Mapping[str, int] = field(default_factory=dict)
    """For an input from which an ONNX file makes its own mask, the id that marks padding."""
