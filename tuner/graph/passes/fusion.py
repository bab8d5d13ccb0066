"""Fusion by operator pattern: every node that computes ends up in the body of one `kernel` node.

A group grows backwards from its root, and takes a node only if it holds all of that node's readers. So a kernel has one
result, nothing is computed twice, and no cycle can form.

Tuples follow TVM's RFC #3039. One is never a group's root, and never a kernel's parameter: whatever reads a tuple
reads its tensors, which can then fuse into that reader. The result's tuple stays outside every kernel.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from pydantic import ValidationError

from ragtune.errors import InputError
from tuner.graph.ir import Graph, Node, prune
from tuner.graph.passes import graph_pass
from tuner.graph.registry import Pattern, attribute
from tuner.graph.writer import ExpressionWriter
from tuner.ops import program_of

_ANCHORS = (Pattern.ANCHOR, Pattern.ROOT)


@dataclass(eq=False)
class _FusedGroup:
    members: list[Node]
    """The root is the last."""
    anchored: set[str] = field(default_factory=set)
    """The anchor, and the views that it reads through."""


@graph_pass(70)
def fuse(graph: Graph) -> Graph:
    stored = set(graph.leaves(graph.result))
    readers: dict[str, set[str]] = {}
    groups: dict[str, _FusedGroup] = {}
    for node in reversed(graph.nodes):
        pattern = attribute(node, "pattern")
        if pattern is Pattern.OPAQUE:
            stored.update(node.inputs)
        if pattern in (Pattern.OPAQUE, Pattern.TUPLE, Pattern.PRELUDE):
            continue
        own = readers.get(node.name, set())
        reading = {groups[name] for name in own}
        group = reading.pop() if len(reading) == 1 else None
        if group is None or node.name in stored or not _joins(graph, node, pattern, own, group):
            group = _FusedGroup([])
            if problem := _why_too_large(graph, [node]):
                raise node.refusal(f"it is too large for one kernel: {problem}")
        group.members.insert(0, node)
        if pattern in _ANCHORS or own & group.anchored:
            group.anchored.add(node.name)
        groups[node.name] = group
        for name in _tensors_read(graph, node):
            readers.setdefault(name, set()).add(node.name)

    nodes = []
    for node in graph.nodes:
        if node.name not in groups:
            nodes.append(node)
        elif (members := groups[node.name].members)[-1] is node:
            body = _body(graph, members)
            anchored = [member for member in members if member.name in groups[node.name].anchored]
            origin = anchored[-1].origin if anchored else node.origin
            nodes.append(Node(node.name, "kernel", tuple(body.inputs), {"body": body}, origin))
    return prune(replace(graph, nodes=tuple(nodes)))


def _joins(graph: Graph, node: Node, pattern: Pattern, readers: set[str], group: _FusedGroup) -> bool:
    if readers & group.anchored:
        # An anchor reads each element many times, and would compute it again each time.
        allowed = pattern is Pattern.VIEW
    elif pattern is Pattern.ANCHOR:
        # With a reduction of its rows after it, an anchor could not be shared among threads by columns.
        allowed = not group.anchored and Pattern.ROW_REDUCTION not in (attribute(m, "pattern") for m in group.members)
    else:
        allowed = pattern is not Pattern.ROOT
    return allowed and not _why_too_large(graph, [node, *group.members])


def _why_too_large(graph: Graph, members: list[Node]) -> str | None:
    """Why these nodes are more than one expression can hold."""
    try:
        program_of(ExpressionWriter(_body(graph, members)).operator())
    except ValidationError as error:
        return f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}"
    except InputError as error:
        return str(error)
    return None


def _tensors_read(graph: Graph, node: Node) -> list[str]:
    return [leaf for name in node.inputs for leaf in graph.leaves(name)]


def _body(graph: Graph, members: list[Node]) -> Graph:
    """The members as a graph of their own, with the tuples that they read. Single numbers become part of the code."""
    read = {name for node in members for name in node.inputs}
    inside = {node.name for node in members}
    nodes = tuple(node for node in graph.nodes if node.name in inside or (node.op == "tuple" and node.name in read))
    outside = dict.fromkeys(name for node in members for name in _tensors_read(graph, node) if name not in inside)
    known = {name: graph.parameters[name] for name in outside if name in graph.parameters}
    numbers = {name: values for name, values in known.items() if values.size == 1 and values.dtype.kind == "f"}
    inputs = {name: graph.types[name] for name in outside if name not in numbers}
    return Graph(inputs, numbers, nodes, members[-1].name, (members[-1].name,), graph.types)
