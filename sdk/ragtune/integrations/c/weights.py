"""The file `weights`: two lines that say what it is and whose, and then the bundle's parameters as they are stored."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

from ragtune.runtime.mapping import release
from ragtune.runtime.model_bundle import PARAMETERS, ModelReader

TITLE = "ragtune weights\n"
_PIECE = 1 << 22


class WeightsFile:
    def __init__(self, reader: ModelReader) -> None:
        self._parameters = reader.parameters()
        self.header = f"{TITLE}{reader.manifest.digests[PARAMETERS]}\n"
        self._content = self._parameters.content
        self.size = len(self.header) + len(self._content)

    def start_of(self, name: str) -> int:
        return len(self.header) + self._parameters.start_of(name)

    def crc(self) -> int:
        crc = 0
        for piece in self.pieces():
            crc = zlib.crc32(piece, crc)
        return crc

    def pieces(self) -> Iterator[bytes]:
        yield self.header.encode()
        for start in range(0, len(self._content), _PIECE):
            piece = self._content[start : start + _PIECE]
            yield piece.tobytes()
            release(piece)
