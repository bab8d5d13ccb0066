"""The functions that a library's Triton source defines, for its compiler or its interpreter."""

from __future__ import annotations

import importlib
import linecache
from typing import Any

from ragtune.errors import InputError
from ragtune.runtime.archive import digest_of


def triton_library() -> Any:
    try:
        return importlib.import_module("triton")
    except ImportError as error:
        raise InputError(f"this needs Triton: pip install 'ragtune[cuda]' ({error})") from None


def functions_in(source: str) -> dict[str, Any]:
    """Triton reads a function's text back through `inspect`, which looks in `linecache`."""
    triton, name = triton_library(), f"ragtune-{digest_of(source.encode())[:16]}.py"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    found: dict[str, Any] = {"__name__": "kernels"}
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False
        exec(compile(source, name, "exec", dont_inherit=True), found)
    return found
