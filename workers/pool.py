"""A board's measurers. The first times kernels; all of them build, since building is most of a trial's time."""

from __future__ import annotations

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ragtune.runtime.target import usable_cpus
from workers.board import Board
from workers.measuring import Limits, Measurer

Item = TypeVar("Item")

_MOST_BUILDERS = 4
_BYTES_FOR_A_BUILDER = 2 << 30


class WorkerPool:
    def __init__(self, board: Board, limits: Limits | None = None) -> None:
        count = max(1, min(_MOST_BUILDERS, usable_cpus(), board.memory_bytes // _BYTES_FOR_A_BUILDER))
        self._measurers = [Measurer(limits) for _ in range(count)]
        self.measurer = self._measurers[0]
        self.builds, self._backend = board.role != "measure", board.target.backend

    def start(self) -> None:
        """The others start when there is a build for them. A board that does not build never loads the compiler."""
        self.measurer.start(self._backend if self.builds else None)

    def share(self, items: Sequence[Item], work: Callable[[Measurer, Item], None]) -> None:
        """Give each item to the next free measurer. An error from any is raised when all have stopped."""
        waiting: queue.SimpleQueue[Item] = queue.SimpleQueue()
        for item in items:
            waiting.put(item)

        def take_turns(measurer: Measurer) -> None:
            while True:
                try:
                    item = waiting.get_nowait()
                except queue.Empty:
                    return
                work(measurer, item)

        # Loading the compiler takes as long as a few builds, so a measurer joins only if it will get two.
        measurers = self._measurers[: max(1, len(items) // 2)]
        with ThreadPoolExecutor(len(measurers)) as threads:
            list(threads.map(take_turns, measurers))

    def waiting_for(self) -> str:
        return next((words for measurer in self._measurers if (words := measurer.waiting_for)), "")

    def interrupt(self) -> None:
        for measurer in self._measurers:
            measurer.interrupt()

    def resume(self) -> None:
        for measurer in self._measurers:
            measurer.resume()

    def close(self) -> None:
        for measurer in self._measurers:
            measurer.close()
