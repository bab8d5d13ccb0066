"""An assembly: a model's graph with one library for each kernel, and without its weights.

It is to a model's trial what a one-library bundle is to any other: small, stored by its digest, and the very thing
that was checked. The weights, the probes and the tokenizer are named by the digests of their pieces.
"""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from ragtune.errors import InputError
from ragtune.limits import MAX_UNPACKED_BYTES
from ragtune.operators import Operator
from ragtune.runtime.archive import write_archive
from ragtune.runtime.bundle import read_bundle
from ragtune.runtime.steps import Steps
from ragtune.runtime.text_settings import Text
from wire.messages import Digest

PIECE_BYTES = 4 << 20
TOKENIZER_VERSION = 2
"""Raise it when the same files give another tokenizer. A stored model is then imported again for its next job."""


class ModelGraph(BaseModel):
    """A model, compiled for one precision."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kernels: tuple[Operator, ...]
    steps: Steps
    text: Text | None
    parameters: tuple[Digest, ...]
    probes: tuple[Digest, ...]
    tokenizer: tuple[Digest, ...]
    tokenizer_version: int = 1
    samples: tuple[Digest, ...] = ()
    """Those that it was calibrated with."""

    @property
    def pieces(self) -> set[str]:
        return {*self.parameters, *self.probes, *self.tokenizer, *self.samples}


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
