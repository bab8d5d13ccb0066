"""From tensors on a device to launches. The same code serves CUDA and OpenCL."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime.arguments import ArgumentLayout, Batch, Shape
from ragtune.runtime.arrays import dtype_named, read_offsets
from ragtune.runtime.executors.gpu.device import ITEM_BYTES, GpuDevice, GpuTensor, Queue, ReadyLaunch
from ragtune.runtime.executors.gpu.plan import MAX_EXTENT, Extent, GpuImage, Launch
from ragtune.runtime.manifest import Argument, Signature

_INTEGERS = ("int32", "int64")
_INSTANT = 1e-9
"""The time of a call with nothing to compute. Times are divided by one another."""
_MOST_BLOCKS = 2**31 - 1
Memory = dict[tuple[str, str], GpuTensor]
"""By role and name."""
Allocate = Callable[[tuple[str, str], Shape, str], GpuTensor]


class UnreadBatch(Batch):
    """A batch with offsets on the device. Only their totals are known, from the shapes of packed inputs."""

    has_lengths = False

    def __init__(self, signature: Signature, given: Mapping[str, Any], shapes: Mapping[str, Shape]) -> None:
        self.offsets, counts = {}, {}
        for name in signature.offsets:
            if not isinstance(given[name], GpuTensor):
                self.offsets[name] = read_offsets(name, given[name])
                counts[name] = len(self.offsets[name])
                continue
            shape, dtype = given[name].shape, given[name].dtype
            if len(shape) != 1 or not shape[0] or dtype not in _INTEGERS:
                raise InputError(f"{name} must be B + 1 of int32 or int64, not {dtype} of shape {list(shape)}")
            packed = [each.name for each in signature.inputs if each.layout == "packed" and each.dims[0] == name]
            self.offsets[name], counts[name] = read_offsets(name, [0, (*shapes[packed[0]], 0)[0]]), shape[0]
        self.settle(signature, {name: count - 1 for name, count in counts.items()}, given, shapes)


class CountedBatch(Batch):
    """It stands for any batch with this many segments, and at most this many rows."""

    has_lengths = False

    def __init__(self, signature: Signature, segments: int, rows: int) -> None:
        self.offsets = dict.fromkeys(signature.offsets, read_offsets("offsets", [0, rows]))
        self.segments, self.sizes = segments, dict.fromkeys(signature.sizes, 0)


@dataclass(frozen=True)
class GpuCall:
    """A call that is ready, with all its memory. Enqueueing it again computes the results again."""

    queue: Queue
    launches: Sequence[ReadyLaunch]
    results: Sequence[GpuTensor]
    memory: Sequence[GpuTensor]

    def enqueue(self) -> None:
        for launch in self.launches:
            self.queue.launch(*launch)

    def timer(self) -> Callable[[], float]:
        """A function that makes this call and gives its kernels' seconds. It keeps the call's memory alive."""
        timer = self.queue.timer(self.launches)
        return lambda: timer() if self.launches else _INSTANT


class GpuRunner:
    def __init__(self, signature: Signature, image: GpuImage, device: GpuDevice) -> None:
        self._signature, self._plan = signature, image.plan
        self._functions, self._processors = device.load(image), device.facts.processors
        self.packs = _arguments(image, "tensor", packs=True)
        """The weights that it converts before it computes."""
        self.reads = _arguments(image, "tensor", packs=False)
        """The tensors that it still uses after that."""
        self._packed = _arguments(image, "scratch", packs=True)
        self._layouts = {each.name: ArgumentLayout(each, signature) for each in signature.inputs}
        self._results = [ArgumentLayout(each, signature) for each in signature.outputs]
        flat = any(each.layout in ("flat", "triangle") for each in (*signature.inputs, *signature.outputs))
        shapes = (*image.plan.scratch.values(), *image.plan.entries.values())
        self.needs_lengths = flat or any(len(self._ragged(shape)) > 1 for shape in shapes)

    def takes_unread(self, offsets: str) -> bool:
        """Whether these offsets may be on the device. A packed input's shape must say all that the host needs."""
        inputs = self._signature.inputs
        if self.needs_lengths or any(each.pages and each.pages[0] == offsets for each in inputs):
            return False
        return any(each.layout == "packed" and each.dims[0] == offsets for each in inputs)

    def batch(self, offsets: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Batch:
        """For a caller with no `Kernel`: the inputs' shapes are checked against the offsets."""
        batch = self.read_batch(offsets, shapes)
        for name, layout in self._layouts.items():
            layout.check_shape(shapes[name], batch)
        return batch

    def read_batch(self, offsets: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Batch:
        """Offsets are tensors, or anything that a CPU kernel takes. The named sizes are given beside them."""
        unread = [name for name in self._signature.offsets if isinstance(offsets.get(name), GpuTensor)]
        for name in unread:
            if not self.takes_unread(name):
                raise InputError(f"give {name} in the CPU's memory: the sizes that this operator needs depend on them")
        batch = (UnreadBatch if unread else Batch)(self._signature, offsets, shapes)
        extents = {"the batch size": batch.segments, **batch.sizes} | {n: ends[-1] for n, ends in batch.offsets.items()}
        for name, extent in extents.items():
            if extent > MAX_EXTENT:
                raise InputError(f"{name} reaches {extent:,}, and the limit on a GPU is {MAX_EXTENT:,}")
        return batch

    def prepare(
        self,
        queue: Queue,
        batch: Batch,
        inputs: Mapping[str, GpuTensor],
        offsets: Mapping[str, Any],
        *outs: GpuTensor | None,
        packed: Memory | None = None,
        allocate: Allocate | None = None,
    ) -> GpuCall:
        """`batch` is what this runner made of the offsets and these inputs' shapes.

        `outs` are where to write the results, in the signature's order. One that is None or missing is allocated.
        With what `pack` gave, only the inputs that it `reads` are needed. `allocate` may lend the scratch.
        """
        for argument in self._signature.inputs:
            if packed is None or argument.name in self.reads:
                check_tensor(argument, argument.name, inputs[argument.name])
        results: dict[str, GpuTensor] = {}
        others = {**inputs, **offsets}
        for argument, layout, out in itertools.zip_longest(self._signature.outputs, self._results, outs):
            if out is None and argument.updated:
                results[argument.name] = queue.upload(np.zeros(layout.shape(batch), dtype_named(argument.dtype)))
                continue
            if out is None:
                results[argument.name] = queue.allocate(layout.shape(batch), argument.dtype)
                continue
            check_tensor(argument, layout.label, out)
            layout.check_destination(out, batch)
            for name, other in others.items():
                if isinstance(other, GpuTensor) and out.overlaps(other):
                    raise InputError(f"{layout.label} shares memory with {name}, which a kernel on a GPU cannot allow")
            results[argument.name] = out
            others[f"the result {argument.name}"] = out

        memory: Memory = {("tensor", name): each for name, each in {**inputs, **results}.items()}
        memory |= {("offsets", name): each for name, each in offsets.items() if isinstance(each, GpuTensor)}
        wanted = [each for each in self._plan.launches if packed is None or not each.packs]
        wanted = wanted if any(result.nbytes for result in results.values()) else []
        memory |= packed or {}
        launches = self._launches(queue, batch, wanted, memory, allocate)
        return GpuCall(queue, launches, list(results.values()), list(memory.values()))

    def pack(self, queue: Queue, weights: Mapping[str, GpuTensor]) -> Memory:
        """`weights` has those that it `packs`. Any queue may use the result."""
        batch = CountedBatch(self._signature, self._signature.segments or 1, 0)
        memory = {("tensor", name): weights[name] for name in self.packs}
        memory |= {("offsets", name): queue.upload(np.zeros(batch.segments + 1, np.int64)) for name in batch.offsets}
        launches = self._launches(queue, batch, [each for each in self._plan.launches if each.packs], memory, None)
        GpuCall(queue, launches, (), ()).enqueue()
        queue.wait()
        return {("scratch", name): memory["scratch", name] for name in self._packed}

    def _launches(
        self, queue: Queue, batch: Batch, wanted: Sequence[Launch], memory: Memory, allocate: Allocate | None
    ) -> list[ReadyLaunch]:
        """What they need besides is added to the memory."""
        entries = {each.entries[0]: self._entries(batch, each.entries[0]) for each in wanted if each.entries}

        def tensor(role: str, name: str) -> GpuTensor:
            if (role, name) not in memory:
                if role == "offsets":
                    memory[role, name] = queue.upload(np.frombuffer(batch.offsets[name], np.int64))
                else:
                    kind = self._kind_of(batch, role, name)
                    memory[role, name] = allocate((role, name), *kind) if allocate else queue.allocate(*kind)
            return memory[role, name]

        def value(role: str, name: str, run: int) -> Any:
            if role == "step":
                return np.int32(ITEM_BYTES[tensor("offsets" if name in batch.offsets else "tensor", name).dtype] // 4)
            if role in ("total", "size", "segments"):
                return np.int32(batch.segments if role == "segments" else self._total(batch, name))
            if role in ("count", "run"):
                return np.int32(run if role == "run" else entries[name])
            return np.uint64(0) if role == "null" else tensor(role, name).handle

        launches = []
        for launch in wanted:
            blocks, function = self._blocks(batch, launch, entries), self._functions[launch.kernel]
            if launch.entries and ("run", "") in launch.arguments:
                name, run = launch.entries[0], launch.threads
                while run < entries[name]:
                    launches.append((function, launch, blocks, [value(*each, run) for each in launch.arguments]))
                    memory["entries", name], memory["merged", name] = memory["merged", name], memory["entries", name]
                    run *= 2
            elif blocks:
                launches.append((function, launch, blocks, [value(*each, 0) for each in launch.arguments]))
        return launches

    def _kind_of(self, batch: Batch, role: str, name: str) -> tuple[Shape, str]:
        if role == "tables":
            return (self._plan.tables, batch.segments + 1), "int64"
        if role == "scratch":
            shape, by_segment = self._plan.scratch[name], name not in self._plan.batch_wide
            return (self._count(batch, [(extent, 1) for extent in shape], by_segment),), "float32"
        return (self._entries(batch, name), 2), "int64"

    def _entries(self, batch: Batch, name: str) -> int:
        if not batch.segments:  # Unread offsets may still have a total.
            return 0
        count = self._count(batch, [(extent, 1) for extent in self._plan.entries[name]], by_segment=True)
        if count > MAX_EXTENT:
            raise InputError(f"this call scatters {count:,} rows, and the limit on a GPU is {MAX_EXTENT:,}")
        return count

    def _blocks(self, batch: Batch, launch: Launch, entries: Mapping[str, int]) -> int:
        blocks = self._count(batch, launch.chunks, launch.by_segment, launch.spaced)
        if launch.entries:
            name, share = launch.entries
            blocks = -(-blocks * entries[name] // share)
        if blocks > _MOST_BLOCKS:
            raise InputError(f"this call needs {blocks:,} blocks in one launch, and the limit is {_MOST_BLOCKS:,}")
        return min(blocks, launch.resident * self._processors) if launch.resident else blocks

    def _ragged(self, extents: Sequence[Extent]) -> list[Extent]:
        return [extent for extent in extents if extent in self._signature.offsets]

    @staticmethod
    def _total(batch: Batch, extent: Extent) -> int:
        if isinstance(extent, int):
            return extent
        return batch.offsets[extent][-1] if extent in batch.offsets else batch.sizes[extent]

    def _count(self, batch: Batch, chunks: Sequence[tuple[Extent, int]], by_segment: bool, spaced: bool = False) -> int:
        """Pieces of these chunks in the batch. If the lengths are unread, a bound on that."""
        ragged = [(extent, size) for extent, size in chunks if by_segment and extent in batch.offsets]
        fixed = math.prod(-(-self._total(batch, e) // size) for e, size in chunks if (e, size) not in ragged)
        if not ragged:
            return fixed * (batch.segments if by_segment else 1)
        if spaced:
            ((extent, size),) = ragged
            return fixed * (self._total(batch, extent) // size + batch.segments)
        if batch.has_lengths:
            return fixed * int(np.sum(math.prod(np.ceil(batch.extents(extent) / size) for extent, size in ragged)))
        ((extent, size),) = ragged
        return fixed * ((self._total(batch, extent) + batch.segments * (size - 1)) // size)


def _arguments(image: GpuImage, role: str, packs: bool) -> frozenset[str]:
    launches = (launch for launch in image.plan.launches if launch.packs == packs)
    return frozenset(name for launch in launches for own, name in launch.arguments if own == role)


def alignment_of(argument: Argument, dtype: str | None = None) -> int:
    """In bytes. A vector load's width divides the last dimension."""
    last = argument.dims[-1] if argument.dims and not argument.index_into else 1
    item = ITEM_BYTES[dtype or ("int32" if argument.index_into else argument.dtype)]
    return math.gcd(item * (last if isinstance(last, int) else 1), 16)


def check_tensor(argument: Argument, name: str, tensor: GpuTensor) -> None:
    if tensor.dtype not in (_INTEGERS if argument.index_into else (argument.dtype,)):
        wanted = "int32 or int64" if argument.index_into else argument.dtype
        raise InputError(f"{name} must have dtype {wanted}, not {tensor.dtype}")
    alignment = alignment_of(argument, tensor.dtype)
    if tensor.nbytes and tensor.place[1] % alignment:
        raise InputError(
            f"{name} must start at a multiple of {alignment} bytes, since arrays on a GPU are never copied"
        )
