"""From checked assemblies to the file that users get."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO

from sqlalchemy.orm import Session

from db import blobs, workloads
from db.models import Workload
from ragtune.errors import InputError
from ragtune.runtime.bundle import merge_bundles, read_bundle
from ragtune.runtime.model_bundle import ModelParts
from service.errors import NotFound
from service.models.importing import COMPILED_OTHERWISE, earlier_pieces
from service.models.variants import graph_of
from service.policies.base import Binaries
from wire.assembly import read_assembly


def write_bundle(session: Session, workload: Workload, parts: Binaries, file: IO[bytes]) -> None:
    """`parts` are assemblies, each with its provenance. The tokenizer is the upload's, which may be a later one."""
    uploaded = graph_of(session, workload.operator)  # A result from a history needs its model uploaded again.
    assemblies = [read_assembly(assembly) for assembly, _ in parts]
    graph = assemblies[0].graph
    if any(assembly.graph.steps != graph.steps for assembly in assemblies):
        if workload.operator.get("quality"):
            raise InputError("each device class has its own precisions for this quality: name one as the device")
        raise NotFound(COMPILED_OTHERWISE)
    parameters: Iterator[bytes] = (blobs.get(session, digest) for digest in graph.parameters)
    if not all(blobs.has(session, digest) for digest in set(graph.parameters) - set(uploaded.parameters)):
        parameters = earlier_pieces(session, workload.operator["digest"], graph)
    every = [(assembly, provenance) for assembly, (_, provenance) in zip(assemblies, parts, strict=True)]
    timed = [(assembly, provenance) for assembly, provenance in every if "seconds" in provenance]
    kernels = [  # A baseline would bring an accelerator a second design.
        merge_bundles(
            [(one.kernels[at], provenance) for one, provenance in (timed if at in graph.steps.offloaded else every)]
        )
        for at in range(len(graph.kernels))
    ]
    chunkings = {
        read_bundle(one.kernels[0]).manifest.libraries[0].target.device_class: one.graph.chunking
        for one in assemblies
        if one.graph.chunking
    }
    tokenizer = b"".join(blobs.get(session, digest) for digest in uploaded.tokenizer) or None
    model = ModelParts(
        workload.operator,
        graph.steps,
        kernels,
        uploaded.text,
        tokenizer,
        workloads.to_json(workload),
        chunkings,
        graph.plan,
    )
    model.write(file, parameters)
