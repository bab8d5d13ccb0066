"""From an imported graph to what a bundle needs: kernels to tune, steps and parameters. This never loads TVM."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ragtune.errors import InputError
from ragtune.operators import Operator
from ragtune.runtime.steps import Call, Input, LayerError, Positions, Steps, Value
from tuner.graph.calibration import apply_scales, calibrate, layer_errors
from tuner.graph.drawing import label_of
from tuner.graph.ir import Graph, Node
from tuner.graph.offload import offload_passes
from tuner.graph.passes import Pass, Watcher, run_passes
from tuner.graph.registry import find
from tuner.graph.writer import Writer

PRECISIONS = ("float32", "bfloat16", "int8")


@dataclass(frozen=True)
class Compiled:
    kernels: tuple[Operator, ...]
    """Each distinct one, once."""
    steps: Steps
    parameters: Mapping[str, NDArray[Any]]


def compile_graph(
    graph: Graph,
    precision: str = "float32",
    watch: Watcher | None = None,
    *,
    calibration: Mapping[str, NDArray[Any]] | None = None,
    accelerator: str | None = None,
) -> Compiled:
    """`calibration` is a batch of the model's inputs, with its offsets."""
    if precision not in PRECISIONS:
        raise InputError(f"a model's precision must be one of {', '.join(PRECISIONS)}, not {precision}")
    if calibration is not None and precision != "int8":
        raise InputError(f"calibration picks scales for int8, and the precision is {precision}")
    if accelerator and precision != "int8":
        raise InputError(f"the {accelerator} computes in int8, and the precision is {precision}")
    errors: list[LayerError] = []

    def pick_scales(graph: Graph) -> Graph:
        graph = calibrate(graph, calibration or {})
        errors.extend(layer_errors(graph))
        return graph

    extra = [Pass("calibrate", 62, pick_scales), Pass("apply_scales", 68, apply_scales)] if calibration else []
    graph = run_passes(graph, watch, extra=extra + (offload_passes(accelerator) if accelerator else []))
    optional = {node.name: node.inputs[0] for node in graph.nodes if node.op == "zeros_unless_given"}
    kernels: dict[Operator, int] = {}
    calls = []
    for node in graph.nodes:
        if "accelerator" in node.attrs:
            calls.append(_offloaded(node, kernels.setdefault(node.attrs["operator"], len(kernels))))
        elif node.op == "kernel":
            writer = Writer(node.attrs["body"])
            kernel = kernels.setdefault(writer.operator(_precision_of(writer.body, precision)), len(kernels))
            arguments = {name: optional.get(value, value) for name, value in writer.arguments.items()}
            calls.append(
                Call(kernel=kernel, inputs=arguments, output=node.name, label=label_of(node), origin=node.origin)
            )
    outputs = dict(zip(graph.outputs, (optional.get(name, name) for name in graph.leaves(graph.result)), strict=True))
    for name, value in outputs.items():
        if graph.tensor_type(value).rows is None:
            raise InputError(f"the output {name} does not depend on the model's inputs")
    tables: dict[str, int] = {}
    for ids, rows in _tables(graph):
        tables[optional.get(ids, ids)] = min(rows, tables.get(optional.get(ids, ids), rows))
    positions = [
        Positions(name=node.name, ids=next((optional.get(name, name) for name in node.inputs), None), **node.attrs)
        for node in graph.nodes
        if node.op == "positions"
    ]
    limits = [tables[each.name] - each.start for each in positions if each.name in tables]
    limits += [limit for node, types in _fused(graph) if (limit := _longest(node, types))]
    names = [*graph.inputs, *(each.name for each in positions), *graph.parameters, *graph.slots]
    steps = Steps(
        inputs=tuple(Input(name=n, optional=n in optional.values(), below=tables.get(n)) for n in graph.inputs),
        positions=tuple(positions),
        values={name: _value(graph, name) for name in names},
        calls=tuple(calls),
        outputs=outputs,
        max_length=min(limits, default=None),
        calibration=tuple(errors),
    )
    return Compiled(tuple(kernels), steps, graph.parameters)


def _offloaded(node: Node, kernel: int) -> Call:
    return Call(
        kernel=kernel,
        inputs={argument: node.inputs[at] for argument, at in node.attrs["arguments"].items()},
        output=node.name,
        label=label_of(node),
        origin=node.origin,
        accelerator=node.attrs["accelerator"],
        scales=node.inputs[-1] if node.attrs["calibrated"] else None,
    )


def _precision_of(body: Graph, precision: str) -> str:
    """Only products gain from cheaper arithmetic, so other kernels are shared by every precision."""
    cheapest = [find(node.op, "cheapest") for node in body.nodes if find(node.op, "cheapest")]
    return min(precision, *cheapest, key=PRECISIONS.index) if cheapest else "float32"


def _fused(graph: Graph) -> Iterator[tuple[Node, list[Any]]]:
    """Each node inside a kernel, with the types of its inputs."""
    for body in (node.attrs["body"] for node in graph.nodes if node.op == "kernel"):
        for node in body.nodes:
            yield node, [body.types[name] for name in node.inputs]


def _tables(graph: Graph) -> Iterator[tuple[str, int]]:
    """Each tensor of ids that a kernel reads, and the rows of the table that it indexes."""
    return ((node.inputs[1], types[0].sizes[0]) for node, types in _fused(graph) if node.op == "gather")


def _longest(node: Node, types: list[Any]) -> int | None:
    longest = find(node.op, "longest")
    return longest(node, types) if longest else None


def _value(graph: Graph, name: str) -> Value:
    kind = graph.tensor_type(name)
    if name in graph.inputs and kind.rows is None:
        raise InputError(f"the input {name} needs a row for each token or each sequence, but is {kind}")
    fields = {"rows": kind.rows, "sizes": kind.sizes, "dtype": kind.dtype, "slot": graph.slots.get(name)}
    return Value.model_validate(fields)
