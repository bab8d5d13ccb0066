"""The custom operators. One, `ragtune::call`, serves every kernel and model."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ragtune.errors import InputError, RagtuneError
from ragtune.integrations.torch.handles import callee_of
from ragtune.integrations.torch.interface import Interface
from ragtune.runtime.arrays import like
from ragtune.runtime.autograd import NO_GRADIENT

NO_SLOT = -1
"""For a tensor that was bound while it required grad. It is passed only so that autograd sees the call depend on it."""
_NUMBERS = (torch.float64, torch.int64, torch.bool)


def run(
    handle: torch.Tensor,
    tensors: Sequence[torch.Tensor],
    slots: Sequence[int],
    sizes: Sequence[int],
    outputs: Sequence[int],
    result_types: str,
) -> list[torch.Tensor]:
    """`slots` says which argument each tensor is, and `outputs` which results are wanted."""
    callee = callee_of(handle)
    interface = callee.interface
    arguments = _by_name(interface, tensors, slots)
    arguments.update(zip(interface.sizes, sizes, strict=True))
    if interface.selects_output:
        arguments["output"] = [interface.results[number].name for number in outputs]
    found = callee.target(**arguments)
    results: list[torch.Tensor] = []
    for each in found if isinstance(found, tuple) else (found,):
        result = like(handle, each) if isinstance(each, np.ndarray) else each
        # An operator's results must not share memory, and an empty one must have the strides that its fake has.
        if not result.numel():
            result = result.new_empty(result.shape)
        elif any(result.data_ptr() == other.data_ptr() for other in results):
            result = result.clone()
        results.append(result)
    return results


def _by_name(interface: Interface, tensors: Sequence[torch.Tensor], slots: Sequence[int]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    names = interface.names
    for slot, tensor in zip(slots, tensors, strict=True):
        if slot == NO_SLOT:
            continue
        name = names[slot]
        if name in arguments:  # Each nested tensor brings its offsets.
            if tensor is not arguments[name] and not torch.equal(tensor, arguments[name].to(tensor.device)):
                packed = ", ".join(each for each, offsets in interface.packed if offsets == name)
                raise InputError(f"{packed} must have one set of {name}, but the nested tensors or {name}= differ")
        elif name in interface.scalars and not tensor.ndim and tensor.is_cpu and tensor.dtype in _NUMBERS:
            arguments[name] = tensor.item()
        else:
            arguments[name] = tensor.contiguous()
    return arguments


def _fake_call(
    handle: torch.Tensor,
    tensors: Sequence[torch.Tensor],
    slots: Sequence[int],
    sizes: Sequence[int],
    outputs: Sequence[int],
    result_types: str,
) -> list[torch.Tensor]:
    given = dict(reversed(list(zip(slots, tensors, strict=True))))
    stated = json.loads(result_types)

    def extent(rule: Any) -> Any:
        """A tensor of the wrong rank gets any extent: the real call says what is wrong with it."""
        match rule:
            case ["axis", slot, axis]:
                return given[slot].shape[axis] if axis < given[slot].ndim else 0
            case ["elements", slot]:
                return given[slot].numel()
            case ["segments", slot]:
                count = given[slot].numel()
                # PyTorch would guard on `count - 1` not being 1, and an exported program cannot be compiled again.
                if stated["exported"] and isinstance(count, torch.SymInt):
                    return extent(["data"])
                return torch.sym_max(count - 1, 0)
            case ["size", number]:
                return sizes[number]
            case ["data"]:
                return torch.library.get_ctx().new_dynamic_size()
        return rule

    on_devices = (each for slot, each in given.items() if slot != NO_SLOT and not each.is_cpu)
    example, wanted = next(on_devices, handle), [stated["types"][number] for number in outputs]
    return [example.new_empty(list(map(extent, shape)), dtype=getattr(torch, dtype)) for dtype, shape in wanted]


def _no_gradient(
    gradients: Sequence[torch.Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    raise RagtuneError(NO_GRADIENT)


def _fake_no_gradient(
    gradients: Sequence[torch.Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def _keep_types(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.types = [(each.shape, each.dtype, each.device) if each.requires_grad else None for each in inputs[1]]
    # PyTorch takes an empty list for one of tensors, and wants the same back.
    ctx.others = [[] if each == [] else None for each in inputs[2:]]


def _backward(ctx: Any, gradients: list[torch.Tensor | None]) -> tuple[Any, ...]:
    """`torch.compile` traces this even where nobody asks for a gradient, so an operator raises when it is run."""
    given = [each for each in gradients if each is not None]
    return None, [each and no_gradient(given, *each) for each in ctx.types], *ctx.others


call = torch.library.custom_op("ragtune::call", run, mutates_args=())
call.register_fake(_fake_call)
call.register_autograd(_backward, setup_context=_keep_types)
no_gradient = torch.library.custom_op("ragtune::no_gradient", _no_gradient, mutates_args=())
no_gradient.register_fake(_fake_no_gradient)
