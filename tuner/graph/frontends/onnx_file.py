"""An ONNX file as a padded graph, node for node."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from ragtune.errors import InputError
from tuner.graph.builder import Builder
from tuner.graph.frontends.files import Files, join
from tuner.graph.ir import Node, TensorType, TupleType
from tuner.graph.ops.padded import PREFIX
from tuner.graph.registry import find

_OLDEST_OPSET = 9
_STANDARD = ("", "ai.onnx")
_SPELLED_OUT = ("Attention", "Mish", "RMSNormalization", "RotaryEmbedding", "Swish")
"""The standard defines these by simpler operators."""
_CONVOLUTIONS = ("Conv", "ConvTranspose", "DeformConv", "MaxPool", "AveragePool")
_DENSE_CONSTANTS = {"value", "value_int", "value_ints", "value_float", "value_floats"}
_BRANCHES = ("then_branch", "else_branch")
_INTEGERS = [getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)]
# The graph has one type of each kind.
_TYPES = {
    TensorProto.BOOL: "bool",
    **dict.fromkeys((TensorProto.FLOAT, TensorProto.DOUBLE), "float32"),
    **dict.fromkeys(_INTEGERS, "int64"),
}


def parse(content: bytes) -> Any:
    try:
        model = onnx.ModelProto.FromString(content)
    except Exception:  # Each of protobuf's implementations has errors of its own.
        model = None
    if model is None or not model.graph.node or not model.graph.output:
        raise InputError("the model is neither a whole ONNX file nor a zip of a model's folder")
    return model


def _nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    """These, and those in their branches."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g.node)


def _tensors(model: Any) -> Iterator[Any]:
    yield from model.graph.initializer
    for node in _nodes(model.graph.node):
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.g.initializer)


def _place(tensor: Any) -> dict[str, str]:
    return {"location": "", **{entry.key: entry.value for entry in tensor.external_data}}


def external_files(model: Any) -> list[str]:
    """The files that hold the weights of a large model, relative to its folder."""
    outside = (tensor for tensor in _tensors(model) if tensor.data_location == TensorProto.EXTERNAL)
    return sorted({_place(tensor)["location"] for tensor in outside})


class OnnxReader:
    """Writes the nodes that the outputs need. `outputs` then has the value behind each output's name."""

    def __init__(self, builder: Builder, files: Files, name: str) -> None:
        self._builder = builder
        model = parse(files.read(name))
        self._external = {each: files.read(join(name.rpartition("/")[0], each)) for each in external_files(model)}
        self._opset = next((each.version for each in model.opset_import if each.domain in _STANDARD), 0)
        if not _OLDEST_OPSET <= self._opset <= (newest := onnx.defs.onnx_opset_version()):
            raise InputError(f"the ONNX file has opset {self._opset}; export it with {_OLDEST_OPSET} to {newest}")
        graph = _prepared(model).graph
        self._declared = {each.name: each.type.tensor_type for each in (*graph.value_info, *graph.output, *graph.input)}
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._values: dict[str, str] = {}
        for each in graph.input:
            if each.name not in self._stored:
                self._dtype(each.type.tensor_type.elem_type, f"the input {each.name!r}")
                self._values[each.name] = builder.input(each.name, self._type(each.name))
        self.outputs = dict(zip((each.name for each in graph.output), self._read(graph, {}), strict=True))
        builder.origin = ""

    def _read(self, graph: Any, marks: dict[str, bool]) -> list[str]:
        for proto in _needed(graph):
            self._builder.origin = proto.name or proto.output[0]
            self._add(proto, marks)
        return [self._value(each.name, "the result") for each in graph.output]

    def _add_choice(self, proto: Any, attrs: dict[str, Any], marks: dict[str, bool]) -> None:
        origin, branches = self._builder.origin, []
        for graph in (attrs[each] for each in _BRANCHES):
            self._stored |= {tensor.name: tensor for tensor in graph.initializer}
            self._declared |= {each.name: each.type.tensor_type for each in (*graph.value_info, *graph.output)}
            branches.append(self._read(graph, {"conditional": True}))
        self._builder.origin, condition = origin, self._value(proto.input[0], f"node {origin!r}")
        for name, *pair in zip(proto.output, *branches, strict=False):
            self._values[name] = self._builder.add("onnx.If", condition, *pair, **marks, type=self._type(name))

    def _add(self, proto: Any, marks: dict[str, bool]) -> None:
        op = PREFIX + proto.op_type if proto.domain in _STANDARD else f"{proto.domain}.{proto.op_type}"
        refusal = Node("", op, origin=self._builder.origin).refusal
        if op != "onnx.Constant" and not (proto.domain in _STANDARD and find(op, "infer")):
            raise refusal("this operator is not supported" + _advice(proto))
        what = f"node {self._builder.origin!r}"
        attrs = {each.name: self._attribute(each, what) for each in proto.attribute}
        if op == "onnx.If":
            if len(proto.input) != 1 or not all(isinstance(attrs.get(each), onnx.GraphProto) for each in _BRANCHES):
                raise refusal("it is malformed: it takes a condition and two branches")
            self._add_choice(proto, attrs, marks)
            return
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {proto.domain: self._opset}
        try:
            onnx.checker.check_node(proto, context)
        except onnx.checker.ValidationError as error:
            raise refusal(f"it is malformed: {str(error).splitlines()[0]}") from None
        if op == "onnx.Constant":
            if len(attrs) != 1 or not attrs.keys() <= _DENSE_CONSTANTS:
                raise refusal("it must hold one dense tensor of numbers")
            self._values[proto.output[0]] = self._builder.constant(*attrs.values())
            return
        if op == "onnx.Cast":
            attrs["to"] = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(self._dtype(attrs["to"], what)))
        attrs |= marks
        if absent := [place for place, name in enumerate(proto.input) if not name]:
            attrs["absent"] = absent
        inputs = [self._value(name, what) for name in proto.input if name]
        types = tuple(self._type(name) for name in proto.output)
        several = len(types) > 1 or op == "onnx.Split"
        value = self._builder.add(
            op, *inputs, **attrs, opset=self._opset, type=TupleType(types) if several else types[0]
        )
        for place, name in enumerate(proto.output):
            self._values[name] = self._builder.add("item", value, index=place) if several else value

    def _value(self, name: str, reader: str) -> str:
        if name not in self._values:
            if name not in self._stored:
                raise InputError(f"{reader} reads {name!r}, which nothing before it gives")
            self._values[name] = self._builder.constant(self._array(self._stored[name], f"the weight {name!r}"), name)
        return self._values[name]

    def _type(self, name: str) -> TensorType:
        """As far as ONNX's own inference knows it. Padding removal works the true shapes out."""
        declared = self._declared.get(name)
        if declared is None or not declared.HasField("shape"):
            return TensorType(("…",), _TYPES.get(getattr(declared, "elem_type", None), "float32"))
        shape = (each.dim_value if each.dim_value > 0 else each.dim_param or "?" for each in declared.shape.dim)
        return TensorType(tuple(shape), _TYPES.get(declared.elem_type, "float32"))

    @staticmethod
    def _dtype(code: int, what: str) -> str:
        if code not in _TYPES:
            name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
            raise InputError(f"{what} has the type {name}; export the model in float32, and choose a precision here")
        return _TYPES[code]

    def _attribute(self, attribute: Any, what: str) -> Any:
        try:
            value = onnx.helper.get_attribute_value(attribute)
        except ValueError as error:
            raise InputError(f"{what} has a malformed attribute: {error}") from None
        if isinstance(value, TensorProto):
            return self._array(value, what)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _array(self, tensor: Any, what: str) -> NDArray[Any]:
        dtype = self._dtype(tensor.data_type, what)
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                place = _place(tensor)
                start, content = int(place.get("offset", 0)), self._external.get(place["location"], b"")
                tensor.raw_data = content[start : start + int(place.get("length", len(content)))]
                tensor.data_location = TensorProto.DEFAULT
            values: NDArray[Any] = numpy_helper.to_array(tensor)
        except (ValueError, TypeError) as error:
            raise InputError(f"{what} is damaged: {error}") from None
        with np.errstate(over="ignore"):
            return values.astype(dtype, copy=False)


def _prepared(model: Any) -> Any:
    """With functions inlined, and types inferred."""
    try:
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        if used := sorted({("", node.op_type) for node in model.graph.node if node.op_type in _SPELLED_OUT}):
            # The inliner does not look for types among the weights.
            for each in model.graph.initializer:
                model.graph.value_info.append(onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims))
            model = onnx.inliner.inline_selected_functions(model, used, inline_schema_functions=True)
            model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise InputError(f"the ONNX file is malformed: {' '.join(str(error).split())[:300]}") from None
    return model


def _needed(graph: Any) -> list[Any]:
    names, nodes = {each.name for each in graph.output}, []
    for node in reversed(graph.node):
        if names.intersection(node.output) - {""}:
            for inner in _nodes([node]):
                names.update(inner.input, (each.name for attribute in inner.attribute for each in attribute.g.output))
            nodes.append(node)
    return nodes[::-1]


def _advice(proto: Any) -> str:
    if any(word in proto.op_type.lower() for word in ("quant", "integer", "qlinear", "nbits")):
        return "; give the model before quantisation, and choose a precision here"
    if proto.domain == "com.microsoft":
        return "; give the model as it was exported, before ONNX Runtime's optimiser"
    if proto.op_type in _CONVOLUTIONS:
        return "; convolutions are out of scope"
    return "; training is out of scope" if "training" in proto.domain or proto.op_type.endswith("Loss") else ""
