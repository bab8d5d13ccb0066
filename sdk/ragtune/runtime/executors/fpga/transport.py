"""The way to an accelerator: its registers, and memory that it can reach."""

from __future__ import annotations

import fcntl
import mmap
import os
import time
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime.arrays import Array
from ragtune.runtime.executors.fpga.isa import Register

_SLOWEST_HERTZ = 1e6
_GRACE_SECONDS = 5.0
_SPIN_SECONDS = 2e-4


class Transport(Protocol):
    timing: Literal["measured", "simulated"]
    memory: Array
    """As 64-bit words. Only `copy_words` may read or write it."""
    base: int
    """The address of `memory` on the device's bus."""

    def read(self, register: Register) -> int: ...

    def write(self, register: Register, value: int) -> None: ...

    def wait(self, ticket: int, most_cycles: int) -> bool:
        """Let the device run until it has finished this ticket. False if it takes too long."""


def copy_words(source: Array, target: Array) -> None:
    """Copy to or from a transport's memory, one aligned word at a time.

    On arm64, UIO maps it as device memory, where an unaligned access is a bus error. `memcpy` makes such accesses,
    and NumPy calls it for any contiguous copy. So the even words go first, and then the odd ones.
    """
    for first in (0, 1):
        target[first::2] = source[first::2]


class MappedTransport:
    """A Linux UIO device whose first map is the registers, and whose second is uncached memory set aside for it."""

    timing: Literal["measured", "simulated"] = "measured"

    def __init__(self, name: str, root: Path = Path("/")) -> None:
        path, facts = root / "dev" / name, root / "sys/class/uio" / name / "maps/map1"
        try:
            self.base, size = (int((facts / fact).read_text(), 16) for fact in ("addr", "size"))
            descriptor = os.open(path, os.O_RDWR | os.O_SYNC)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The maps keep it for as long as they live.
                # UIO takes the number of a map as an offset in pages.
                registers = mmap.mmap(descriptor, mmap.PAGESIZE)
                memory = mmap.mmap(descriptor, size, offset=mmap.PAGESIZE)
            finally:
                os.close(descriptor)
        except BlockingIOError:
            raise InputError(f"{path} is in use: one process at a time hands out its memory") from None
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is not a UIO device with a map of registers and one of memory: {error}") from None
        if self.base + size > 1 << 32:
            raise InputError(f"the memory of {path} ends at {self.base + size:#x}, beyond the accelerator's 32 bits")
        self._registers, self.memory = np.frombuffer(registers, np.uint32), np.frombuffer(memory, np.uint64)

    def read(self, register: Register) -> int:
        return int(self._registers[register // 4])

    def write(self, register: Register, value: int) -> None:
        self._registers[register // 4] = value

    def wait(self, ticket: int, most_cycles: int) -> bool:
        started = time.monotonic()
        while self.read(Register.FINISHED) != ticket:
            waited = time.monotonic() - started
            if waited > _GRACE_SECONDS + most_cycles / _SLOWEST_HERTZ:
                return False
            if waited > _SPIN_SECONDS:
                time.sleep(min(waited / 16, 1e-3))
        return True
