"""Files, and members of a zip, as arrays of bytes that take no memory until they are read."""

from __future__ import annotations

import io
import mmap
import struct
import zipfile
from typing import IO

import numpy as np

from ragtune.runtime.arrays import Array
from ragtune.runtime.memory import address_of

LOCAL_HEADER = struct.Struct("<26xHH")
"""What comes before a member of a zip. It ends with the lengths of the name and the extra field that follow it."""


def map_file(file: IO[bytes]) -> Array:
    """The array outlives the file."""
    if isinstance(file, io.BytesIO):
        return np.frombuffer(file.getvalue(), np.uint8)
    if not file.seek(0, io.SEEK_END):
        return np.empty(0, np.uint8)
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def map_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    """A compressed one is read into memory."""
    with archive.open(member) as file:  # This checks its header.
        if member.compress_type != zipfile.ZIP_STORED:
            return np.frombuffer(file.read(member.file_size), np.uint8)
    assert archive.fp
    content = map_file(archive.fp)
    start = member.header_offset + LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack_from(content.data, member.header_offset))
    return content[start : start + member.file_size]


def mapping_of(values: Array) -> mmap.mmap | None:
    """The mapped file that an array is a view of."""
    base: object = values
    while isinstance(base, np.ndarray):
        base = base.base
    return base.obj if isinstance(base, memoryview) and isinstance(base.obj, mmap.mmap) else None


def release(values: Array) -> None:
    """Give back the memory that reading a view of a mapped file took. The view stays valid."""
    if (pages := mapping_of(values)) and values.size and not values.flags.writeable:
        start = address_of(values) - address_of(np.frombuffer(pages, np.uint8))
        pages.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, values.nbytes + start % mmap.PAGESIZE)
