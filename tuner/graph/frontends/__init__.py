"""Front ends: from a model's files to a graph. They read data only, and load neither TVM nor PyTorch."""

from __future__ import annotations

from pathlib import Path

from tuner.graph.frontends.files import open_upload
from tuner.graph.frontends.huggingface import import_huggingface
from tuner.graph.frontends.imported import Imported
from tuner.graph.frontends.sources import find_onnx

__all__ = ["Imported", "import_model"]


def import_model(upload: Path) -> Imported:
    """`upload` is a zip of a model's folder, such as `gather_to` makes, or a bare ONNX file."""
    with open_upload(upload) as files:
        if (name := find_onnx(files)) is None:
            return import_huggingface(files)
        from tuner.graph.frontends.onnx_model import import_onnx

        return import_onnx(files, name)
