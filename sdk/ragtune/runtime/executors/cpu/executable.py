"""A shared library with its bound inputs and packed weights."""

from __future__ import annotations

import operator
from array import array
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from ragtune.runtime.arguments import Batch, Shape
from ragtune.runtime.arrays import Array, dense
from ragtune.runtime.executors.base import HostExecutable
from ragtune.runtime.executors.cpu.convention import (
    ARGUMENTS,
    PACKED_ALIGNMENT,
    SEGMENTS,
    CpuRunner,
    argument_slots,
    idle_frame,
    packed_bytes,
)
from ragtune.runtime.executors.cpu.shortcut import Shortcut
from ragtune.runtime.manifest import Library, Signature
from ragtune.runtime.memory import address_of

_size_of = operator.attrgetter("size")


class CpuExecutable(HostExecutable):
    def __init__(self, signature: Signature, library: Library, binary: bytes, threads: int) -> None:
        super().__init__(signature, library)
        self.threads, self.runner = threads, CpuRunner(binary)
        self._packed: Array | None = None
        self._slots, self._size_slots = argument_slots(signature)
        self._bound_shapes: dict[str, Shape] = {}
        self._prepare_calls()

    def __str__(self) -> str:
        return f"{super().__str__()}, threads={self.threads}"

    def bind(self, constants: Mapping[str, Array], unbound: Collection[str], in_place: bool = False) -> Self:
        """Weights are packed once they are all there. No copy is kept of one that is read only in its packed form."""
        packs = set(self.library.packs)
        pack_now = not packs.isdisjoint(constants) and packs.isdisjoint(unbound)
        only_packed = packs - set(self.library.reads) if pack_now else set()
        kept = {name: each for name, each in constants.items() if name not in only_packed}
        bound = super().bind(kept, unbound, in_place)
        if pack_now:
            available = {**constants, **bound.constants}
            weights = {name: dense(available[name]) for name in packs}
            bound._packed = self.runner.pack(self.idle_frame(weights))
            bound.constants = {name: each for name, each in bound.constants.items() if name not in only_packed}
        bound._bound_shapes = self._bound_shapes | {name: each.shape for name, each in constants.items()}
        bound._prepare_calls()
        return bound

    def compute(self, batch: Batch, inputs: Mapping[str, Array], results: Sequence[Array]) -> None:
        if not any(map(_size_of, results)):
            return
        frame = self._frame[:]
        frame[SEGMENTS] = batch.segments
        for slot, result in enumerate(results, ARGUMENTS):
            frame[slot] = address_of(result)
        for name, values in inputs.items():
            frame[self._slots[name]] = address_of(values)
        for name, offsets in batch.offsets.items():
            frame[self._slots[name]] = offsets.buffer_info()[0]
        for name in batch.sizes:
            frame[self._size_slots[name]] = batch.sizes[name]
        self.runner.run(frame)

    def packed_weights(self) -> Array | None:
        """A view, since the block also holds the scratch that packing used."""
        if self._packed is None:
            return None
        start = -address_of(self._packed) % PACKED_ALIGNMENT
        return self._packed[start : start + packed_bytes(self.signature, self.symbol("ragtune_pack"))]

    def restore_packed(self, packed: Any) -> None:
        destination = self.packed_weights()
        assert destination is not None
        destination[:] = packed

    def idle_frame(self, arrays: Mapping[str, Array], packed: int = 0) -> array[int]:
        addresses = {name: address_of(values) for name, values in arrays.items()}
        return idle_frame(self.signature, addresses, self.threads, packed)

    def symbol(self, name: str) -> int:
        return self.runner.symbol(name)

    def _prepare_calls(self) -> None:
        """A call copies this frame, and fills in what it brings."""
        self._frame = self.idle_frame(self.constants, 0 if self._packed is None else address_of(self._packed))
        self.shortcut = None
        indices = (each.name for each in self.signature.inputs if each.index_into or each.bits)
        # The shortcut checks what is bound only once, and a view may change.
        if Shortcut.suits(self.signature, self._bound_shapes) and self.views.isdisjoint(indices):
            ((_, memory),) = self._results
            shapes, constants = self._bound_shapes, self.constants
            self.shortcut = Shortcut(self.signature, shapes, constants, self._frame, self.runner, memory).run
