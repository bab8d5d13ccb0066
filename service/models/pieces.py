"""Cutting what an import makes into pieces: files in a folder, named by their digests."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path

from ragtune.runtime.archive import digest_of
from ragtune.runtime.arrays import Array
from ragtune.runtime.mapping import release
from ragtune.runtime.parameters import layout_of
from ragtune.runtime.steps import Steps
from ragtune.runtime.tensor_file import bytes_of
from wire.assembly import PIECE_BYTES

Digests = tuple[str, ...]


def cut(folder: Path, content: bytes | memoryview) -> Digests:
    return _put(folder, (content[start : start + PIECE_BYTES] for start in range(0, len(content), PIECE_BYTES)))


def cut_file(folder: Path, path: Path) -> Digests:
    with path.open("rb") as file:
        return _put(folder, iter(functools.partial(file.read, PIECE_BYTES), b""))


def cut_tensor(folder: Path, values: Array) -> Digests:
    pieces = cut(folder, bytes_of(values).data)
    release(values)
    return pieces


def cut_parameters(folder: Path, steps: Steps, parameters: Mapping[str, Array]) -> Digests:
    """Their file. A large tensor has pieces of its own, so that the variants that have it share those."""
    header, order = layout_of(steps.parameters)
    pieces, small = list[str](), bytearray(header)
    for name in order:
        if parameters[name].nbytes < PIECE_BYTES // 4:
            small += bytes_of(parameters[name]).data
        else:
            pieces += [*cut(folder, bytes(small)), *cut_tensor(folder, parameters[name])]
            small.clear()
    return (*pieces, *cut(folder, bytes(small)))


def _put(folder: Path, pieces: Iterable[bytes | memoryview]) -> Digests:
    digests = []
    for piece in map(bytes, pieces):
        digests.append(digest_of(piece))
        if not (folder / digests[-1]).exists():
            (folder / digests[-1]).write_bytes(piece)
    return tuple(digests)
