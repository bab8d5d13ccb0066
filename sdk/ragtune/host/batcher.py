"""Packing the sequences of many requests into one call of the model.

Whenever a core is free, it takes what is waiting. So a lone request runs at once, on all the cores, and a batch is made
of what came while the last one ran. There is no timer.

Under load each core runs batches of its own. Cores that share a batch wait for each other, and so they would all stop
whenever the event loop took one of them.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ragtune.runtime.arrays import Array, read_offsets
from ragtune.runtime.model import Model
from ragtune.runtime.recorder import LengthRecord
from ragtune.runtime.text import Tokens, part_of

Observer = Callable[[int, int, float], None]
"""It is told each batch's sequences, tokens and seconds."""

_FEWEST_OWN_TOKENS = 64
"""With fewer, a core mostly waits for weights, and sharing a batch divides those too."""


@dataclass(slots=True, eq=False)
class _Piece:
    """Some of a request's sequences."""

    model: Model
    output: str
    arguments: Tokens
    tokens: int
    answer: asyncio.Future[Array]


class Batcher:
    """Its callers share one event loop."""

    def __init__(self, batch_tokens: int, cores: int, observe: Observer) -> None:
        self.lengths = LengthRecord(["offsets"], None)
        self._budget, self._observe = batch_tokens, observe
        self._waiting: deque[_Piece] = deque()
        self._changed, self._is_closed = threading.Condition(), False
        self._free_cores = cores
        self._threads = [threading.Thread(target=self._work, name="model", daemon=True) for _ in range(cores)]
        for thread in self._threads:
            thread.start()

    async def rows(self, model: Model, output: str, tokens: Tokens) -> Array:
        """An output that has a row for each sequence.

        A large request joins the queue again for each of its pieces, so it does not hold up those behind it.
        """
        parts = []
        for arguments in _within(model.arguments_for(tokens), self._budget):
            answer = asyncio.get_running_loop().create_future()
            piece = _Piece(model, output, arguments, int(arguments["offsets"][-1]), answer)
            with self._changed:
                self._waiting.append(piece)
                self._wake_one()
            try:
                parts.append(await answer)
            except asyncio.CancelledError:
                with self._changed, contextlib.suppress(ValueError):  # A core may have taken it.
                    self._waiting.remove(piece)
                raise
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def close(self) -> None:
        """The batches that are running end first."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _has_work(self) -> bool:
        return bool(self._waiting and self._free_cores)

    def _wake_one(self) -> None:
        if self._has_work():
            self._changed.notify()

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """Its pieces go when it returns, and with them a model that has been swapped out."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_work() or self._is_closed)
            if self._is_closed:
                return False
            cores, tokens = self._share()
            batch = self._take(min(tokens, self._budget))
            self._free_cores -= cores
            self._wake_one()
        model = copy.copy(batch[0].model)
        model.threads = cores
        outcomes = self._outcomes(model, batch)
        with self._changed:
            self._free_cores += cores
        with contextlib.suppress(RuntimeError):  # A second Ctrl-C closes the loop without waiting.
            batch[0].answer.get_loop().call_soon_threadsafe(_deliver, batch, outcomes)
        return True

    def _share(self) -> tuple[int, int]:
        """The cores for the next batch, and its most tokens: one core and its share, if every free one can get that."""
        waiting = sum(piece.tokens for piece in self._waiting)
        share = -(-waiting // self._free_cores)
        is_even = len(self._waiting) >= self._free_cores and self._waiting[0].tokens <= 1.5 * share
        return (1, share) if is_even and share >= _FEWEST_OWN_TOKENS else (self._free_cores, waiting)

    def _take(self, tokens: int) -> list[_Piece]:
        first = self._waiting.popleft()
        batch, room = [first], tokens - first.tokens
        while self._waiting:
            following = self._waiting[0]
            if following.model is not first.model or following.output != first.output or following.tokens > room:
                break
            room -= following.tokens
            batch.append(self._waiting.popleft())
        return batch

    def _outcomes(self, model: Model, batch: list[_Piece]) -> Sequence[Array | Exception]:
        try:
            return self._compute(model, batch)
        except Exception as error:
            if len(batch) == 1:
                return [error]
        # Only the piece that is at fault fails.
        return [self._outcomes(model, [piece])[0] for piece in batch]

    def _compute(self, model: Model, batch: list[_Piece]) -> list[Array]:
        started = time.perf_counter()
        arguments = _joined([piece.arguments for piece in batch])
        rows = model(**arguments, output=batch[0].output)
        self.lengths.add({"offsets": read_offsets("offsets", arguments["offsets"])}, len(rows))
        self._observe(len(rows), int(arguments["offsets"][-1]), time.perf_counter() - started)
        bounds = itertools.accumulate((len(piece.arguments["offsets"]) - 1 for piece in batch), initial=0)
        return [rows[start:stop] for start, stop in itertools.pairwise(bounds)]


def _deliver(batch: list[_Piece], outcomes: Sequence[Array | Exception]) -> None:
    for piece, outcome in zip(batch, outcomes, strict=True):
        if piece.answer.cancelled():
            continue
        if isinstance(outcome, Exception):
            piece.answer.set_exception(outcome)
        else:
            piece.answer.set_result(outcome)


def _within(tokens: Tokens, budget: int) -> Iterator[Tokens]:
    """Runs of whole sequences."""
    offsets = tokens["offsets"]
    if offsets[-1] <= budget:
        yield tokens
        return
    start = 0
    while start < len(offsets) - 1:
        stop = max(start + 1, int(np.searchsorted(offsets, offsets[start] + budget, side="right")) - 1)
        yield part_of(tokens, start, stop)
        start = stop


def _joined(parts: list[Tokens]) -> Tokens:
    """An optional input that only some parts have is 0 in the others, as the model would make it."""
    if len(parts) == 1:
        return parts[0]
    offsets = [0]
    for part in parts:
        before = offsets[-1]
        offsets += [before + end for end in part["offsets"].tolist()[1:]]
    joined = {"offsets": np.array(offsets, np.int64)}
    for name in set().union(*parts) - {"offsets"}:
        joined[name] = np.concatenate(
            [part[name] if name in part else np.zeros(part["offsets"][-1], np.int64) for part in parts]
        )
    return joined
