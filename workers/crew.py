"""A board's measurers. The first times kernels; all of them build, since building is most of a trial's time."""

from __future__ import annotations

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from workers.measuring import Limits, Measurer
from workers.probe import Device

Item = TypeVar("Item")

_MOST_BUILDERS = 4
_BYTES_FOR_A_BUILDER = 2 << 30


class Crew:
    def __init__(self, device: Device, limits: Limits | None = None) -> None:
        count = max(1, min(_MOST_BUILDERS, device.cpus, device.memory_bytes // _BYTES_FOR_A_BUILDER))
        self._members = [Measurer(limits) for _ in range(count)]
        self.measurer = self._members[0]
        self._builds = device.role != "measure"

    def start(self) -> None:
        """The others start when there is a build for them. A board that does not build never loads the compiler."""
        self.measurer.start(builder=self._builds)

    def share(self, items: Sequence[Item], work: Callable[[Measurer, Item], None]) -> None:
        """Give each item to the next free member. An error from any is raised when all have stopped."""
        waiting: queue.SimpleQueue[Item] = queue.SimpleQueue()
        for item in items:
            waiting.put(item)

        def take_turns(member: Measurer) -> None:
            while True:
                try:
                    item = waiting.get_nowait()
                except queue.Empty:
                    return
                work(member, item)

        # Loading the compiler takes as long as a few builds, so a member joins only if it will get two.
        members = self._members[: max(1, len(items) // 2)]
        with ThreadPoolExecutor(len(members)) as pool:
            list(pool.map(take_turns, members))

    def waiting_for(self) -> str:
        return next((words for member in self._members if (words := member.waiting_for)), "")

    def interrupt(self) -> None:
        for member in self._members:
            member.interrupt()

    def resume(self) -> None:
        for member in self._members:
            member.resume()

    def close(self) -> None:
        for member in self._members:
            member.close()
