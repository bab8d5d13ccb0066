"""Every way to make a model's calls, and plans, which pick among them.

A menu's steps hold all the ways side by side, in an order and with buffers that suit any choice. So a plan's steps are
some of the menu's, and a board can try another arithmetic for one layer without loading anything.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from ragtune.errors import InputError
from ragtune.runtime.manifest import Frozen
from ragtune.runtime.steps import KernelCall, ModelTensor, Steps
from ragtune.runtime.target import Target
from tuner.backends import get_backend
from tuner.graph.passes.memory import Write, share_buffers
from tuner.graph.weight_rounding import Grid
from tuner.space import KnobValue


class Arithmetic(Frozen):
    precision: str = "float32"
    smoothing: int | None = None
    """Its strength, in percent."""

    @property
    def in_words(self) -> str:
        return self.precision if self.smoothing is None else f"{self.precision} smoothed by {self.smoothing}"


class Structure(Frozen):
    fusion: str = "epilogues"
    storage: str = "float32"
    """Of the tensors between kernels that are no part of the residual stream."""


class Layer(Frozen):
    """A product or an attention whose arithmetic is open."""

    name: str
    choices: tuple[Arithmetic, ...]
    """float32 comes first. Of two with one precision, the first had less error on the samples."""


class Use(Frozen):
    """Which plans make a call."""

    structures: tuple[Structure, ...]
    layer: int | None = None
    arithmetic: Arithmetic = Arithmetic()
    grid: Grid | None = None
    """Of its int8 weights. A device has a use for only one."""


@dataclass(frozen=True)
class ModelPlan:
    structure: Structure
    layers: tuple[Arithmetic, ...]

    def makes(self, use: Use) -> bool:
        return self.structure in use.structures and (use.layer is None or self.layers[use.layer] == use.arithmetic)

    def with_structure(self, structure: Structure) -> Self:
        return replace(self, structure=structure)

    def knobs(self) -> dict[str, KnobValue]:
        knobs: dict[str, KnobValue] = self.structure.model_dump()
        for number, arithmetic in enumerate(self.layers):
            knobs |= {f"{name}.{number}": value for name, value in arithmetic.model_dump(exclude_none=True).items()}
        return knobs


class Menu(Frozen):
    layers: tuple[Layer, ...]
    structures: tuple[Structure, ...]
    """The default comes first."""
    uses: tuple[Use, ...]
    """One for each call."""

    @property
    def exact(self) -> ModelPlan:
        return ModelPlan(self.structures[0], (Arithmetic(),) * len(self.layers))

    def calls_of(self, plan: ModelPlan) -> list[int]:
        return [number for number, use in enumerate(self.uses) if plan.makes(use)]

    def calls_in(self, structure: Structure) -> list[int]:
        """Those of every plan with this structure."""
        return [number for number, use in enumerate(self.uses) if structure in use.structures]

    def of_calls(self, calls: Iterable[int]) -> Self:
        return self.model_copy(update={"uses": tuple(self.uses[number] for number in calls)})

    def for_device(self, target: Target) -> tuple[Self, list[int]]:
        """The menu for a device, without what that has no instructions for, and the calls that are left in it."""
        backend = get_backend(target.backend)
        precisions, grids = backend.precisions(target), (None, backend.weight_grid(target))
        layers = tuple(
            Layer(name=layer.name, choices=tuple(one for one in layer.choices if one.precision in precisions))
            for layer in self.layers
        )
        calls = [
            number
            for number, use in enumerate(self.uses)
            if use.arithmetic.precision in precisions and use.grid in grids
        ]
        return self.of_calls(calls).model_copy(update={"layers": layers}), calls

    def plan_from(self, knobs: Mapping[str, KnobValue]) -> ModelPlan:
        """A knob that is not given has the exact plan's value. Those of other things are passed over."""
        wanted = Structure().model_dump() | {name: knobs[name] for name in Structure.model_fields if name in knobs}
        structure = next((each for each in self.structures if each.model_dump() == wanted), None)
        if structure is None:
            known = "; ".join(f"{each.fusion} with {each.storage}" for each in self.structures)
            raise InputError(f"this model's fusion and storage may be: {known}")
        layers = []
        for number, layer in enumerate(self.layers):
            precision, smoothing = knobs.get(f"precision.{number}", "float32"), knobs.get(f"smoothing.{number}")
            fitting = [
                one for one in layer.choices if one.precision == precision and smoothing in (None, one.smoothing)
            ]
            if not fitting:
                known = "; ".join(one.in_words for one in layer.choices)
                raise InputError(f"layer {number} ({layer.name}) may be: {known}")
            layers.append(fitting[0])
        return ModelPlan(structure, tuple(layers))

    def knob_names(self) -> set[str]:
        numbered = (f"{name}.{number}" for name in Arithmetic.model_fields for number in range(len(self.layers)))
        return {*Structure.model_fields, *numbered}


def some_steps(steps: Steps, numbers: Sequence[int]) -> tuple[Steps, list[int]]:
    """Steps of these calls alone, and the number that each of their kernels had."""
    chosen = [steps.calls[number] for number in numbers]
    kernels = list(dict.fromkeys(call.kernel for call in chosen))
    calls = tuple(call.model_copy(update={"kernel": kernels.index(call.kernel)}) for call in chosen)
    names = {name for call in calls for name in (call.output, *call.reads)}
    names |= {each.name for each in steps.inputs} | {each.name for each in steps.positions}
    names |= {scales for name in names if (scales := steps.values[name].scales)}
    values = {name: value for name, value in steps.values.items() if name in names}
    values = with_buffers(values, calls, set(steps.outputs.values()))
    return steps.model_copy(update={"calls": calls, "values": values}), kernels


def with_buffers(
    values: Mapping[str, ModelTensor], calls: Sequence[KernelCall], outputs: set[str]
) -> dict[str, ModelTensor]:
    results = [(call, values[call.output]) for call in calls]
    writes = [Write(call.output, value.rows, value.row_bytes, sorted(call.reads)) for call, value in results]
    slots = share_buffers(writes, outputs)
    return {name: value.model_copy(update={"slot": slots.get(name)}) for name, value in values.items()}
