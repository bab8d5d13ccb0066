"""The libraries that run an original model, each set up as its own guide advises."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from measure.bench.peers.engine import Engine
from measure.bench.peers.models import ctranslate, onnx_runtime, open_vino, pytorch
from measure.bench.peers.models.original import Original, Unsupported
from ragtune.errors import InputError

_PRECISIONS = ("float32", "bfloat16", "int8")


@dataclass(frozen=True)
class Library:
    packages: tuple[str, ...]
    """What it needs. The first is the library itself."""
    reads_onnx: bool
    precision: str
    make: Callable[[Original, str], Engine]


LIBRARIES = {
    "pytorch": Library(("torch", "transformers"), False, "float32", pytorch.engine),
    "onnxruntime": Library(("onnxruntime",), True, "float32", onnx_runtime.engine),
    "onnxruntime_int8": Library(("onnxruntime",), True, "int8", onnx_runtime.engine),
    "openvino": Library(("openvino",), True, "float32", open_vino.engine),
    "openvino_bfloat16": Library(("openvino",), True, "bfloat16", open_vino.engine),
    "openvino_int8": Library(("openvino", "nncf"), True, "int8", open_vino.engine),
    "ctranslate2": Library(("ctranslate2", "torch", "transformers"), False, "float32", ctranslate.engine),
    "ctranslate2_int8": Library(("ctranslate2", "torch", "transformers"), False, "int8", ctranslate.engine),
}


def is_permitted(library: str, precision: str) -> bool:
    """Whether a library computes in this precision or a higher one."""
    return _PRECISIONS.index(LIBRARIES[library].precision) <= _PRECISIONS.index(precision)


def libraries_for(source: str, precision: str) -> Iterator[str]:
    """The installed ones that read an .onnx file, or else a Hugging Face name or folder."""
    is_onnx = source.lower().endswith(".onnx")
    if is_onnx and not Path(source).is_file():
        raise InputError(f"there is no file {source}")
    for name, library in LIBRARIES.items():
        if library.reads_onnx == is_onnx and is_permitted(name, precision) and is_installed(name):
            yield name


def is_installed(library: str) -> bool:
    return all(importlib.util.find_spec(package) for package in LIBRARIES[library].packages)


@functools.cache
def engine(library: str, original: Original) -> Engine:
    """Raises Unsupported if this library cannot run this kind of model, or not on this CPU."""
    try:
        return LIBRARIES[library].make(original, LIBRARIES[library].precision)
    except Unsupported:
        raise
    except Exception as error:  # Each library has its own ways to say that it cannot read a model.
        raise InputError(f"{library} cannot load {original.source}: {str(error).strip()[:300]}") from None
