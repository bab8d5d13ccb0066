"""A whole bundle as one of sentence-transformers' modules: it tokenises, encodes and pools or scores."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sentence_transformers.base.modules import InputModule
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from ragtune import files
from ragtune.errors import InputError
from ragtune.integrations.sentence_transformers.tokenizer import transformers_tokenizer
from ragtune.runtime import autograd
from ragtune.runtime.arrays import Array
from ragtune.runtime.loading import load_model
from ragtune.runtime.model import Model
from ragtune.runtime.model_bundle import ModelManifest
from ragtune.runtime.text import Tokens
from ragtune.runtime.text_arguments import check_count, checked_pairs, checked_text, checked_texts_or_pairs
from ragtune.runtime.text_methods import TEXTS_AT_ONCE
from ragtune.runtime.text_settings import Side, Text

BUNDLE_FILE = "model.ragtune"
_SIDES: dict[str | None, Side] = {"query": "query", "document": "document"}
_TOKEN_OUTPUTS = ("token_embeddings", "last_hidden_state")


def text_of(manifest: ModelManifest) -> Text:
    """Raises an InputError for a model that sentence-transformers' classes cannot stand for."""
    text = manifest.text
    if text is None:
        raise InputError(
            "sentence-transformers needs a model that came with a tokenizer: use ragtune.load for this one"
        )
    if not (text.score or text.sparse or text.embedding) or text.tokens or text.tagging:
        raise InputError(
            f"this model gives a result for each token, not for each text: use ragtune.load, and its {text.method}()"
        )
    return text


class BundleModule(InputModule):  # type: ignore[misc]
    """`preprocess` and `forward` work on padded batches, as other modules do. `run` skips the padding."""

    config_file_name = "ragtune_config.json"
    config_keys: ClassVar[list[str]] = ["max_seq_length"]

    def __init__(self, model: Model, max_seq_length: int | None = None) -> None:
        super().__init__()
        self.model, self.text = model, text_of(model.manifest)
        self.max_seq_length = self.text.max_length if max_seq_length is None else max_seq_length

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A model's pickle holds only its bundle."""
        super().__setstate__(state)
        self.max_seq_length = self._max_length

    @property
    def max_seq_length(self) -> int:
        return self._max_length

    @max_seq_length.setter
    def max_seq_length(self, length: int) -> None:
        if length is None:
            raise InputError("max_seq_length must be a whole number from 1, not None")
        if length != self.text.max_length:
            check_count("max_seq_length", length, self.model.steps.max_length)
        model = copy.copy(self.model)
        model.codec = model.codec.changed(max_length=int(length))
        self.model, self._max_length, self._tokenizer = model, int(length), None

    @property
    def tokenizer(self) -> Any:
        """For counting and splitting text. The model has its own, which no change to this one reaches."""
        if self._tokenizer is None:
            self._tokenizer = transformers_tokenizer(
                self.model.codec.tokenizer_json, self._max_length, self.model.inputs
            )
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        raise InputError("a bundle's tokenizer cannot be replaced: change the original model, and tune that")

    @property
    def processor(self) -> Any:
        return self.tokenizer

    def get_embedding_dimension(self) -> int:
        """For a model that scores, its number of labels."""
        return self.model.steps.width_of(self.text.main_output)

    def run(self, inputs: Sequence[Any], prompt: str | None, show_progress_bar: bool, **options: Any) -> Array:
        """The main output's row for each input. Nothing is padded, so small batches would only leave threads idle."""
        starts: Any = range(0, len(inputs), TEXTS_AT_ONCE)
        entries, rows = self._entries(inputs), []
        for start in tqdm(starts, desc="Batches") if show_progress_bar else starts:
            tokens = self._tokens(entries[start : start + TEXTS_AT_ONCE], prompt, **options)
            rows.append(self.model(**tokens, output=self.text.main_output))
        return rows[0] if len(rows) == 1 else np.concatenate(rows)

    def preprocess(self, inputs: Sequence[Any], prompt: str | None = None, **options: Any) -> dict[str, Any]:
        tokens = self._tokens(self._entries(inputs), prompt, **options)
        lengths = torch.from_numpy(np.diff(tokens.pop("offsets")))
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        fillers = {"input_ids": self.tokenizer.pad_token_id or 0}
        padded = {name: _padded(torch.from_numpy(row), mask, fillers.get(name, 0)) for name, row in tokens.items()}
        return padded | {"attention_mask": mask.long()}

    def forward(self, features: Mapping[str, Any], **options: Any) -> dict[str, Any]:
        mask = features["attention_mask"].bool()
        arguments = {name: features[name][mask] for name in self.model.inputs if name in features}
        arguments["offsets"] = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
        wanted = [self.text.main_output]
        if self.text.method == "embed":
            wanted += [name for name in _TOKEN_OUTPUTS if name in self.model.outputs][:1]
        # The original's results would depend on its parameters, so `backward` through these must not pass in silence.
        parameters = [torch.empty(0, requires_grad=True)]
        main, *by_token = autograd.call(lambda: self.model(**arguments, output=wanted), parameters)
        found = {"scores" if self.text.score else "sentence_embedding": main}
        if by_token:
            found["token_embeddings"] = _padded(by_token[0], mask, 0)
        return {**features, **found}

    def save(self, output_path: str, *args: Any, **options: Any) -> None:
        files.write_bytes(os.path.join(output_path, BUNDLE_FILE), self.model.read_bundle())
        self.save_config(output_path)

    @classmethod
    def load(
        cls, model_name_or_path: str, subfolder: str = "", model_kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> Self:
        place = {
            name: options[name] for name in ("token", "cache_folder", "revision", "local_files_only") if name in options
        }
        path = cls.load_file_path(model_name_or_path, BUNDLE_FILE, subfolder, **place)
        if path is None:
            raise InputError(f"{model_name_or_path} has no {BUNDLE_FILE}")
        return cls(load_model(path, **model_kwargs or {}), **cls.load_config(model_name_or_path, subfolder, **place))

    def check_device(self, device: Any) -> None:
        """Tensors come and go in the CPU's memory, wherever the bundle runs."""
        name, own = str(device), self.model.device
        kind, _, index = name.partition(":")
        own_kind, _, own_index = own.partition(":")
        if kind != torch.device("cpu").type and (kind != own_kind or index not in ("", own_index or "0")):
            raise InputError(
                f"this model was loaded on {own}, and cannot move to {name}: "
                "tune it for that device, and give load the device"
            )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """It has no tensor to convert, so `half()` and its like would otherwise do nothing, in silence."""
        converted = fn(torch.empty(0, dtype=torch.float32, device="cpu"))
        self.check_device(converted.device)
        if converted.dtype != torch.float32:
            raise InputError(f"a bundle cannot become {converted.dtype}: choose its --precision when you tune it")
        return self

    def _entries(self, inputs: Sequence[Any]) -> list[tuple[str, ...]]:
        return checked_pairs(inputs) if self.text.score else checked_texts_or_pairs(inputs)

    def _tokens(
        self, entries: Sequence[tuple[str, ...]], prompt: str | None, task: str | None = None, **unknown: Any
    ) -> Tokens:
        if refused := [name for name, value in unknown.items() if value]:
            raise InputError(f"a bundle does not take {', '.join(refused)}")
        text, prompt = self.text, checked_text(prompt or "", "prompt")
        if prompt and prompt != text.prompt:
            text.prompt_for(prompt, None)
        if task in _SIDES:
            text.require_complete("the prompts for queries and documents")
        return self.model.arguments_for(self.model.codec.encode(entries, prompt, _SIDES.get(task)))


def _padded(rows: torch.Tensor, mask: torch.Tensor, filler: int) -> torch.Tensor:
    padded = rows.new_full((*mask.shape, *rows.shape[1:]), filler)
    padded[mask] = rows
    return padded
