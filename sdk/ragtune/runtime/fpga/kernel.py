"""The kernel that `load` returns for an FPGA."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ragtune.errors import BundleError, InputError
from ragtune.runtime.arguments import Batch
from ragtune.runtime.arrays import Array, like_first
from ragtune.runtime.bundle import Bundle
from ragtune.runtime.fpga.driver import Device, Weights, open_device
from ragtune.runtime.fpga.image import Image
from ragtune.runtime.fpga.network import Network, Scales
from ragtune.runtime.kernel import Kernel
from ragtune.runtime.manifest import Library


def pick_fpga_library(libraries: Sequence[Library]) -> Library:
    """The first that was tuned."""
    ours = [library for library in libraries if library.target.backend == "fpga"]
    if not ours:
        classes = ", ".join(sorted({library.target.device_class for library in libraries}))
        raise BundleError(f"nothing in this bundle runs on an FPGA: it is for {classes}")
    chosen = min(ours, key=lambda library: library.target.is_baseline)
    chosen.check_calling_convention()
    return chosen


class FpgaKernel(Kernel):
    """Takes and gives float32. The host rounds to int8, and scales the device's integers back."""

    def __init__(self, bundle: Bundle, device: str | Device = "fpga") -> None:
        self._read_signature(bundle.manifest)
        self.library, self.threads = pick_fpga_library(bundle.manifest.libraries), 1
        self.image = Image.from_bytes(bundle.binaries[self.library.digest])
        self.design = self.image.design
        self.device = open_device(device, self.image) if isinstance(device, str) else device
        self.device.check_identity(self.design.hardware)
        self.cycles = 0
        """Of the latest call."""
        self._scales: Scales | None = None
        self._constants = [parameter.name for parameter in self._inputs if parameter.name != self.design.input]
        self.loaded: tuple[Network, Weights] | None = None
        """Once all the weights are bound."""

    def __repr__(self) -> str:
        kind, target = self.manifest.operator.kind, self.library.target
        return f"<ragtune.Kernel {kind}({', '.join(self._names())}) for {target.isa}, {self.device.transport.timing}>"

    def with_scales(self, inputs: Sequence[Any], outputs: Any = None, bits: int = 16) -> FpgaKernel:
        """A kernel that uses these scales, as `Scales` describes them, and none from the data. Bind weights after."""
        if self.loaded:
            raise InputError("give the scales before the weights are bound, since they are folded into the weights")
        kernel = copy.copy(self)
        kernel._scales = Scales(inputs, outputs, bits).checked(self.design.layers)
        return kernel

    def bind(self, /, **constants: Any) -> FpgaKernel:
        """A kernel that has these arguments already. Weights are rounded, and copied to the device, once."""
        kernel = self._binding(constants)
        for parameter in self._inputs:
            if parameter.name in constants:
                values = np.array(parameter.view(constants[parameter.name]))
                parameter.check_constant(values.shape)
                kernel._bound[parameter.name] = (values.shape, values, 0)
        if not self.loaded and kernel._unbound.isdisjoint(self._constants):
            kernel.loaded = self._load(kernel._bound_arrays())
            kernel._bound |= {name: (kernel._bound[name][0], None, 0) for name in self._constants}
        return kernel

    def _run(self, arguments: Mapping[str, Any], out: Any) -> Any:
        given = {p.name: p.view(arguments[p.name]) for p in self._inputs if p.name not in self._bound}
        batch, shapes = Batch(self._signature, arguments, {}), self._shapes(given)
        for parameter in self._inputs:
            parameter.check_shape(shapes[parameter.name], batch)
        destination = None if out is None else self._destination(out, batch)
        arrays, (offsets,) = given | self._bound_arrays(), batch.offsets.values()
        network, weights = self.loaded or self._load(arrays)
        problem = network.quantise(arrays[self.design.input], offsets)
        whole, self.cycles = self.device.compute(self.design, weights, problem)
        result = network.dequantise(problem, whole)
        if self._record is not None:
            self._record.add(batch.offsets, batch.segments)
        if destination is not None:
            destination[...] = result
            return out
        return like_first((arguments[name] for name in given), result)

    def _bound_arrays(self) -> dict[str, Array]:
        return {name: values for name, (_, values, _) in self._bound.items() if values is not None}

    def _load(self, arrays: Mapping[str, Array]) -> tuple[Network, Weights]:
        network = Network(self.design.layers, {name: arrays[name] for name in self._constants}, self._scales)
        return network, Weights(self.device, self.design, network)
