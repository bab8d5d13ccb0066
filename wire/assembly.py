"""An assembly: a model's graph with one library for each kernel, and without its weights.

It is to a model's trial what a one-library bundle is to any other: small, stored by its digest, and the very thing
that was checked. The weights, the probes and the tokenizer are named by the digests of their pieces.
"""

from __future__ import annotations

import io
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from ragtune.errors import InputError
from ragtune.limits import MAX_UNPACKED_BYTES
from ragtune.operators import Operator
from ragtune.runtime.archive import write_archive
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.chunking import Chunking
from ragtune.runtime.steps import Steps
from ragtune.runtime.target import Target
from ragtune.runtime.text_settings import Text
from tuner.graph.quality.menu import Menu, some_steps
from tuner.space import KnobValue
from wire.messages import Digest

PIECE_BYTES = 4 << 20
TOKENIZER_VERSION = 3
"""Raise it when the same files give another tokenizer or `Text`. An upload is then imported again for a job."""


class ModelGraph(BaseModel):
    """A model, compiled for one precision, for one plan, or as a menu of all its plans."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kernels: tuple[Operator, ...]
    steps: Steps
    text: Text | None
    parameters: tuple[Digest, ...]
    probes: tuple[Digest, ...]
    tokenizer: tuple[Digest, ...]
    tokenizer_version: int = 1
    samples: tuple[Digest, ...] = ()
    """The calibration's file, or the texts as JSON."""
    lengths: dict[int, int] = {}
    """How many of the texts have each length."""
    held_out: tuple[Digest, ...] = ()
    """A `JudgedBatch` of the texts, on which every check measures the quality."""
    chunking: Chunking | None = None
    plan: dict[str, KnobValue] = {}
    """The knobs that picked it from a menu."""
    menu: Menu | None = None
    searched: tuple[Digest, ...] = ()
    """A menu's other `JudgedBatch`."""
    pieces_of: dict[str, tuple[Digest, ...]] = {}
    """A menu's parameters. A plan's file is a header, and then the pieces of those that it uses."""

    @property
    def pieces(self) -> set[str]:
        return {*self.parameters, *self.probes, *self.tokenizer, *self.samples, *self.held_out, *self.searched}

    @property
    def timed_outputs(self) -> tuple[str, ...]:
        return (self.text.main_output,) if self.text else tuple(self.steps.outputs)

    def timed_calls(self) -> Counter[int]:
        """How often those outputs call each kernel on tokens. A row for each sequence is next to no work."""
        steps = self.steps
        calls = [steps.calls[at] for at in steps.calls_for(steps.outputs[name] for name in self.timed_outputs)]
        on_tokens = [one for one in calls if any(steps.values[name].rows == "T" for name in (one.output, *one.reads))]
        return Counter(call.kernel for call in on_tokens or calls)

    def for_device(self, target: Target) -> ModelGraph:
        """A menu with only what this device has a use for. Any other graph stays as it is."""
        if self.menu is None:
            return self
        menu, calls = self.menu.for_device(target)
        return self.of_calls(calls, menu)[0]

    def of_calls(self, calls: Sequence[int], menu: Menu | None = None) -> tuple[ModelGraph, list[int]]:
        """The graph of some of a menu's calls, and the number that each of its kernels had."""
        steps, kernels = some_steps(self.steps, calls)
        fields = {"steps": steps, "kernels": tuple(self.kernels[at] for at in kernels), "menu": menu, "pieces_of": {}}
        return self.model_copy(update=fields), kernels


@dataclass(frozen=True)
class Assembly:
    graph: ModelGraph
    kernels: Sequence[bytes]
    """A bundle for each of the graph's kernels."""


def write_assembly(assembly: Assembly) -> bytes:
    """The same assembly always gives the same bytes."""
    kernels = {f"kernels/{at}": kernel for at, kernel in enumerate(assembly.kernels)}
    return write_archive({"graph.json": assembly.graph.model_dump_json().encode(), **kernels}, stored=kernels)


def read_assembly(data: bytes) -> Assembly:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        graph = ModelGraph.model_validate_json(archive.read("graph.json"))
        return Assembly(graph, [archive.read(f"kernels/{at}") for at in range(len(graph.kernels))])


def is_assembly(data: bytes) -> bool:
    return data[30:40] == b"graph.json"  # The name of a zip's first member.


def check_assembly(data: bytes) -> None:
    """For one that this service did not write. Raises InputError."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError("it is too large")
        assembly = read_assembly(data)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError) as error:
        raise InputError(f"a model's binary is damaged: {str(error).splitlines()[0]}") from None
    built = [read_bundle(kernel).manifest.operator.canonical() for kernel in assembly.kernels]
    if built != [kernel.canonical() for kernel in assembly.graph.kernels]:
        raise InputError("a model's binary holds kernels that are not its graph's")
