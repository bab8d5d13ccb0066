"""From an imported graph to what a bundle needs: kernels to tune, steps and parameters. This never loads TVM."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ragtune.errors import InputError
from ragtune.operators import Operator
from ragtune.runtime.arrays import Array
from ragtune.runtime.steps import KernelCall, LayerError, ModelInput, ModelTensor, Positions, Steps
from tuner.graph.calibration import apply_scales, calibrate, layer_errors
from tuner.graph.drawing import label_of
from tuner.graph.ir import Graph, Node
from tuner.graph.offload import offload_passes
from tuner.graph.passes import Pass, Watcher, run_passes
from tuner.graph.registry import find
from tuner.graph.writer import ExpressionWriter

PRECISIONS = ("float32", "bfloat16", "int8")


@dataclass(frozen=True)
class Compiled:
    kernels: tuple[Operator, ...]
    """Each distinct one, once."""
    steps: Steps
    parameters: Mapping[str, Array]


def compile_graph(
    graph: Graph,
    precision: str = "float32",
    watch: Watcher | None = None,
    *,
    calibration: Mapping[str, Array] | None = None,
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
    if accelerator:
        extra += offload_passes(accelerator)
    graph = run_passes(graph, watch, extra=extra)
    return _as_steps(graph, precision, tuple(errors))


def _as_steps(graph: Graph, precision: str, errors: tuple[LayerError, ...]) -> Compiled:
    optional = {node.name: node.inputs[0] for node in graph.nodes if node.op == "zeros_unless_given"}

    def stored(name: str) -> str:
        """The runtime fills in an optional input itself, so that node has no value of its own."""
        return optional.get(name, name)

    kernels: dict[Operator, int] = {}
    calls = []
    for node in graph.nodes:
        if "accelerator" in node.attrs:
            calls.append(_offloaded(node, kernels.setdefault(node.attrs["operator"], len(kernels))))
        elif node.op == "kernel":
            writer = ExpressionWriter(node.attrs["body"])
            kernel = kernels.setdefault(writer.operator(_precision_of(writer.body, precision)), len(kernels))
            arguments = {name: stored(value) for name, value in writer.arguments.items()}
            calls.append(
                KernelCall(kernel=kernel, inputs=arguments, output=node.name, label=label_of(node), origin=node.origin)
            )
    outputs = {name: stored(value) for name, value in graph.output_values().items()}
    for name, value in outputs.items():
        if graph.tensor_type(value).rows is None:
            raise InputError(f"the output {name} does not depend on the model's inputs")
    tables: dict[str, int] = {}  # for each tensor of ids, the rows of the smallest table that it indexes
    limits = []
    for node, types in _fused(graph):
        if node.op == "gather":
            ids, rows = stored(node.inputs[1]), types[0].sizes[0]
            tables[ids] = min(rows, tables.get(ids, rows))
        if (longest := find(node.op, "longest")) and (limit := longest(node, types)):
            limits.append(limit)
    positions = [
        Positions(name=node.name, ids=stored(node.inputs[0]) if node.inputs else None, **node.attrs)
        for node in graph.nodes
        if node.op == "positions"
    ]
    limits += [tables[each.name] - each.start for each in positions if each.name in tables]
    names = [*graph.inputs, *(each.name for each in positions), *graph.parameters, *graph.slots]
    steps = Steps(
        inputs=tuple(ModelInput(name=n, optional=n in optional.values(), below=tables.get(n)) for n in graph.inputs),
        positions=tuple(positions),
        values={name: _value(graph, name) for name in names},
        calls=tuple(calls),
        outputs=outputs,
        max_length=min(limits, default=None),
        calibration=errors,
    )
    return Compiled(tuple(kernels), steps, graph.parameters)


def _offloaded(node: Node, kernel: int) -> KernelCall:
    return KernelCall(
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


def _value(graph: Graph, name: str) -> ModelTensor:
    kind = graph.tensor_type(name)
    if name in graph.inputs and kind.rows is None:
        raise InputError(f"the input {name} needs a row for each token or each sequence, but is {kind}")
    fields = {"rows": kind.rows, "sizes": kind.sizes, "dtype": kind.dtype, "slot": graph.slots.get(name)}
    return ModelTensor.model_validate(fields)
