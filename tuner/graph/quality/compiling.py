"""From a graph to its menu."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import get_args

from ragtune.runtime.arrays import Array
from ragtune.runtime.steps import KernelCall
from tuner.graph.calibration import layer_errors
from tuner.graph.calls import CallOptions, CallTable
from tuner.graph.compiler import Compiled, as_compiled, narrow_tables
from tuner.graph.ir import TOKENS, Graph, Node, prune
from tuner.graph.passes import Watcher, run_passes
from tuner.graph.passes.fusion import FUSIONS, fuse_as
from tuner.graph.quality.menu import Arithmetic, Layer, Menu, Structure, Use, with_buffers
from tuner.graph.registry import find
from tuner.graph.smoothing import Smoothing, smooth
from tuner.graph.storage import narrow_tensors
from tuner.graph.weight_rounding import Grid

_SMOOTHINGS = 2


def compile_menu(
    graph: Graph, output: str, calibration: Mapping[str, Array], watch: Watcher | None = None
) -> tuple[Compiled, Menu]:
    """Quality is judged by `output`, so whatever that does not need stays in float32."""
    graph = smooth(run_passes(graph, watch, until="prune"), calibration, _SMOOTHINGS, get_args(Grid))
    if watch:
        watch("calibrate", graph)
    judged = prune(replace(graph, result=graph.output_values()[output]))
    anchors = [node for node in judged.nodes if _is_open(judged, node)]
    numbers = {node.name: number for number, node in enumerate(anchors)}
    fused = {fusion: fuse_as(graph, fusion) for fusion in FUSIONS}
    table, places = CallTable(graph), {node.name: at for at, node in enumerate(graph.nodes)}
    tables = narrow_tables(fused[FUSIONS[0]], "float32")
    operands = narrow_tensors(graph, judged.nodes, with_inputs=False)
    found: dict[str, tuple[int, KernelCall, Use]] = {}
    structures: dict[frozenset[str], Structure] = {}
    for storage, fusion in itertools.product(("float32", "bfloat16"), FUSIONS):
        structure, own = Structure(fusion=fusion, storage=storage), {}
        narrow = tables | (operands if storage == "bfloat16" else frozenset())
        for node in (node for node in fused[fusion].nodes if node.op == "kernel"):
            anchor = next((each for each in node.attrs["body"].nodes if each.name in numbers), None)
            layer = numbers[anchor.name] if anchor else None
            for arithmetic, smoothing in _choices(anchor):
                for grid in smoothing.weights if smoothing else [None]:
                    call = table.call(node, CallOptions(arithmetic.precision, smoothing, narrow, grid or "bytes"))
                    use = Use(structures=(), layer=layer, arithmetic=arithmetic, grid=grid)
                    own[call.model_dump_json() + use.model_dump_json()] = places[node.name], call, use
        if structures.setdefault(frozenset(own), structure) is structure:
            for key, entry in own.items():
                place, call, use = found.get(key, entry)
                found[key] = place, call, use.model_copy(update={"structures": (*use.structures, structure)})
    _, calls, uses = zip(*sorted(found.values(), key=lambda entry: entry[0]), strict=True)
    table.values |= with_buffers(table.values, calls, set(graph.output_values().values()))
    layers = tuple(
        Layer(name=node.origin or node.name, choices=tuple(arithmetic for arithmetic, _ in _choices(node)))
        for node in anchors
    )
    menu = Menu(layers=layers, structures=tuple(structures.values()), uses=uses)
    return as_compiled(fused[FUSIONS[0]], table, calls, layer_errors(judged)), menu


def _is_open(graph: Graph, node: Node) -> bool:
    return bool(find(node.op, "cheapest")) and graph.tensor_type(node.name).rows == TOKENS


def _choices(anchor: Node | None) -> Iterator[tuple[Arithmetic, Smoothing | None]]:
    yield Arithmetic(), None
    if anchor is None:
        return
    yield Arithmetic(precision="bfloat16"), None
    for smoothing in anchor.attrs.get("smoothings", [None]):
        yield Arithmetic(precision="int8", smoothing=smoothing and smoothing.strength), smoothing
