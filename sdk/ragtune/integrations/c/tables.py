"""The one generated file of an exported library: the `table` of table.h, and the bytes of the bundle's libraries."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from ragtune.integrations.c.contents import Contents, ModelContents
from ragtune.integrations.c.folders import LIBRARY_MARK
from ragtune.integrations.c.header import OFFSETS_TYPE, size_type, type_and_shape
from ragtune.integrations.c.literals import array_of, quoted, structure
from ragtune.limits import MAX_INTEGER
from ragtune.runtime import arm
from ragtune.runtime.chunking import Chunking
from ragtune.runtime.executors.cpu import preference
from ragtune.runtime.executors.cpu.convention import POOL_THREADS, idle_frame
from ragtune.runtime.manifest import Argument, Manifest, Signature

_NONE = "NONE"
# The assembler reads a library's file far sooner than the compiler would read its bytes as numbers.
_EMBEDDED = """\
__asm__(".pushsection .rodata\\n start_{0}: .incbin \\"{0}\\"\\n end_{0}:\\n .popsection");
__attribute__((visibility("hidden"))) extern const char start_{0}[], end_{0}[];
"""


def table_source(contents: Contents, threads: int | None) -> str:
    signature, chunkings = contents.signature, contents.model.chunkings if contents.model else {}
    inputs = [
        *(_argument(each, contents, each.name in contents.optional) for each in signature.inputs),
        *(_integers(contents.name_of(name), "OFFSETS", OFFSETS_TYPE) for name in signature.offsets),
        *(_integers(contents.name_of(name), "SIZE", size_type(name, contents)) for name in signature.sizes),
    ]
    table = structure(
        mark=quoted(LIBRARY_MARK),
        input_count=len(inputs),
        output_count=len(signature.outputs),
        kernel_count=len(contents.kernels),
        inputs=array_of("Argument", inputs),
        outputs=array_of("Argument", (_argument(each, contents) for each in signature.outputs)),
        kernels=array_of("Kernel", (_kernel(each.manifest, chunkings) for each in contents.kernels)),
        segments=_NONE if signature.segments is None else signature.segments,
        max_length=_NONE if contents.max_length is None else contents.max_length,
        max_size=MAX_INTEGER,
        threads=threads,
        max_threads=POOL_THREADS,
        model=array_of("Model", [_model(contents.model, contents)]) if contents.model else None,
    )
    digests = sorted({digest for kernel in contents.kernels for digest in kernel.binaries})
    return f'#include "table.h"\n{"".join(map(_EMBEDDED.format, digests))}const Table table = {table};\n'


def _integers(name: str, layout: str, shape: str) -> str:
    return structure(name=quoted(name), shape=quoted(shape), type="INT64", layout=layout)


def _input_number(dim: str, signature: Signature) -> int:
    return len(signature.inputs) + (*signature.offsets, *signature.sizes).index(dim)


def _extents(dims: Collection[int | str], signature: Signature) -> str:
    each = (
        structure(fixed=dim) if isinstance(dim, int) else structure(input=_input_number(dim, signature)) for dim in dims
    )
    return array_of("Extent", each)


def _argument(argument: Argument, contents: Contents, optional: bool = False) -> str:
    signature = contents.signature
    return structure(
        name=quoted(argument.name),
        shape=quoted(type_and_shape(argument, contents)),
        type=argument.dtype.upper(),
        layout=argument.layout.upper(),
        rank=len(argument.dims),
        dims=_extents(argument.dims, signature),
        optional=optional,
        bits=argument.bits,
        index_into=_extents([argument.index_into], signature) if argument.index_into else None,
        skip=None if argument.skip is None else array_of("int64_t", [argument.skip]),
        page_size=argument.pages[1] if argument.pages else None,
        page_offsets=_input_number(argument.pages[0], signature) if argument.pages else None,
    )


def _kernel(manifest: Manifest, chunkings: Mapping[str, Chunking]) -> str:
    def bits_of(names: Collection[str]) -> int:
        return sum(1 << at for at, each in enumerate(manifest.signature.inputs) if each.name in names)

    order = sorted({preference(library, foreign) for library in manifest.libraries for foreign in (False, True)})
    libraries = []
    for library in manifest.libraries:
        target, chunking = library.target, chunkings.get(library.target.device_class)
        libraries.append(
            structure(
                start=f"start_{library.digest}",
                end=f"end_{library.digest}",
                device_class=quoted(target.device_class),
                cpu_name=quoted(arm.numbered_model(target.model, target.extensions)),
                flags=array_of("const char *", [*map(quoted, library.flags), 0]),
                own_rank=order.index(preference(library, foreign=False)),
                foreign_rank=order.index(preference(library, foreign=True)),
                threads=library.threads,
                packs=bits_of(library.packs),
                reads=bits_of(library.reads),
                chunking=array_of("Chunking", [_chunking(chunking)]) if chunking else None,
            )
        )
    return structure(
        library_count=len(libraries),
        libraries=array_of("Library", libraries),
        frame_slots=len(idle_frame(manifest.signature, {})),
    )


def _chunking(chunking: Chunking) -> str:
    return structure(chunk_tokens=chunking.chunk_tokens, threads_take_chunks=chunking.threads_take == "chunks")


def _model(model: ModelContents, contents: Contents) -> str:
    steps, weights = model.steps, model.weights
    numbers = {name: at for at, name in enumerate(steps.values)}
    calls = []
    for call in steps.calls:
        kernel = model.kernel_numbers.index(call.kernel)
        signature = contents.kernels[kernel].manifest.signature
        calls.append(
            structure(
                kernel=kernel,
                output=numbers[call.output],
                input_count=len(signature.inputs),
                inputs=array_of("int", (numbers[call.inputs[each.name]] for each in signature.inputs)),
                by_sequence=steps.is_by_sequence(call, signature),
            )
        )
    positions = [
        structure(
            value=numbers[rule.name],
            ids=_NONE if rule.ids is None else numbers[rule.ids],
            start=rule.start,
            pad_id=rule.pad_id,
        )
        for rule in steps.positions
    ]
    return structure(
        value_count=len(numbers),
        call_count=len(calls),
        positions_count=len(positions),
        buffer_count=steps.buffer_count,
        values=array_of("Value", (_value(name, model, numbers) for name in numbers)),
        calls=array_of("KernelCall", calls),
        positions=array_of("Positions", positions),
        input_values=array_of("int", (numbers[each.name] for each in steps.inputs)),
        output_values=array_of("int", (numbers[name] for name in steps.outputs.values())),
        chunking=_chunking(Chunking()),
        weights=structure(header=quoted(weights.header), bytes=weights.size, crc=weights.crc()),
    )


def _value(name: str, model: ModelContents, numbers: Mapping[str, int]) -> str:
    value = model.steps.values[name]
    if value.rows:
        return structure(
            token_bytes=value.row_bytes if value.rows == "T" else 0,
            segment_bytes=value.row_bytes if value.rows == "B" else 0,
            slot=_NONE if value.slot is None else value.slot,
        )
    parameter = structure(
        start=model.weights.start_of(name),
        count=math.prod(value.sizes),
        stored=(value.stored or value.dtype).upper(),
        type="FLOAT32" if value.stored else value.dtype.upper(),
        scales=numbers[value.scales] if value.scales else _NONE,
    )
    return structure(slot=_NONE, parameter=array_of("Parameter", [parameter]))
