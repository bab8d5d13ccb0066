"""Fusion by operator pattern: every node that computes ends up in the body of one `kernel` node.

A group grows backwards from its root, and takes a node only if it holds all of that node's readers. So a kernel has one
result, nothing is computed twice, and no cycle can form.

| Fusion | A product's kernel also holds |
|---|---|
| `epilogues` | the element-wise work after it |
| `norm_after` | that, and a norm that follows, with its residual sum |
| `norm_before` | its epilogue, and a norm or element-wise work before it that nothing else reads |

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

FUSIONS = ("epilogues", "norm_after", "norm_before")
_ANCHORS = (Pattern.ANCHOR, Pattern.ROOT)


@dataclass(eq=False)
class _FusedGroup:
    members: list[Node]
    """In the graph's order, so the root is the last."""
    anchor: Node | None = None
    anchored: set[str] = field(default_factory=set)
    """The anchor, and the nodes that give it its operands."""

    def add(self, node: Node, readers: set[str]) -> None:
        self.members.insert(0, node)
        if attribute(node, "pattern") in _ANCHORS:
            self.anchor = node
        if node is self.anchor or readers & self.anchored:
            self.anchored.add(node.name)


@graph_pass(70)
def fuse(graph: Graph) -> Graph:
    return fuse_as(graph, "epilogues")


def fuse_as(graph: Graph, fusion: str) -> Graph:
    """A kernel has its root's name, whichever of FUSIONS is asked for."""
    if fusion not in FUSIONS:
        raise InputError(f"fusion must be one of {', '.join(FUSIONS)}, not {fusion}")
    stored = set(graph.leaves(graph.result))
    stored.update(name for node in graph.nodes if attribute(node, "pattern") is Pattern.OPAQUE for name in node.inputs)
    groups = _groups(graph, stored, norm_after=fusion == "norm_after")
    if fusion == "norm_before":
        _move_into_products(graph, groups, stored)
    nodes = []
    for node in graph.nodes:
        if group := groups.get(node.name):
            body, origin = _body(graph, group.members), (group.anchor or node).origin
            nodes.append(Node(node.name, "kernel", tuple(body.inputs), {"body": body}, origin))
        elif not _is_fused(node):
            nodes.append(node)
    return prune(replace(graph, nodes=tuple(nodes)))


def _is_fused(node: Node) -> bool:
    return attribute(node, "pattern") not in (Pattern.OPAQUE, Pattern.TUPLE, Pattern.PRELUDE)


def _is_product(node: Node | None) -> bool:
    return node is not None and node.op == "linear"


def _groups(graph: Graph, stored: set[str], *, norm_after: bool) -> dict[str, _FusedGroup]:
    """By their roots, the last first."""
    groups: dict[str, _FusedGroup] = {}
    readers: dict[str, dict[_FusedGroup, set[str]]] = {}
    for node in filter(_is_fused, reversed(graph.nodes)):
        homes = readers.get(node.name, {})
        # A slice only changes its reader's subscripts, so each of several kernels can have it.
        may_join = homes and node.name not in stored and (len(homes) == 1 or node.op == "slice")
        if not may_join or not all(_joins(graph, node, own, group, norm_after) for group, own in homes.items()):
            if problem := _why_too_large(graph, [node]):
                raise node.refusal(f"it is too large for one kernel: {problem}")
            groups[node.name] = _FusedGroup([])
            homes = {groups[node.name]: set()}
        for group, own in homes.items():
            group.add(node, own)
            for name in _tensors_read(graph, node):
                readers.setdefault(name, {}).setdefault(group, set()).add(node.name)
    return groups


def _joins(graph: Graph, node: Node, readers: set[str], group: _FusedGroup, norm_after: bool) -> bool:
    pattern = attribute(node, "pattern")
    if readers & group.anchored:
        # An anchor reads each element many times, and would compute it again each time.
        allowed = pattern is Pattern.VIEW or (pattern is Pattern.SHUFFLE and _is_packed_once(node, group.anchor))
    elif pattern is Pattern.ANCHOR:
        # With a reduction of its rows after it, an anchor could not be shared among threads by columns.
        reduces = Pattern.ROW_REDUCTION in (attribute(member, "pattern") for member in group.members)
        allowed = group.anchor is None and (not reduces or (norm_after and _is_product(node)))
    else:
        allowed = pattern is not Pattern.ROOT
    return allowed and not _why_too_large(graph, [node, *group.members])


def _is_packed_once(node: Node, anchor: Node | None) -> bool:
    """Attention packs a query once, and a key for each block of queries that sees it: under a window, one or two."""
    if anchor is None or anchor.op != "attention":
        return False
    return node.name in anchor.inputs[: 2 if anchor.attrs.get("window") else 1]


def _move_into_products(graph: Graph, groups: dict[str, _FusedGroup], stored: set[str]) -> None:
    """A group with no anchor joins the product that alone reads it. What is an epilogue already stays one."""
    reading: dict[str, set[_FusedGroup]] = {}
    for root, group in list(groups.items()):
        home, *others = reading.get(root) or [group]
        if group.anchor is None and root not in stored and not others and _is_product(home.anchor):
            names = {member.name for member in (*group.members, *home.members)}
            members = [node for node in graph.nodes if node.name in names]
            feeds = any(root in node.inputs for node in home.members if node.name in home.anchored)
            if feeds and not _why_too_large(graph, members):
                home.members = members
                home.anchored.update(member.name for member in group.members)
                del groups[root]
        for member in group.members:
            for name in _tensors_read(graph, member):
                reading.setdefault(name, set()).add(group if root in groups else home)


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
