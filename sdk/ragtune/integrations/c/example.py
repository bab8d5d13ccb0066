"""A bundle's example.c: one call on a small batch of made-up values."""

from __future__ import annotations

import itertools
import math
import textwrap
from string import Template

from ragtune.integrations.c.compiling import SOURCES
from ragtune.integrations.c.contents import Contents
from ragtune.integrations.c.literals import quoted
from ragtune.runtime.arguments import ArgumentLayout, Batch
from ragtune.runtime.manifest import Argument, Signature

_LENGTHS = (3, 5)
_SIZE = 8
"""Of each dimension that a call gives. A table of pages with this many columns has room for those lengths."""


def example_source(contents: Contents) -> str:
    signature = contents.signature
    longest = _LENGTHS[-1] if contents.max_length is None else contents.max_length
    lengths = itertools.islice(itertools.cycle(min(each, longest) for each in _LENGTHS), signature.segments or 2)
    offsets = list(itertools.accumulate(lengths, initial=0))
    # With no inputs to give them, a batch takes every size by name.
    by_name = Signature(inputs=(), offsets=signature.offsets, outputs=signature.outputs, sizes=signature.sizes)
    batch = Batch(by_name, dict.fromkeys(signature.offsets, offsets) | dict.fromkeys(signature.sizes, _SIZE), {})

    def made_up(argument: Argument) -> str:
        count = math.prod(ArgumentLayout(argument, signature).shape(batch))
        below = int(batch.extents(argument.index_into).min()) if argument.index_into else 2
        return f"made_up({quoted(argument.name)}, {argument.dtype.upper()}, {count}, {below}),"

    needed = [each for each in signature.inputs if each.name not in contents.optional]
    weights = [made_up(each) for each in needed if each.constant]
    arrays = [made_up(each) for each in needed if not each.constant]
    integers = [f"{{{quoted(contents.name_of(name))}, offsets, sizeof offsets}}," for name in signature.offsets]
    integers += [f"{{{quoted(contents.name_of(name))}, &size, sizeof size}}," for name in signature.sizes]
    constants = textwrap.wrap(f"const int64_t offsets[] = {{{', '.join(map(str, offsets))}}};", 116)
    constants += [f"const int64_t size = {_SIZE};"] if signature.sizes else []
    outputs = [each for each in signature.outputs if not contents.model or each.name == contents.model.main_output]
    binding = Template((SOURCES / "example_binding.in").read_text()).substitute(weights=_indented(weights, 2))
    return Template((SOURCES / "example.c.in").read_text()).substitute(
        binding=binding if weights else "",
        constants=_indented(constants, 1),
        inputs=_indented([*arrays, *integers], 2),
        array_count=len(arrays),
        outputs=_indented([f"{{{quoted(each.name)}, NULL, 0}}," for each in outputs], 2),
        output_types=", ".join(each.dtype.upper() for each in outputs),
    )


def _indented(lines: list[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)
