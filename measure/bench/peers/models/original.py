"""What every library is given: the model, and a batch in padded form."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from measure.bench.layouts import Piece
from ragtune.errors import RagtuneError
from ragtune.runtime.arrays import Array

LAYOUTS = ("loop", "sorted", "padded")
_SCRATCH = tempfile.TemporaryDirectory(prefix="ragtune-")


class Unsupported(RagtuneError):
    """A library cannot run this kind of model, or not on this CPU."""


@dataclass(frozen=True)
class Original:
    source: str
    """An .onnx file, or a Hugging Face name or folder."""
    threads: int = 1
    cache: Path = Path(_SCRATCH.name)
    """Where converted and quantised forms are kept."""
    samples: Sequence[Piece] = field(default=(), compare=False)
    """For a library whose int8 is calibrated."""

    def converted(self, form: str, write: Callable[[Path], object]) -> Path:
        """A folder that `write` fills, unless the cache has it. One that was cut short is never found."""
        folder = self.cache / f"{Path(self.source).stem}-{hashlib.sha256(self.source.encode()).hexdigest()[:8]}-{form}"
        if not folder.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.cache) as scratch:
                (unfinished := Path(scratch, form)).mkdir()
                write(unfinished)
                unfinished.rename(folder)
        return folder


def feeds(piece: Piece, types: Mapping[str, Any]) -> dict[str, Array]:
    """The padded inputs that a model declares, by name, with a mask where it takes one."""
    mask = np.arange(piece.lengths.max()) < piece.lengths[:, None]
    made = {name: mask if "mask" in name else np.zeros_like(mask) for name in types}
    return {name: np.ascontiguousarray(piece.arrays.get(name, made[name]), kind) for name, kind in types.items()}
