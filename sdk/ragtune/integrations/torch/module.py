"""The module, which turns a call's keyword arguments into the operator's. `torch.compile` traces all of this."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from typing import Any

import numpy as np
import torch

from ragtune.errors import InputError
from ragtune.integrations.torch.handles import new_handle
from ragtune.integrations.torch.interface import Interface, interface_of
from ragtune.integrations.torch.ops import NO_SLOT, run
from ragtune.runtime.arrays import like
from ragtune.runtime.autograd import refuse_tangents
from ragtune.runtime.kernel import Kernel
from ragtune.runtime.model import Model
from ragtune.runtime.model_inputs import flattened


def as_module(target: Kernel | Model) -> RagtuneModule:
    """A module that takes the kernel's or the model's keyword arguments, as tensors or jagged nested tensors."""
    interface = interface_of(target)
    return _class_for(interface)(target, interface)


class RagtuneModule(torch.nn.Module):  # type: ignore[misc]
    """What `as_module` gives. It has no parameters or buffers: its weights are in its `target`."""

    def __init__(self, target: Kernel | Model, interface: Interface) -> None:
        super().__init__()
        self.target, self._interface = target, interface
        self._result_types = interface.result_types(exported=False), interface.result_types(exported=True)
        self._handle = new_handle(target, interface)
        self._tracked = tuple(target.tracked) if isinstance(target, Kernel) else ()

    def extra_repr(self) -> str:
        return repr(self.target)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets a handle of its own."""
        made = ("target", "_interface", "_result_types", "_handle", "_tracked")
        state: Any = self.__getstate__()
        return as_module, (self.target,), {name: each for name, each in state.items() if name not in made}

    @property
    def op(self) -> Any:
        """`torch.ops.ragtune.call.default`."""
        return torch.ops.ragtune.call.default

    def op_arguments(self, /, **arguments: Any) -> tuple[Any, ...]:
        """What `op` gets in a call with these arguments, as `torch.library.opcheck` takes them."""
        return self._lowered(arguments)[0]

    def forward(self, /, *positional: object, **arguments: Any) -> Any:
        interface = self._interface
        if positional:
            raise InputError(f"give the arguments by name: {', '.join(interface.names + interface.sizes)}")
        lowered, outputs, nested = self._lowered(arguments)
        call = run if _is_unobserved(lowered[1]) else torch.ops.ragtune.call.default
        results = [*call(*lowered)]
        for at, number in enumerate(outputs):
            if (offsets := interface.results[number].offsets) in nested:
                results[at] = _nested_like(nested[offsets], results[at])
        if interface.selects_output:
            return tuple(results) if isinstance(arguments.get("output"), (list, tuple)) else results[0]
        return tuple(results) if interface.returns_tuple else results[0]

    def _lowered(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], list[int], dict[Any, torch.Tensor]]:
        """The operator's arguments, the wanted results, and the first nested tensor for each of the offsets."""
        interface = self._interface
        names, packed = interface.names, dict(interface.packed)
        given = {name: value for name, value in flattened(arguments, names).items() if value is not None}
        outputs = _wanted(interface, given.pop("output", None) if interface.selects_output else None)
        tensors, slots, nested = [], [], {}
        for slot, name in enumerate(names):
            if name not in given:
                continue
            tensor = _as_tensor(name, given[name])
            if tensor.is_nested:
                _check_nested(name, tensor, name in packed)
                if packed[name] not in nested:
                    nested[packed[name]] = tensor
                tensors += [tensor.values(), tensor.offsets()]
                slots += [slot, names.index(packed[name])]
            else:
                tensors.append(tensor)
                slots.append(slot)
        _check_names(interface, list(given), list(nested))
        exported = torch.compiler.is_exporting()
        if not exported:  # An exported program would store them.
            tensors += self._tracked
            slots += [NO_SLOT] * len(self._tracked)
        refuse_tangents(torch.autograd.forward_ad, tensors)
        sizes = [_size(name, given[name]) for name in interface.sizes]
        return (self._handle, tensors, slots, sizes, outputs, self._result_types[int(exported)]), outputs, nested


@functools.cache
def _class_for(interface: Interface) -> type[RagtuneModule]:
    """A subclass whose `forward` is a copy, since `torch.compile` allows one code object only a few compilations."""
    shared = RagtuneModule.forward
    forward: Any = types.FunctionType(shared.__code__.replace(), shared.__globals__)
    # `torch.export` matches `dynamic_shapes` with the signature. Not every input's name can be in one.
    names = [name.partition(".")[0] for name in interface.names + interface.sizes]
    if interface.selects_output:
        names.append("output")
    with contextlib.suppress(ValueError):
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in dict.fromkeys(names)
        ]
        forward.__signature__ = inspect.Signature(
            [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *keywords]
        )
    return type(RagtuneModule.__name__, (RagtuneModule,), {"forward": forward, "__module__": __name__})


def _is_unobserved(tensors: list[torch.Tensor]) -> bool:
    """Whether nothing traces or records this call. PyTorch's dispatch takes longer than a small kernel does."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return False
    if torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack():
        return False
    records = torch.is_grad_enabled()
    for each in tensors:
        if type(each) not in (torch.Tensor, torch.nn.Parameter) or each.is_meta or (records and each.requires_grad):
            return False
    return True


def _wanted(interface: Interface, output: Any) -> list[int]:
    names = [result.name for result in interface.results]
    if output is None:
        return [0] if interface.selects_output else list(range(len(names)))
    wanted = output if isinstance(output, (list, tuple)) else [output]
    for name in wanted:
        if name not in names:
            raise InputError(f"output must be one of {', '.join(names)}, not {name!r}")
    return [names.index(name) for name in wanted]


def _check_names(interface: Interface, given: list[str], implied: list[str]) -> None:
    expected = interface.names + interface.sizes
    for name in given:
        if name in ("out", "stream") and name not in expected:
            raise InputError(f"a module takes no {name}: for that, call its target, outside any graph")
    problems = [f"{name} is unknown or already bound" for name in given if name not in expected]
    present = [*given, *implied, *interface.optional]
    problems = problems or [f"{name} is missing" for name in expected if name not in present]
    if problems:
        raise InputError(f"{', '.join(problems)}: the arguments here are {', '.join(expected)}")


def _as_tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, (bool, torch.SymBool)):
        return torch.scalar_tensor(value, dtype=torch.bool, device="cpu")
    if isinstance(value, (int, torch.SymInt)):
        if not torch.compiler.is_compiling() and not -(1 << 63) <= value < 1 << 63:
            return _as_tensor(name, float(value))  # The kernel refuses that, unless it wants a float.
        return torch.ones((), dtype=torch.int64, device="cpu") * value
    if isinstance(value, (float, torch.SymFloat)):  # A product keeps the number out of a compiled graph.
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    if isinstance(value, (list, tuple)):
        try:
            return torch.tensor(value, dtype=None if value else torch.int64, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{name} must be a tensor, or a list of numbers: {error}") from None
    if isinstance(value, np.ndarray) and torch.compiler.is_dynamo_compiling():
        return torch.from_numpy(value)
    if isinstance(value, np.ndarray):
        return like(torch.empty(0), np.require(value, requirements=["C", "A", "W"]))
    if isinstance(value, np.generic):
        return _as_tensor(name, value.item())
    raise InputError(f"{name} must be a tensor, not {type(value).__name__}")


def _size(name: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer, torch.SymInt)):
        raise InputError(f"{name} is a size: a whole number, not {type(value).__name__}")
    return value


def _check_nested(name: str, tensor: torch.Tensor, is_packed: bool) -> None:
    if not is_packed:
        raise InputError(f"{name} cannot be a nested tensor: only an argument whose rows the offsets divide can")
    if tensor.layout != torch.jagged:
        raise InputError(f"{name} must be nested with layout=torch.jagged")
    if tensor.lengths() is not None:
        raise InputError(f"{name} has lengths, so it may have holes between its rows: give {name}.contiguous()")
    if tensor._ragged_idx != 1:
        raise InputError(f"{name} must be ragged in dimension 1, not {tensor._ragged_idx}: transpose it back")


def _nested_like(example: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """PyTorch takes two ragged dimensions for equal only if they have the very same offsets tensor."""
    shortest, longest = example._maybe_min_seqlen, example._maybe_max_seqlen
    return torch.nested.nested_tensor_from_jagged(values, example.offsets(), min_seqlen=shortest, max_seqlen=longest)
