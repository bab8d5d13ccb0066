"""The file that a model came from, kept within reach for a pickle, and out of memory."""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile

from ragtune.errors import BundleError
from ragtune.runtime.archive import Source
from ragtune.runtime.model_bundle import ModelManifest, read_model_manifest

_WORTH_MAPPING = 1 << 20
"""A smaller bundle stays in memory, since a mapping holds a file descriptor."""


class KeptBundle:
    """A mapping outlives its file's name, so the file may be removed, or replaced by another."""

    def __init__(self, source: Source, manifest: ModelManifest) -> None:
        self._name = "the bundle" if isinstance(source, bytes) else os.path.abspath(source)
        self._content = _spilled(source) if isinstance(source, bytes) else _mapped(source)
        self._manifest = manifest

    def read(self) -> bytes:
        content = self._content
        # Reading a mapping past the end of its file would kill the process.
        if isinstance(content, bytes) or content.size() == len(content):
            whole = content[:]
            if isinstance(content, mmap.mmap):
                content.madvise(mmap.MADV_DONTNEED)
            # The manifest has the digest of every other member, and loading checks those.
            with contextlib.suppress(BundleError):
                if read_model_manifest(whole) == self._manifest:
                    return whole
        raise BundleError(f"{self._name} has been overwritten since this model was loaded from it: load it again")


def _mapped(path: str | os.PathLike[str]) -> bytes | mmap.mmap:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size < _WORTH_MAPPING:
            return file.read()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _spilled(content: bytes) -> bytes | mmap.mmap:
    """In a temporary file with no name. Where none can be written, the model must still load."""
    if len(content) >= _WORTH_MAPPING:
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
            file.write(content)
            file.flush()
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return content
