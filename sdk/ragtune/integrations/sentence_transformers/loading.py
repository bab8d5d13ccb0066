"""Opening a bundle, or a folder that `save` wrote, as the class that its model came from."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from ragtune.integrations.sentence_transformers.encoders import (
    RagtuneCrossEncoder,
    RagtuneSentenceTransformer,
    RagtuneSparseEncoder,
)
from ragtune.integrations.sentence_transformers.module import BUNDLE_FILE, BundleModule, text_of
from ragtune.runtime.archive import Source
from ragtune.runtime.loading import load_model
from ragtune.runtime.model_bundle import read_model_manifest
from ragtune.runtime.text_settings import Text


def load(path: Source, threads: int | None = None, device: str = "cpu") -> Any:
    """A `SentenceTransformer`; for a model that scores, a `CrossEncoder`; for SPLADE, a `SparseEncoder`.

    `threads` and `device` are as for `ragtune.load`.
    """
    # With `local_files_only`, the model card asks the hub nothing.
    common = {"device": "cpu", "local_files_only": True}
    if isinstance(path, str | os.PathLike) and os.path.isdir(path):
        kind, _ = _kind(text_of(read_model_manifest(Path(path) / BUNDLE_FILE)))
        return kind(os.path.abspath(path), model_kwargs={"threads": threads, "device": device}, **common).eval()
    module = BundleModule(load_model(path, threads, device))
    kind, settings = _kind(module.text)
    return kind(modules=[module], **_prompts(module.text), **settings, **common).eval()


def _kind(text: Text) -> tuple[Any, dict[str, Any]]:
    """The class, and the settings that only it takes."""
    if text.score:
        activation = torch.nn.Sigmoid() if text.activation == "sigmoid" else torch.nn.Identity()
        return RagtuneCrossEncoder, {"activation_fn": activation}
    if text.sparse:
        return RagtuneSparseEncoder, {"similarity_fn_name": text.similarity, "max_active_dims": text.max_active_dims}
    return RagtuneSentenceTransformer, {"similarity_fn_name": text.similarity if text.is_complete else None}


def _prompts(text: Text) -> dict[str, Any]:
    """A bundle has its default prompt's text, and not its name."""
    if not text.prompt:
        return {"prompts": dict(text.prompts)}
    name = next((name for name, prompt in text.prompts.items() if prompt == text.prompt), "default")
    return {"prompts": text.prompts | {name: text.prompt}, "default_prompt_name": name}
