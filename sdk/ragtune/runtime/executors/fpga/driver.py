"""One accelerator on its transport, shared by all the kernels of its hardware design."""

from __future__ import annotations

import collections
import re
import threading
import weakref

import numpy as np

from ragtune.errors import BundleError, InputError, RagtuneError
from ragtune.runtime.arrays import Array
from ragtune.runtime.executors.fpga import programs
from ragtune.runtime.executors.fpga.arithmetic import has_table, table_of
from ragtune.runtime.executors.fpga.image import Design, FpgaImage, Hardware
from ragtune.runtime.executors.fpga.isa import BURST_WORDS, WORD_BYTES, Register
from ragtune.runtime.executors.fpga.network import Network, Problem
from ragtune.runtime.executors.fpga.simulator import Simulator
from ragtune.runtime.executors.fpga.transport import MappedTransport, Transport, copy_words

_ALIGNMENT = BURST_WORDS * WORD_BYTES
_FAULTS = ("the bus refused a read", "the bus refused a write", "an instruction was unknown")
_ABANDONED_CYCLES = 10**7
_PATIENCE = 32
"""Times the cycles of a run in which nothing overlaps and every tile is loaded afresh."""


class Block:
    """A piece of the device's memory, which is free again when this object is gone."""

    def __init__(self, words: Array, address: int) -> None:
        self.words, self.address = words, address

    def write(self, values: Array) -> None:
        words = values.reshape(-1).view(np.uint64)
        copy_words(words, self.words[: len(words)])

    def read(self, size: int) -> Array:
        """Its first `size` bytes, as words."""
        words = np.empty(size // WORD_BYTES, np.uint64)
        copy_words(self.words[: len(words)], words)
        return words


class DeviceWeights:
    """A network's weights and tables, in the device's memory."""

    def __init__(self, device: FpgaDevice, design: Design, network: Network) -> None:
        parts = zip(network.weights, design.layers, design.hardware.engines, strict=True)
        self.blocks = [device.put(programs.pack_weights(*part)) for part in parts]
        self.tables = [
            device.put(table_of(each.activation)) if has_table(each.activation) else None for each in design.layers
        ]


class FpgaDevice:
    def __init__(self, transport: Transport, hardware: Hardware) -> None:
        self.transport, self.hardware = transport, hardware
        self.cycles = 0
        """Of all its runs."""
        self._running, self._allocating = threading.Lock(), threading.Lock()
        self._free = [(0, transport.memory.nbytes)]
        self._returned: collections.deque[tuple[int, int]] = collections.deque()
        """The collector may free a block at any moment, so it takes no lock."""
        self._on_chip: weakref.ref[DeviceWeights] | None = None
        self._unfinished: tuple[int, int, object] | None = None
        """A run that was interrupted or is late: its ticket, its cycles, and the memory that it still uses."""
        self.check_identity(hardware)
        # A process that died may have left a run going, which still writes to the memory.
        self._unfinished = transport.read(Register.TICKET), _ABANDONED_CYCLES, None
        self._finish()

    def check_identity(self, hardware: Hardware) -> None:
        with self._running:
            found = self.transport.read(Register.IDENTITY)
        if found != hardware.identity:
            wanted = f"{hardware.identity:08x}"
            raise BundleError(f"the FPGA holds design {found:08x}, and this bundle is for {wanted}: load its bitstream")

    def allocate(self, size: int) -> Block:
        size = max(-(-size // _ALIGNMENT), 1) * _ALIGNMENT
        with self._allocating:
            while self._returned:
                self._free.append(self._returned.pop())
            self._free = _joined(self._free)
            at = next((at for at, (start, end) in enumerate(self._free) if end - start >= size), None)
            if at is None:
                room = max((end - start for start, end in self._free), default=0)
                raise InputError(f"this needs {size:,} bytes of the FPGA's memory, which has {room:,} in one piece")
            start, end = self._free[at]
            self._free[at] = (start + size, end)
        words = self.transport.memory[start // WORD_BYTES : (start + size) // WORD_BYTES]
        block = Block(words, self.transport.base + start)
        weakref.finalize(block, self._returned.append, (start, start + size)).atexit = False
        return block

    def put(self, values: Array) -> Block:
        block = self.allocate(values.nbytes)
        block.write(values)
        return block

    def compute(self, design: Design, weights: DeviceWeights, problem: Problem) -> tuple[Array, int]:
        """The integer results, and the cycles that they took."""
        first, last, rows = design.layers[0], design.layers[-1], len(problem.inputs)
        dtype = np.dtype(f"int{problem.requantisations[-1].bits}")
        if not rows:
            return np.empty((0, last.outputs), dtype), 0
        padded = np.zeros((rows, first.padded_inputs), np.int8)
        padded[:, : first.inputs] = problem.inputs
        size = rows * last.padded_outputs * dtype.itemsize
        inputs, results = self.put(padded), self.allocate(size)
        stages = zip(problem.requantisations, design.layers, strict=True)
        parameters = [self.put(programs.pack_parameters(*stage)) for stage in stages]
        places = (
            [block.address if block else 0 for block in each] for each in (weights.blocks, parameters, weights.tables)
        )
        at = programs.Addresses(inputs.address, results.address, *places)
        work = sum(layer.padded_outputs * (layer.padded_inputs // WORD_BYTES + 4) for layer in design.layers)
        with self._running:
            if design.tiling:
                program = b"".join(programs.array_program(design, at, problem.offsets, dtype.itemsize))
            else:
                resident, self._on_chip = self._on_chip is not None and self._on_chip() is weights, None
                program = b"".join(programs.dataflow_program(design, at, rows, dtype.itemsize, resident))
            most_cycles = _PATIENCE * (2 * rows * work + len(program) * design.memory_latency)
            cycles = self._run(program, most_cycles, (inputs, results, parameters, weights))
            self._on_chip = weakref.ref(weights)
        return results.read(size).view(dtype).reshape(rows, -1)[:, : last.outputs], cycles

    def run(self, program: bytes, most_cycles: int) -> int:
        """Run any instructions, and give their cycles."""
        with self._running:
            self._on_chip = None
            return self._run(program, most_cycles, None)

    def _run(self, program: bytes, most_cycles: int, operands: object) -> int:
        transport, block = self.transport, self.put(np.frombuffer(program, np.uint8))
        self._finish()
        ticket = (transport.read(Register.FINISHED) + 1) % (1 << 32)
        transport.write(Register.PROGRAM, block.address)
        transport.write(Register.TICKET, ticket)
        self._unfinished = ticket, most_cycles, (block, operands)
        self._finish()
        if faults := transport.read(Register.FAULTS):
            causes = " and ".join(cause for bit, cause in enumerate(_FAULTS) if faults >> bit & 1)
            raise RagtuneError(f"the accelerator failed: {causes}")
        cycles = transport.read(Register.CYCLES) | transport.read(Register.CYCLES_HIGH) << 32
        self.cycles += cycles
        return cycles

    def _finish(self) -> None:
        if self._unfinished and not self.transport.wait(*self._unfinished[:2]):
            raise RagtuneError(f"the accelerator has hung: it did not finish in {self._unfinished[1]:,} cycles")
        self._unfinished = None


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if joined and joined[-1][1] == start:
            joined[-1] = (joined[-1][0], end)
        elif start < end:
            joined.append((start, end))
    return joined


_devices: weakref.WeakValueDictionary[str, FpgaDevice] = weakref.WeakValueDictionary()
_opening = threading.Lock()


def open_device(name: str, image: FpgaImage) -> FpgaDevice:
    """`fpga` is the design's simulator, and `fpga:uio0` a board's device."""
    hardware, (_, colon, board) = image.design.hardware, name.partition(":")
    if colon and not re.fullmatch("uio[0-9]{1,4}", board):
        raise InputError(f"an FPGA is 'fpga' for the simulator, or a UIO device as in 'fpga:uio0', not {name!r}")
    key = board or f"{hardware.digest} {image.design.memory_latency}"
    with _opening:
        device = _devices.get(key)
        if device is None:
            device = _devices[key] = FpgaDevice(MappedTransport(board) if board else Simulator(image), hardware)
        else:
            device.check_identity(hardware)
    return device
