"""What `load` returns for a whole model."""

from __future__ import annotations

import copy
import functools
import pkgutil
from array import array
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np

from ragtune.errors import InputError
from ragtune.runtime import autograd
from ragtune.runtime.arrays import Array, like
from ragtune.runtime.bundle import Source
from ragtune.runtime.executors.base import get_executor
from ragtune.runtime.executors.cpu import thread_count
from ragtune.runtime.kept_bundle import KeptBundle
from ragtune.runtime.manifest import Library
from ragtune.runtime.memory import ReusedMemory
from ragtune.runtime.model_bundle import TOKENIZER, LooseModel, ModelReader, open_model
from ragtune.runtime.model_inputs import prepare
from ragtune.runtime.offload import OffloadedSequence
from ragtune.runtime.recorder import LengthRecord
from ragtune.runtime.stream import Stage, pipeline
from ragtune.runtime.text_methods import TextMethods


class CallSequence(Protocol):
    """A model's kernels and weights, loaded on a device."""

    libraries: dict[int, Library]

    def run(
        self,
        calls: Sequence[int],
        given: Mapping[str, Array],
        results: Mapping[str, Array],
        offsets: array[int],
        threads: int,
        timed: bool = False,
    ) -> dict[int, float]: ...


class Model(TextMethods):
    """A tuned model. Call it with packed inputs and `offsets`, by name, from any number of threads."""

    def __init__(self, source: Source | LooseModel, threads: int | None = None, device: str = "cpu") -> None:
        with open_model(source) as reader:
            self.manifest, self.steps = reader.manifest, reader.steps
            self.sequence = self._sequence(reader, threads, device)
            self.accelerators: list[Any] = self.sequence.devices if isinstance(self.sequence, OffloadedSequence) else []
            """The devices that take part, each with its `cycles` so far and its `transport.timing`."""
            super().__init__(self.manifest.text, reader.read(TOKENIZER) if TOKENIZER in self.manifest.digests else None)
            self._bundle = None if isinstance(source, LooseModel) else KeptBundle(source, self.manifest)
        self._threads_asked, self.device = threads, device
        self.libraries = [library for _, library in sorted(self.sequence.libraries.items())]
        tuned = max((library.threads for library in self.libraries), default=1)
        self.threads = thread_count(threads, tuned)
        self.inputs = tuple(each.name for each in self.steps.inputs)
        self.outputs = tuple(self.steps.outputs)
        self._memory, self._calls_for = ReusedMemory(), functools.cache(self.steps.calls_for)
        self._record: LengthRecord | None = None

    def _sequence(self, reader: ModelReader, threads: int | None, device: str) -> CallSequence:
        if reader.steps.offloaded:
            return OffloadedSequence(reader, threads, device)
        if (name := get_executor(device).sequence) is None:
            raise InputError(f"this model was tuned for no accelerator, so it does not run on {device}")
        sequence: CallSequence = pkgutil.resolve_name(name)(reader, threads, device)
        return sequence

    def __repr__(self) -> str:
        names = ", ".join((*self.inputs, "offsets"))
        return f"<ragtune.Model ({names}) -> {', '.join(self.outputs)}, threads={self.threads}>"

    def __copy__(self) -> Self:
        model = object.__new__(type(self))
        vars(model).update(vars(self))
        return model

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Nothing changes the weights, so a copy shares them."""
        model = copy.copy(self)
        model._record = None
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.read_bundle(), self._threads_asked, self.device)

    def read_bundle(self) -> bytes:
        """The bundle that it was loaded from, even if that file has since been removed or replaced."""
        if self._bundle is None:
            raise InputError("this model's parameters are not in its bundle, so it cannot be pickled or saved")
        return self._bundle.read()

    def __call__(self, /, *positional: object, output: str | Sequence[str] | None = None, **arguments: Any) -> Any:
        """The first output, or the one named, as the kind of array that the inputs are. Several names give a tuple.

        Only the kernels that those outputs need are run.
        """
        if positional:
            names = ", ".join(f"{name}=..." for name in (*self.inputs, "offsets"))
            raise InputError(f"give the arguments by name: {names}")
        several = isinstance(output, list | tuple)
        wanted = output if several else [self.outputs[0] if output is None else output]
        results = autograd.call(lambda: _like_inputs(self._run(arguments, wanted)[0], arguments), arguments.values())
        return tuple(results) if several else results[0]

    def profile(self, /, output: str | Sequence[str] | None = None, **arguments: Any) -> list[float]:
        """Compute every output, or those named, and return the seconds that each of `steps.calls` took.

        For an accelerator's call they are its cycles at its clock, and so simulated unless it is a board.
        """
        wanted = [output] if isinstance(output, str) else output or self.outputs
        seconds = self._run(arguments, wanted, timed=True)[1]
        return [seconds.get(number, 0.0) for number in range(len(self.steps.calls))]

    def stream(
        self,
        items: Iterable[Any],
        *,
        before: Callable[[Any], Mapping[str, Any]] | None = None,
        after: Callable[[Any], Any] | None = None,
        output: str | Sequence[str] | None = None,
        depth: int = 4,
    ) -> Generator[Any, None, None]:
        """`after(model(**before(item)))` for each item, in order, with all the stages running at once.

        While an accelerator works on one batch, the CPU's kernels work on the next. At most `depth` items are under
        way. An error in any stage is raised here, after the results that come before it.
        """
        if isinstance(depth, bool) or not isinstance(depth, int) or depth < 1:
            raise InputError(f"depth must be a whole number from 1, not {depth!r}")

        def compute(batch: Any) -> Any:
            if not isinstance(batch, Mapping):
                raise InputError(f"a batch must be a dict of the model's arguments, not {type(batch).__name__}")
            return self(**{"output": output, **batch})

        stages = [before and Stage(before), Stage(compute, 1 + bool(self.accelerators)), after and Stage(after)]
        return pipeline(items, [stage for stage in stages if stage], depth)

    def record_lengths(self) -> LengthRecord:
        """Count the lengths of this model's calls from now on, in tokens. Asking again gives the same record."""
        if self._record is None:
            self._record = LengthRecord(["offsets"], None)
        return self._record

    def _compute(self, arguments: Mapping[str, Any], output: str) -> Array:
        return self._run(arguments, [output])[0][0]

    def _run(
        self, arguments: Mapping[str, Any], names: Any, timed: bool = False
    ) -> tuple[list[Array], dict[int, float]]:
        for name in names:
            if name not in self.outputs:
                raise InputError(f"output must be one of {', '.join(self.outputs)}, not {name!r}")
        given, offsets = prepare(self.steps, arguments)
        wanted = [self.steps.outputs[name] for name in names]
        computed = {}
        for name in sorted(set(wanted) - given.keys()):
            value = self.steps.values[name]
            computed[name], _ = self._memory.take(value.shape(offsets), np.dtype(value.dtype))
        seconds = self.sequence.run(self._calls_for(tuple(computed)), given, computed, offsets, self.threads, timed)
        if self._record is not None and not timed:
            self._record.add({"offsets": offsets}, len(offsets) - 1)
        return [computed[name] if name in computed else given[name].copy() for name in wanted], seconds


def _like_inputs(results: list[Array], arguments: Mapping[str, Any]) -> list[Any]:
    for name, value in arguments.items():
        if name != "offsets" and hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return [like(value, result) for result in results]
    return results
