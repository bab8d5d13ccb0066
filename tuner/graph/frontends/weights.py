"""Weights, read from safetensors and from nothing else."""

from __future__ import annotations

import re

import numpy as np
from pydantic import BaseModel

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from ragtune.runtime.tensor_file import TensorFile
from tuner.graph.frontends.files import Files, join

PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")


class _Index(BaseModel):
    weight_map: dict[str, str]


def has_weights(files: Files, folder: str) -> bool:
    return files.has(join(folder, _WHOLE)) or files.has(join(folder, _INDEX))


def weight_files(files: Files, folder: str) -> list[str]:
    if files.has(join(folder, _WHOLE)):
        return [join(folder, _WHOLE)]
    if not files.has(index := join(folder, _INDEX)):
        raise missing(files, folder)
    shards = sorted(set(files.settings(index, _Index).weight_map.values()))
    if other := [name for name in shards if not name.endswith(".safetensors")]:
        raise InputError(f"the model's {index} names {other[0]!r}, which is not a safetensors file")
    return [index, *(join(folder, name) for name in shards)]


def pickled(name: str) -> InputError:
    return InputError(
        f"{name} is a pickle, which can run code when it is read, so ragtune never reads one; "
        "save the model as safetensors (save_pretrained does), or export it to ONNX"
    )


def missing(files: Files, folder: str) -> InputError:
    candidates = [join(folder, "pytorch_model.bin"), *files.listing()]
    if found := [name for name in candidates if name.endswith((*PICKLES, "/data.pkl")) and files.has(name)]:
        return pickled(found[0])
    return InputError(f"the model has neither {join(folder, _WHOLE)} nor an ONNX file")


class Checkpoint:
    """Tensors by name. A checkpoint of a model with a head has `prefix` before the encoder's names."""

    def __init__(self, files: Files, folder: str, prefix: str = "") -> None:
        self._stored: dict[str, tuple[TensorFile, str]] = {}
        for name in weight_files(files, folder):
            if name.endswith(".json"):
                continue
            content = files.map(name)
            try:
                tensors = TensorFile(content)
            except (ValueError, RecursionError) as error:
                raise InputError(f"the model's {name} is damaged: {str(error).splitlines()[0]}") from None
            for stored in tensors.entries:
                key = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", stored))  # As old checkpoints have it.
                self._stored[key.removeprefix(f"{prefix}.")] = tensors, stored
        self._unread = set(self._stored)

    def unread(self) -> list[str]:
        return sorted(self._unread)

    def has(self, name: str) -> bool:
        return name in self._stored

    def get(self, name: str, *shape: int | None) -> Array:
        """In float32, but a matrix of 16 bits stays so. None in `shape` stands for any size."""
        if name not in self._stored:
            raise InputError(f"the model's weights lack {name}")
        tensors, stored = self._stored[name]
        self._unread.discard(name)
        if (dtype := tensors.entries[stored].dtype) not in _FLOATS:
            raise InputError(f"the weight {name} is {dtype}; quantised checkpoints are not supported")
        values = tensors[stored]
        found = values.shape
        if len(found) != len(shape) or any(size not in (None, own) for size, own in zip(shape, found, strict=True)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise InputError(f"the weight {name} has shape {list(found)}, but the configuration asks for [{wanted}]")
        if values.ndim < 2 or values.itemsize > 2:
            values = values.astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise InputError(f"the weight {name} holds NaN or infinity")
        return values
