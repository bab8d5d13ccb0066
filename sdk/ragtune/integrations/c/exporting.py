"""`ragtune export BUNDLE --c DIR`."""

from __future__ import annotations

from pathlib import Path

from ragtune.files import FilePath
from ragtune.integrations.c import folders
from ragtune.integrations.c.compiling import SOURCES, compile_library
from ragtune.integrations.c.contents import read_contents
from ragtune.integrations.c.example import example_source
from ragtune.integrations.c.header import header_source
from ragtune.integrations.c.tables import table_source
from ragtune.runtime.archive import Source
from ragtune.runtime.executors.cpu.convention import POOL_THREADS
from ragtune.runtime.text_arguments import check_count


def export(
    bundle: Source, folder: FilePath, *, threads: int | None = None, device_class: str | None = None
) -> list[Path]:
    """Write a header, a shared library, a model's weights, an example and its Makefile. Returns the files written.

    `threads` is the count that the library uses unless its caller gives one. With `device_class`, it holds only that
    class's kernels and the baseline. Without, it holds all those of one architecture, and picks as it opens.
    """
    check_count("threads", threads)
    threads = threads and min(int(threads), POOL_THREADS)
    contents = read_contents(bundle, device_class)
    binaries = {digest: binary for kernel in contents.kernels for digest, binary in kernel.binaries.items()}
    files: dict[str, folders.Pieces] = {
        folders.HEADER: folders.signed(header_source(contents, threads), "/* {} */"),
        folders.LIBRARY: [compile_library(table_source(contents, threads), binaries, contents.arch)],
        **({folders.WEIGHTS: contents.model.weights.pieces()} if contents.model else {}),
        folders.EXAMPLE: folders.signed(example_source(contents), "/* {} */"),
        folders.MAKEFILE: folders.signed((SOURCES / "Makefile.in").read_text(), "# {}"),
    }
    return folders.write_export(Path(folder), files)
