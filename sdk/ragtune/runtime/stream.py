"""Running stages on a stream of items at once, in order, with bounded memory."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Stage:
    function: Callable[[Any], Any]
    lanes: int = 1
    """How many items it works on at once. With one, it sees them in order, on one thread."""


def pipeline(items: Iterable[Any], stages: Sequence[Stage], depth: int) -> Generator[Any, None, None]:
    """Each item's result, in order. At most `depth` items have been taken and not yet given back.

    An error, in a stage or in `items`, is raised after the results that come before it, and ends the stream.
    """
    pools = [ThreadPoolExecutor(stage.lanes, "ragtune-stream") for stage in stages]
    results: queue.SimpleQueue[Future[Any] | None] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(depth), threading.Event()

    def feed() -> None:
        try:
            source = iter(items)
            while room.acquire() and not stopped.is_set():
                if (item := next(source, stopped)) is stopped:
                    break
                future: Future[Any] = Future()
                future.set_result(item)
                for stage, pool in zip(stages, pools, strict=True):
                    future = pool.submit(_after, future, stage.function)
                results.put(future)
        except BaseException as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            results.put(failed)
        results.put(None)

    # A source may wait for its next item for ever, and the results that are ready must not wait with it.
    threading.Thread(target=feed, name="ragtune-stream", daemon=True).start()
    try:
        while (future := results.get()) is not None:
            result = future.result()
            room.release()
            yield result
    finally:
        stopped.set()
        room.release()
        for pool in pools:
            pool.shutdown(wait=False, cancel_futures=True)
        for pool in pools:
            pool.shutdown()


def _after(earlier: Future[Any], function: Callable[[Any], Any]) -> Any:
    return function(earlier.result())
