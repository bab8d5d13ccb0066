"""PyTorch cannot see into a call. Whatever it records around one is kept right here, or refused.

Nothing here imports PyTorch: a program that has not done so has no tensors.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from ragtune.errors import InputError, RagtuneError
from ragtune.runtime.arrays import is_torch

NO_GRADIENT = "ragtune is for inference, and has no gradient: detach the call's inputs or its result"
_NUMPY_ONLY = frozenset([np.ndarray])
_requires_grad = operator.attrgetter("requires_grad")


def may_record(inputs: Collection[Any]) -> bool:
    """False if PyTorch records nothing of a call on these. It is a quick test, for the smallest kernels' sake."""
    if "torch" not in sys.modules:
        return False
    if _under_compile():
        return True
    return not _NUMPY_ONLY.issuperset(map(type, inputs)) and bool(tracked_inputs(inputs))


def call(run: Callable[[], Any], inputs: Iterable[Any], out: Any = None) -> Any:
    """`run()`, which gives one result or several. `backward` through one raises if an input requires grad."""
    if "torch" not in sys.modules:
        return run()
    return (_outside_graphs() if _under_compile() else _watched)(run, inputs, out)


def _under_compile() -> bool:
    """Whether `torch.compile` is tracing this frame, or waits to trace the next. An older PyTorch cannot say no."""
    if "torch._dynamo" not in sys.modules:
        return False
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling():
        return True
    frame_hook = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", None)
    return frame_hook is None or frame_hook() is not None


@functools.cache
def _outside_graphs() -> Any:
    """`torch.compile` would otherwise put its own arrays in place of NumPy's, whose addresses we pass on."""
    return sys.modules["torch"].compiler.disable(_watched)


def _watched(run: Callable[[], Any], inputs: Iterable[Any], out: Any) -> Any:
    outs = out if isinstance(out, tuple) else (out,)
    tracked, result = tracked_inputs(inputs, outs), run()
    for each in filter(is_torch, outs):  # An earlier operation may have saved what was there, for its own gradient.
        sys.modules["torch"].autograd.graph.increment_version(each)
    if not tracked:
        return result

    def guarded(each: Any) -> Any:
        return _without_gradient().apply(each, *tracked) if is_torch(each) else each

    return type(result)(map(guarded, result)) if type(result) in (list, tuple) else guarded(result)


def tracked_inputs(values: Iterable[Any], outs: Sequence[Any] = ()) -> list[Any]:
    """The tensors whose gradients would pass through a call. Raises if it would be recorded wrongly."""
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return []
    tensors = _tensors((*values, *outs), torch.Tensor)
    if not tensors:
        return []
    if torch._C._is_tracing() or (torch._C._len_torch_dispatch_stack() and _makes_a_graph(torch)):
        raise InputError(
            "a ragtune call cannot be traced: the trace would hold this result as a constant. "
            "Use ragtune.integrations.torch.as_module"
        )
    refuse_tangents(torch.autograd.forward_ad, tensors)
    tracked = list(filter(_requires_grad, tensors))
    if not tracked or not torch.is_grad_enabled():
        return []
    for out in filter(is_torch, outs):
        if out.requires_grad and (out if out._base is None else out._base).is_leaf:
            raise InputError("out is a leaf tensor that requires grad, or a view of one: call under torch.no_grad()")
    return tracked


def refuse_tangents(forward_ad: Any, tensors: Iterable[Any]) -> None:
    """Dropping one would give a derivative of 0."""
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        raise InputError("a ragtune call has no derivative: give it a dual tensor's primal")


def _tensors(values: Iterable[Any], kind: type) -> list[Any]:
    """A model's input may be a tuple of tensors. A list of numbers is not looked through."""
    found = []
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif isinstance(value, (tuple, list)) and value and not isinstance(value[0], int):
            found += _tensors(value, kind)
    return found


def _makes_a_graph(torch: Any) -> bool:
    """As under `make_fx` and `torch.export`."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


@functools.cache
def _without_gradient() -> Any:
    def forward(context: Any, result: Any, *inputs: Any) -> Any:
        context.mark_dirty(result)
        return result

    def backward(context: Any, gradient: Any) -> NoReturn:
        raise RagtuneError(NO_GRADIENT)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Ragtune", (sys.modules["torch"].autograd.Function,), methods)
