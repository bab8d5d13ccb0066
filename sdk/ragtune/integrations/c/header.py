"""A bundle's ragtune_bundle.h. Its declarations are always the same, and its first comment states the arguments."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from string import Template

from ragtune.integrations.c.compiling import SOURCES
from ragtune.integrations.c.contents import Contents
from ragtune.integrations.c.folders import HEADER
from ragtune.integrations.c.literals import escaped, quoted
from ragtune.runtime.manifest import Argument

OFFSETS_TYPE = "int64[B + 1]"
_WIDTH = 117


def type_and_shape(argument: Argument, contents: Contents) -> str:
    """As in "float32[offsets[B], 64]", where B is the number of segments."""

    def extent(dim: int | str) -> str:
        if isinstance(dim, int):
            return str(dim)
        name = contents.name_of(dim)
        if dim not in contents.signature.offsets:
            return name
        return f"{name}[B]" if argument.layout == "packed" else f"length({name}, b)"

    dims = [extent(dim) for dim in argument.dims]
    if argument.layout == "triangle":
        return f"{argument.dtype}, for each segment b in turn a triangle of side {dims[0]}, packed by rows"
    if argument.layout == "flat":
        return f"{argument.dtype}[{', '.join(dims)}] for each segment b in turn"
    if argument.layout == "per_segment":
        dims.insert(0, "B")
    return f"{argument.dtype}[{', '.join(dims)}]" if dims else f"one {argument.dtype}"


def size_type(name: str, contents: Contents) -> str:
    signature = contents.signature
    users = [each.name for each in (*signature.inputs, *signature.outputs) if name in each.dims]
    return f"one int64, a size in the shape of {' and '.join(users)}" if users else "one int64, a size"


def header_source(contents: Contents, threads: int | None) -> str:
    comment = "\n".join(f" * {line}".rstrip() for line in _lines(contents, threads))
    return Template((SOURCES / HEADER).read_text()).substitute(arguments=comment)


def _lines(contents: Contents, threads: int | None) -> Iterator[str]:
    signature = contents.signature
    classes = sorted({each.target.device_class for kernel in contents.kernels for each in kernel.manifest.libraries})
    count = str(threads) if threads else "as many as it was tuned for, or as the process has CPUs if those are fewer"
    about = (
        f"It holds {contents.title}, for Linux on {contents.arch}: {', '.join(classes)}. Threads by default: {count}."
    )
    yield from textwrap.wrap(about, _WIDTH, break_on_hyphens=False)
    yield ""
    yield "B is the number of " + ("sequences" if contents.model else "segments") + _limits(contents)
    if any(each.layout in ("flat", "triangle") for each in (*signature.inputs, *signature.outputs)):
        yield "length(offsets, b) is offsets[b + 1] - offsets[b]."
    yield from ("", "Inputs:")
    inputs = {each.name: _described(each, contents, each.name in contents.optional) for each in signature.inputs}
    inputs |= {contents.name_of(name): OFFSETS_TYPE for name in signature.offsets}
    inputs |= {contents.name_of(name): size_type(name, contents) for name in signature.sizes}
    yield from _columns(inputs)
    yield ""
    yield "Outputs, of which a call computes those that it is given:" if contents.model else "Outputs, all needed:"
    yield from _columns({each.name: _described(each, contents) for each in signature.outputs})


def _limits(contents: Contents) -> str:
    if contents.signature.segments is not None:
        return f", which must be {contents.signature.segments}."
    return "." if contents.max_length is None else f". No sequence may have more than {contents.max_length} tokens."


def _columns(descriptions: Mapping[str, str]) -> Iterator[str]:
    width = max(len(quoted(name)) for name in descriptions)
    for name, description in descriptions.items():
        yield f"    {quoted(name):{width}}  {escaped(description)}"


def _described(argument: Argument, contents: Contents, optional: bool = False) -> str:
    notes = [type_and_shape(argument, contents)]
    if into := argument.index_into:
        bound = contents.name_of(into) if isinstance(into, str) else str(into)
        bound = f"the segment's length in {bound}" if into in contents.signature.offsets else bound
        notes.append(f"each from 0 to below {bound}" + ("" if argument.skip is None else f", or {argument.skip}"))
    if argument.pages:
        notes.append(f"row b lists the pages, of {argument.pages[1]} rows, of segment b in {argument.pages[0]}")
    if argument.bits:
        notes.append(f"each from {-(1 << argument.bits - 1)} to {(1 << argument.bits - 1) - 1}")
    if argument.constant:
        notes.append("a weight, best given to ragtune_bind")
    if argument.updated:
        notes.append("written only in some places, and the others keep what they hold")
    if optional:
        notes.append("zeros if it is left out")
    return "; ".join(notes)
