"""Loading a shared library from memory, which works where no folder is both writable and executable."""

from __future__ import annotations

import ctypes
import os


def open_library(binary: bytes) -> ctypes.CDLL:
    """Raises OSError. No descriptor stays open, so a server may close all of its own when it forks."""
    with open(os.memfd_create("ragtune"), "wb") as file:
        file.write(binary)
        file.flush()
        # The loader takes two libraries with one path for the same, and descriptors' numbers are used again.
        # So the path spells the file's inode, in steps that lead nowhere.
        detour = "".join("./" if bit == "1" else "/" for bit in f"{os.fstat(file.fileno()).st_ino:b}")
        return ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")
