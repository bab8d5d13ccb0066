"""sentence-transformers' own classes, with their loop over padded batches replaced by one packed call.

The library itself handles arguments and results. That takes 0.2 ms a call, which shows beside one short text, so a
small call with no special options goes straight to the model's `embed` or `score`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder

from ragtune.errors import InputError
from ragtune.integrations.sentence_transformers.module import BundleModule
from ragtune.runtime.text_answers import normalized

_DEFAULT_WORKERS = 4
"""As in the library, on a machine with no GPU."""
_SMALL_CALL = 32
_USUAL_OPTIONS = {"batch_size": _SMALL_CALL, "show_progress_bar": False, "convert_to_numpy": True}
_ACTIVATIONS = {"sigmoid": torch.nn.Sigmoid, "none": torch.nn.Identity}


class _OnBundle(torch.nn.Sequential):  # type: ignore[misc]
    """What the three classes share."""

    _module_classes: ClassVar = {f"{BundleModule.__module__}.{BundleModule.__name__}": BundleModule}
    """With this, a saved folder loads without `trust_remote_code`."""

    @property
    def bundle_module(self) -> BundleModule:
        module: BundleModule = next(iter(self._modules.values()))
        return module

    def to(self, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device", args[0] if args else None)
        if isinstance(device, str | torch.device):
            self.bundle_module.check_device(device)
        return super().to(*args, **kwargs)

    def cuda(self, device: Any = None) -> Any:
        if device is None:
            return self.to("cuda")
        return self.to(f"cuda:{device}" if isinstance(device, int) else device)

    def start_multi_process_pool(self, target_devices: Sequence[str] | None = None) -> Any:
        """The library would start a worker for each GPU of the machine, whatever the bundle runs on."""
        for device in target_devices or ():
            self.bundle_module.check_device(device)
        return super().start_multi_process_pool(target_devices or ["cpu"] * _DEFAULT_WORKERS)

    def fit(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError("a bundle is for inference, and cannot be trained: train the original model, and tune that")

    old_fit = fit

    def _resolve_inference_device(self, device: Any) -> Any:
        if device is not None:
            self.bundle_module.check_device(device)
        return super()._resolve_inference_device(None)

    def _runs_alone(self, inputs: Sequence[Any], device: Any) -> bool:
        """Whether no added module and no hook needs the padded batches."""
        module = self.bundle_module
        if device is not None:
            module.check_device(device)
        hooked = self._forward_hooks or self._forward_pre_hooks or module._forward_hooks or module._forward_pre_hooks
        return len(inputs) > 0 and len(self._modules) == 1 and not hooked

    def _is_small_and_plain(self, inputs: Any, options: Mapping[str, Any]) -> bool:
        """Whether a call of this list needs nothing that the model's own method lacks."""
        for name, value in options.items():
            if name not in _USUAL_OPTIONS or value != _USUAL_OPTIONS[name]:
                return False
        prompt = "" if self.default_prompt_name is None else self.prompts.get(self.default_prompt_name)
        is_small = type(inputs) is list and len(inputs) <= _SMALL_CALL
        return is_small and prompt == self.bundle_module.text.prompt and self._runs_alone(inputs, None)


class RagtuneSentenceTransformer(_OnBundle, SentenceTransformer):  # type: ignore[misc]
    @functools.wraps(SentenceTransformer.encode)
    def encode(self, *args: Any, **options: Any) -> Any:
        if len(args) == 1 and self.truncate_dim is None:
            texts, others = [args[0]] if type(args[0]) is str else args[0], options.copy()
            normalize = bool(others.pop("normalize_embeddings", False))
            if self._is_small_and_plain(texts, others) and set(map(type, texts)) == {str}:
                return self.bundle_module.model.embed(args[0], normalize=normalize)
        return super().encode(*args, **options)

    def _inference(self, inputs: Sequence[Any], *, device: Any = None, **settings: Any) -> Any:
        if settings["output_value"] == "sentence_embedding" and self._runs_alone(inputs, device):
            return self._embed(inputs, **settings)
        return super()._inference(inputs, device=device, **settings)

    def _embed(
        self,
        inputs: Sequence[Any],
        *,
        truncate_dim: int | None,
        normalize_embeddings: bool,
        batch_size: int,
        output_value: str,
        save_to_cpu: bool,
        **options: Any,
    ) -> torch.Tensor:
        """In NumPy, since PyTorch's threads would go on spinning on the cores that the next call needs."""
        vectors = np.ascontiguousarray(self.bundle_module.run(inputs, **options)[:, :truncate_dim])
        return torch.from_numpy(normalized(vectors) if normalize_embeddings else vectors)

    def similarity(self, embeddings1: Any, embeddings2: Any) -> Any:
        self._require_similarity()
        return super().similarity(embeddings1, embeddings2)

    def similarity_pairwise(self, embeddings1: Any, embeddings2: Any) -> Any:
        self._require_similarity()
        return super().similarity_pairwise(embeddings1, embeddings2)

    def set_pooling_include_prompt(self, include_prompt: bool) -> None:
        if include_prompt != self.bundle_module.text.include_prompt:
            raise InputError("a bundle's pooling cannot change: change the original model, and tune that")

    def _require_similarity(self) -> None:
        if self._similarity_fn_name is None:
            self.bundle_module.text.require_complete("the similarity, which you may set as similarity_fn_name")


class RagtuneCrossEncoder(_OnBundle, CrossEncoder):  # type: ignore[misc]
    @property
    def num_labels(self) -> int:
        return self.bundle_module.get_embedding_dimension()

    @functools.wraps(CrossEncoder.predict)
    def predict(self, *args: Any, **options: Any) -> Any:
        module = self.bundle_module
        if len(args) == 1 and type(self.activation_fn) is _ACTIVATIONS[module.text.activation]:
            is_one = type(args[0]) in (list, tuple) and set(map(type, args[0])) == {str}
            pairs = [args[0]] if is_one else args[0]
            if self._is_small_and_plain(pairs, options):
                scores = module.model.score(pairs)
                return scores[0] if is_one else scores
        return super().predict(*args, **options)

    def _inference(self, inputs: Sequence[Any], *, device: Any = None, **settings: Any) -> Any:
        if self._runs_alone(inputs, device):
            return self._score(inputs, **settings)
        return super()._inference(inputs, device=device, **settings)

    def _score(
        self, inputs: Sequence[Any], *, activation_fn: Any, apply_softmax: bool, batch_size: int, **options: Any
    ) -> torch.Tensor:
        scores = torch.from_numpy(self.bundle_module.run(inputs, **options))
        if activation_fn is not None:
            scores = activation_fn(scores)
        if scores.shape[1:] == (1,):
            return scores[:, 0]
        return scores.softmax(1) if apply_softmax and scores.ndim > 1 else scores


class RagtuneSparseEncoder(_OnBundle, SparseEncoder):  # type: ignore[misc]
    """It keeps the library's batches: until it is made sparse, a text has a weight for every token there is."""
