"""Running a bundle on an FPGA, or on its simulator."""

from __future__ import annotations

import copy
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from ragtune.errors import InputError
from ragtune.runtime.arguments import Batch
from ragtune.runtime.arrays import Array
from ragtune.runtime.bundle import Bundle
from ragtune.runtime.executors.base import Executor, HostExecutable
from ragtune.runtime.executors.fpga.driver import DeviceWeights, FpgaDevice, open_device
from ragtune.runtime.executors.fpga.image import FpgaImage
from ragtune.runtime.executors.fpga.network import Network, Scales
from ragtune.runtime.manifest import Library, Signature
from ragtune.runtime.target import Target


class FpgaExecutor(Executor):
    name, title, suffix = "fpga", "an FPGA", "zip"
    is_simulated = True

    def target(self, device: str) -> Target:
        """A library brings its own hardware, so no part is preferred: the first that was tuned is picked."""
        return Target(backend=self.name, arch=self.name, isa="any")

    def baseline(self, target: Target) -> Target:
        """No design suits every part."""
        return Target(backend=self.name, arch=self.name, isa=target.isa)

    def load(self, bundle: Bundle, library: Library, device: str, threads: int | None) -> FpgaExecutable:
        image = FpgaImage.from_bytes(bundle.binaries[library.digest])
        return FpgaExecutable(bundle.manifest.signature, library, image, open_device(device, image))

    def source_files(self, bundle: Bundle, library: Library) -> dict[str, bytes]:
        image = FpgaImage.from_bytes(bundle.binaries[library.digest])
        design = {**bundle.describe(library), "provenance": library.provenance, **image.design.model_dump(mode="json")}
        files = {"accelerator.v": image.verilog.encode(), "design.json": json.dumps(design, indent=1).encode()}
        return files | ({"accelerator.bit": image.bitstream} if image.bitstream else {})


class FpgaExecutable(HostExecutable):
    """Takes and gives float32. The host rounds to int8, and scales the device's integers back."""

    device: FpgaDevice

    def __init__(self, signature: Signature, library: Library, image: FpgaImage, device: FpgaDevice) -> None:
        super().__init__(signature, library)
        self.image, self.design, self.device = image, image.design, device
        self.cycles, self.seconds = 0, 0.0
        self.loaded: tuple[Network, DeviceWeights] | None = None
        """Once all the weights are bound."""
        self._scales: Scales | None = None
        self._weights = [argument.name for argument in signature.inputs if argument.name != self.design.input]

    def __str__(self) -> str:
        return f"{self.library.target.isa}, {self.device.transport.timing}"

    def with_scales(self, inputs: Sequence[Any], outputs: Any, bits: int) -> Self:
        if self.loaded:
            raise InputError("give the scales before the weights are bound, since they are folded into the weights")
        scaled = copy.copy(self)
        scaled._scales = Scales(inputs, outputs, bits).checked(self.design.layers)
        return scaled

    def packed_weights(self) -> Network | None:
        return self.loaded[0] if self.loaded else None

    def restore_packed(self, packed: Any) -> None:
        self.loaded = None  # The placeholders leave the device's memory first.
        self.loaded = packed, DeviceWeights(self.device, self.design, packed)

    def bind(self, constants: Mapping[str, Array], unbound: Collection[str], in_place: bool = False) -> Self:
        """Weights are rounded, and copied to the device, once they are all there."""
        bound = super().bind(constants, unbound, in_place)
        if not self.loaded and set(self._weights).isdisjoint(unbound):
            bound.loaded = self._load(bound.constants)
            bound.constants = {name: each for name, each in bound.constants.items() if name not in self._weights}
        return bound

    def compute(self, batch: Batch, inputs: Mapping[str, Array], results: Sequence[Array]) -> None:
        arrays, (offsets,), (result,) = {**inputs, **self.constants}, batch.offsets.values(), results
        network, weights = self.loaded or self._load(arrays)
        problem = network.quantise(arrays[self.design.input], offsets)
        integers, cycles = self.device.compute(self.design, weights, problem)
        self.cycles, self.seconds = cycles, cycles / (self.design.clock_mhz * 1e6)
        result[...] = network.dequantise(problem, integers)

    def _load(self, arrays: Mapping[str, Array]) -> tuple[Network, DeviceWeights]:
        network = Network(self.design.layers, {name: arrays[name] for name in self._weights}, self._scales)
        return network, DeviceWeights(self.device, self.design, network)


EXECUTOR = FpgaExecutor()
