"""The file `weights`: two lines that say what it is and whose, and then the bundle's parameters as they are stored."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterator

from ragtune.runtime.mapping import release
from ragtune.runtime.memory import address_of
from ragtune.runtime.model_bundle import PARAMETERS, ModelReader
from ragtune.runtime.parameters import Parameters

TITLE = "ragtune weights\n"
_PIECE = 1 << 22


class WeightsFile:
    def __init__(self, reader: ModelReader) -> None:
        reader.parameters()  # This checks their digest.
        self.header = f"{TITLE}{reader.manifest.digests[PARAMETERS]}\n"
        self._content = reader.parameter_file()
        self._parameters = Parameters(self._content, reader.steps.parameters)
        self.size = len(self.header) + len(self._content)

    def start_of(self, name: str) -> int:
        return len(self.header) + address_of(self._parameters.stored(name)) - address_of(self._content)

    def crc(self) -> int:
        return functools.reduce(lambda crc, piece: zlib.crc32(piece, crc), self.pieces(), 0)

    def pieces(self) -> Iterator[bytes]:
        yield self.header.encode()
        for start in range(0, len(self._content), _PIECE):
            piece = self._content[start : start + _PIECE]
            yield piece.tobytes()
            release(piece)
