"""One file of flashinfer-bench: its axes, its inputs and outputs, and the source of its reference."""

from __future__ import annotations

import ast
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from ragtune.runtime.arrays import Array

_DIFFERENT_VALUES = 1_000_003
"""A larger input repeats, which is quicker than drawing. This is a prime, so its rows still differ."""


@dataclass(frozen=True)
class TensorSpec:
    axes: tuple[str, ...]
    dtype: str

    @property
    def numpy_type(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.dtype, self.dtype))


@dataclass(frozen=True)
class Definition:
    name: str
    family: str
    sizes: Mapping[str, int]
    """Of the constant axes."""
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    constraints: tuple[str, ...]
    reference: str

    @classmethod
    def read(cls, path: Path) -> Definition:
        fields = json.loads(path.read_text())
        inputs, outputs = (
            {name: TensorSpec(tuple(spec["shape"] or ()), spec["dtype"]) for name, spec in fields[side].items()}
            for side in ("inputs", "outputs")
        )
        sizes = {name: axis["value"] for name, axis in fields["axes"].items() if axis["type"] == "const"}
        constraints = tuple(fields.get("constraints") or ())
        return cls(fields["name"], fields["op_type"], sizes, inputs, outputs, constraints, fields["reference"])

    def constant(self, name: str) -> Any:
        """A number that is no axis, and that only the reference names."""
        for node in ast.walk(ast.parse(self.reference)):
            match node:
                case ast.Assign(targets=[ast.Name(id=target)], value=ast.Constant(value=value)) if target == name:
                    return value
        raise ValueError(f"the reference of {self.name} does not set {name}")

    def resized(self, sizes: Mapping[str, int], literals: Mapping[int, int]) -> Definition:
        """With other constant axes. The reference spells some of them out, so those literals are replaced too."""
        tree = ast.parse(self.reference)
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and type(node.value) is int:
                node.value = literals.get(node.value, node.value)
        return replace(self, sizes={**self.sizes, **sizes}, reference=ast.unparse(tree))

    def draw(self, rng: np.random.Generator, axes: Mapping[str, int], **given: Any) -> dict[str, Array]:
        """Every input, in its own type. One that is not given is normally distributed, at these variable axes."""
        sizes, inputs = {**self.sizes, **axes}, {}
        for name, spec in self.inputs.items():
            if name in given:
                inputs[name] = np.asarray(given[name], spec.numpy_type)
            else:
                shape = [sizes[axis] for axis in spec.axes]
                values = rng.standard_normal(min(math.prod(shape), _DIFFERENT_VALUES), np.float32)
                inputs[name] = np.resize(values.astype(spec.numpy_type), shape)
        self._check(inputs, sizes)
        return inputs

    def _check(self, inputs: Mapping[str, Array], known: Mapping[str, int]) -> None:
        sizes = dict(known)
        for name, spec in self.inputs.items():
            for axis, size in zip(spec.axes, inputs[name].shape, strict=True):
                if sizes.setdefault(axis, size) != size:
                    raise ValueError(f"{name} has {size} along {axis}, which is {sizes[axis]}")
        for constraint in self.constraints:
            if not eval(constraint, {**sizes, **inputs}):
                raise ValueError(f"the inputs break the constraint {constraint}")
