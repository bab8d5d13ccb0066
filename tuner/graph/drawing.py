"""A graph as text, and as Graphviz's DOT."""

from __future__ import annotations

from collections.abc import Iterator

from tuner.graph.ir import Graph, Node

_LONGEST_ATTRIBUTE = 60
_SHOWN_BELOW = ("body", "matches")


def label_of(node: Node) -> str:
    """A kernel is called by the operators in it."""
    if node.op != "kernel":
        return node.op
    return "+".join(each.op for each in node.attrs["body"].nodes if each.op != "tuple")


def as_text(graph: Graph) -> str:
    lines = [f"input {name}: {kind}" for name, kind in graph.inputs.items()]
    weights = sum(values.nbytes for values in graph.parameters.values())
    lines += [f"{len(graph.parameters)} parameters, {weights:,} bytes", *_lines(graph, "")]
    return "\n".join([*lines, f"return {graph.result} as {', '.join(graph.outputs)}\n"])


def _lines(graph: Graph, indent: str) -> Iterator[str]:
    for node in graph.nodes:
        operands = [
            *node.inputs,
            *(f"{name}={_short(value)}" for name, value in node.attrs.items() if name not in _SHOWN_BELOW),
        ]
        notes = [f"buffer {graph.slots[node.name]}"] if node.name in graph.slots else []
        if node.origin and not indent:
            notes.append(node.origin)
        line = f"{indent}{node.name}: {graph.types.get(node.name, '?')} = {node.op}({', '.join(operands)})"
        yield line + (f"  # {', '.join(notes)}" if notes else "")
        if "body" in node.attrs:
            yield from _lines(node.attrs["body"], indent + "    ")


def _short(value: object) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= _LONGEST_ATTRIBUTE else text[: _LONGEST_ATTRIBUTE - 1] + "…"


def as_dot(graph: Graph) -> str:
    """Parameters are left out, since they would hide the flow of the tokens."""
    numbers = {name: number for number, name in enumerate((*graph.inputs, *graph.by_name()))}
    lines = ["digraph model {", '  node [shape=box, fontname="sans-serif"];']
    lines += [f"  {numbers[name]} [shape=ellipse, label={_quoted(name, kind)}];" for name, kind in graph.inputs.items()]
    for node in graph.nodes:
        title = ", ".join(graph.outputs) if node.name == graph.result else label_of(node)
        lines.append(f"  {numbers[node.name]} [label={_quoted(title, graph.types.get(node.name, '?'))}];")
        lines += [f"  {numbers[name]} -> {numbers[node.name]};" for name in node.inputs if name in numbers]
    return "\n".join([*lines, "}\n"])


def _quoted(*rows: object) -> str:
    escaped = (" ".join(str(row).split()).replace("\\", "\\\\").replace('"', '\\"') for row in rows)
    return '"' + "\\n".join(escaped) + '"'
