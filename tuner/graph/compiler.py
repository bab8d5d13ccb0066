"""From an imported graph to what a bundle needs: kernels to tune, steps and parameters. This never loads TVM."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ragtune.errors import InputError
from ragtune.operators import Operator
from ragtune.runtime.arrays import Array
from ragtune.runtime.steps import KernelCall, LayerError, ModelInput, Positions, Steps
from tuner.graph.calibration import calibrate, layer_errors
from tuner.graph.calls import CallOptions, CallTable
from tuner.graph.ir import SEGMENTS, Graph, Node
from tuner.graph.offload import offload_passes
from tuner.graph.passes import Pass, Watcher, run_passes
from tuner.graph.registry import find
from tuner.graph.smoothing import Smoothing, smooth
from tuner.graph.storage import narrow_tensors

PRECISIONS = ("float32", "bfloat16", "int8")
_LARGE_TABLE = 1 << 20


@dataclass(frozen=True)
class Compiled:
    kernels: tuple[Operator, ...]
    """Each distinct one, once."""
    steps: Steps
    parameters: Mapping[str, Array]
    """As the bundle stores them."""


def compile_graph(
    graph: Graph,
    precision: str = "float32",
    watch: Watcher | None = None,
    *,
    calibration: Mapping[str, Array] | None = None,
    accelerator: str | None = None,
    storage: str | None = None,
) -> Compiled:
    """`calibration` is a batch of the model's inputs, with its offsets. `storage` is for tensors between products."""
    if precision not in PRECISIONS:
        raise InputError(f"a model's precision must be one of {', '.join(PRECISIONS)}, not {precision}")
    if calibration is not None and precision != "int8":
        raise InputError(f"calibration picks scales for int8, and the precision is {precision}")
    if accelerator and precision != "int8":
        raise InputError(f"the {accelerator} computes in int8, and the precision is {precision}")
    errors: list[LayerError] = []

    def pick_scales(graph: Graph) -> Graph:
        graph = (calibrate if accelerator else smooth)(graph, calibration or {})
        errors.extend(layer_errors(graph))
        return graph

    extra = [Pass("calibrate", 62, pick_scales)] if calibration else []
    if accelerator:
        extra += offload_passes(accelerator)
    operands: set[str] = set()

    def watch_for_operands(name: str, graph: Graph) -> None:
        if storage and name == "prune":
            operands.update(narrow_tensors(graph, graph.nodes, with_inputs=True))
        if watch:
            watch(name, graph)

    graph = run_passes(graph, watch_for_operands, extra=extra)
    table, narrow, calls = CallTable(graph), narrow_tables(graph, precision) | operands, []
    for node in graph.nodes:
        if "accelerator" in node.attrs:
            calls.append(table.offloaded_call(node))
        elif node.op == "kernel":
            smoothing = next(iter(smoothings_in(node)), None)
            calls.append(table.call(node, CallOptions(_precision_of(node, precision), smoothing, narrow)))
    return as_compiled(graph, table, calls, tuple(errors))


def narrow_tables(graph: Graph, precision: str) -> frozenset[str]:
    """The tables that kernels read in bfloat16: those that came so, and below float32 a large vocabulary's."""
    found, others = set[str](), set[str]()
    for node, _ in _fused(graph):
        table = graph.parameters.get(node.inputs[0]) if node.op == "gather" else None
        if table is not None and node.inputs[1] in graph.inputs:
            if table.dtype.name == "bfloat16" or (precision != "float32" and table.size >= _LARGE_TABLE):
                found.add(node.inputs[0])
        else:
            others.update(node.inputs)
    return frozenset(found - others)


def smoothings_in(kernel: Node) -> tuple[Smoothing, ...]:
    return next((node.attrs["smoothings"] for node in kernel.attrs["body"].nodes if "smoothings" in node.attrs), ())


def as_compiled(
    graph: Graph, table: CallTable, calls: Sequence[KernelCall], errors: tuple[LayerError, ...] = ()
) -> Compiled:
    """`graph` is fused, and `table` has made the calls."""
    for name, kind in graph.inputs.items():
        if graph.tensor_type(name).rows is None:
            raise InputError(f"the input {name} needs a row for each token or each sequence, but is {kind}")
    for name, value in graph.output_values().items():
        if graph.tensor_type(value).rows is None:
            raise InputError(f"the output {name} does not depend on the model's inputs")
    tables: dict[str, int] = {}  # for each tensor of ids, the rows of the smallest table that it indexes
    limits = []
    for node, types in _fused(graph):
        if node.op == "gather":
            ids, rows = table.optional.get(node.inputs[1], node.inputs[1]), types[0].sizes[0]
            tables[ids] = min(rows, tables.get(ids, rows))
        if (longest := find(node.op, "longest")) and (limit := longest(node, types)):
            limits.append(limit)
    positions = [
        Positions(name=table.value(node.name), ids=table.value(node.inputs[0]) if node.inputs else None, **node.attrs)
        for node in graph.nodes
        if node.op == "positions"
    ]
    limits += [tables[each.name] - each.start for each in positions if each.name in tables]
    inputs = tuple(
        ModelInput(name=table.value(name), optional=name in table.optional.values(), below=tables.get(name))
        for name in graph.inputs
    )
    outputs = {name: table.value(value) for name, value in graph.output_values().items()}
    steps = Steps(
        inputs=inputs,
        positions=tuple(positions),
        values=table.values,
        calls=tuple(calls),
        outputs=outputs,
        max_length=min(limits, default=None),
        calibration=errors,
    )
    return Compiled(tuple(table.kernels), steps, table.parameters)


def _precision_of(kernel: Node, precision: str) -> str:
    """Only products gain from cheaper arithmetic, so other kernels are shared by every precision.

    One row for each sequence is little work, and too few samples to smooth it by.
    """
    body: Graph = kernel.attrs["body"]
    cheapest = [find(node.op, "cheapest") for node in body.nodes if find(node.op, "cheapest")]
    if cheapest and body.tensor_type(body.result).rows == SEGMENTS:
        cheapest.append("bfloat16")
    return min(precision, *cheapest, key=PRECISIONS.index) if cheapest else "float32"


def _fused(graph: Graph) -> Iterator[tuple[Node, list[Any]]]:
    """Each node inside a kernel, with the types of its inputs."""
    for body in (node.attrs["body"] for node in graph.nodes if node.op == "kernel"):
        for node in body.nodes:
            yield node, [body.types[name] for name in node.inputs]
