"""Loading a shared library from memory, which works where no folder is both writable and executable."""

from __future__ import annotations

import ctypes
import os
from typing import BinaryIO

_CLOSE_ON_EXEC = 1


def memory_file(content: bytes) -> BinaryIO:
    """An open file that is in no folder. The C library makes it, since conda-forge's Python has no such call."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"ragtune", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    file = os.fdopen(descriptor, "wb")
    file.write(content)
    file.flush()
    return file


def open_library(binary: bytes) -> ctypes.CDLL:
    """Raises OSError. No descriptor stays open, so a server may close all of its own when it forks."""
    with memory_file(binary) as file:
        # The loader takes two libraries with one path for the same, and descriptors' numbers are used again.
        # So the path spells the file's inode, in steps that lead nowhere.
        detour = "".join("./" if bit == "1" else "/" for bit in f"{os.fstat(file.fileno()).st_ino:b}")
        return ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")
