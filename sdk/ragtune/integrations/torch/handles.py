"""A graph holds only tensors and plain values, so a small tensor, the handle, says which kernel or model to run.

A handle is a serial number and a fingerprint of the content. The number finds the very object in the process that made
the handle. In another, such as one that has loaded an exported program, the fingerprint finds an equal one.
"""

from __future__ import annotations

import functools
import hashlib
import io
import json
import pickle
import secrets
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ragtune.errors import InputError
from ragtune.integrations.torch.interface import Interface
from ragtune.runtime.kernel import Kernel
from ragtune.runtime.model import Model
from ragtune.runtime.tensor_file import bytes_of

_FINGERPRINT_BYTES = 16


@dataclass(frozen=True, eq=False)
class Callee:
    target: Kernel | Model
    interface: Interface
    fingerprint: list[int]
    has_views: bool
    """Whether it reads arrays that may change, and that its fingerprint therefore leaves out."""


_LIVE: weakref.WeakValueDictionary[int, Callee] = weakref.WeakValueDictionary()


class _Owner(np.ndarray[Any, Any]):
    """A handle's memory. Through it the callee lives for as long as any module or exported program has the handle."""

    callee: Callee


def new_handle(target: Kernel | Model, interface: Interface) -> torch.Tensor:
    content, views = _content(target)
    serial, callee = secrets.randbits(63), Callee(target, interface, _fingerprint(content), bool(views))
    memory = np.array([serial, *callee.fingerprint], np.int64).view(_Owner)
    memory.callee = _LIVE[serial] = callee
    with torch.inference_mode(False):
        return torch.from_numpy(memory)


def callee_of(handle: torch.Tensor) -> Callee:
    serial, *fingerprint = handle.tolist()
    if callee := _LIVE.get(serial):
        return callee
    live = (reference() for reference in _LIVE.valuerefs())
    equal = {id(each.target): each for each in live if each and each.fingerprint == fingerprint}
    if not equal:
        raise InputError(
            "this graph calls a ragtune kernel or model that is not loaded here: call as_module on the same bundle, "
            "with the same arguments bound, and keep that module"
        )
    callee, *others = equal.values()
    if others and callee.has_views:
        raise InputError(
            f"this graph's kernel reads arrays through bind_view, and {len(equal)} modules here could be it: keep one"
        )
    return callee


@functools.singledispatch
def _content(kernel: Any) -> tuple[Any, list[str]]:
    """All that decides its results, and the names of the arguments that it only views."""
    operator, snapshot = json.dumps(kernel.manifest.operator.canonical(), sort_keys=True), kernel.snapshot()
    return (operator, snapshot.scales, snapshot.shapes, snapshot.arrays, snapshot.packed), list(snapshot.views)


@_content.register
def _model_content(model: Model) -> tuple[Any, list[str]]:
    kernels = [kernel.operator.canonical() for kernel in model.manifest.kernels]
    return json.dumps([model.manifest.digests, kernels], sort_keys=True), []


class _DigestingPickler(pickle.Pickler):
    """Equal values give equal bytes, with each array as its digest."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return f"{value.dtype} {value.shape} {hashlib.sha256(bytes_of(value).data).hexdigest()}"
        return None


def _fingerprint(content: Any) -> list[int]:
    file = io.BytesIO()
    pickler = _DigestingPickler(file, protocol=5)
    pickler.fast = True  # Without a memo, it does not matter which objects are shared.
    pickler.dump(content)
    words: list[int] = np.frombuffer(hashlib.sha256(file.getvalue()).digest()[:_FINGERPRINT_BYTES], np.int64).tolist()
    return words
