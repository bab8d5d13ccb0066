"""Padded ONNX models, written node by node without PyTorch."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH, HEADS, VOCABULARY, LONGEST = 16, 2, 50, 40


class Padded:
    """`model.Add(x, 1.0)` adds a node. An operand is a value's name, None, or numbers."""

    def __init__(self, opset=18, batch="batch", sequence="sequence", seed=0):
        self.opset, self.axes, self.random = opset, [batch, sequence], np.random.default_rng(seed)
        self.inputs, self.nodes, self.stored = [], [], []

    def __getattr__(self, op):
        def add(*operands, name=None, results=1, **attributes):
            outputs = [f"{op}_{len(self.nodes)}_{place}" for place in range(results)]
            self.nodes.append(helper.make_node(op, [*map(self._named, operands)], outputs, name, **attributes))
            return outputs[0] if results == 1 else outputs

        return add

    def _named(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        array = np.asarray(operand)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.stored.append(numpy_helper.from_array(array, f"weight_{len(self.stored)}"))
        return self.stored[-1].name

    def input(self, name, dtype, *sizes, axes=None):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, [*(axes or self.axes), *sizes]))
        return name

    def weight(self, *shape):
        return self.random.normal(size=shape)

    def dense(self, x, columns=WIDTH, rows=WIDTH):
        return self.Add(self.MatMul(x, self.weight(rows, columns) / rows**0.5), self.weight(columns) / 4)

    def floats(self, x):
        return self.Cast(x, to=onnx.TensorProto.FLOAT)

    def positions(self, like):
        return self.Range(0, self.Gather(self.Shape(like), 1), 1)

    def key_mask(self, mask, low=-10000.0):
        return self.Mul(self.Sub(1.0, self.floats(self.Unsqueeze(mask, [1, 2]))), low)

    def attention(self, x, masked=lambda scores: scores, after=lambda weights: weights):
        q, k, v = (self.Reshape(self.dense(x), [0, 0, HEADS, -1]) for _ in "qkv")
        scores = self.MatMul(self.Transpose(q, perm=[0, 2, 1, 3]), self.Transpose(k, perm=[0, 2, 3, 1]))
        weights = after(self.Softmax(masked(self.Div(scores, (WIDTH / HEADS) ** 0.5)), axis=-1, name="softmax"))
        mixed = self.MatMul(weights, self.Transpose(v, perm=[0, 2, 1, 3]))
        return self.Reshape(self.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH])

    def save(self, path, external=False, **outputs):
        ends = [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
        results = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph([*self.nodes, *ends], "model", self.inputs, results, self.stored)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        onnx.save(model, path, save_as_external_data=external, location="weights.data", size_threshold=256)
        return path


def write_onnx(path, layers=1, seed=0, external=False):
    """A small BERT-like encoder with `input_ids` and `attention_mask`, `last_hidden_state` and `sentence_embedding`."""
    m = Padded(seed=seed)
    ids, mask = m.input("input_ids", "int64"), m.input("attention_mask", "int64")
    x = m.Add(m.Gather(m.weight(VOCABULARY, WIDTH), ids), m.Gather(m.weight(LONGEST, WIDTH), m.positions(ids)))
    for _ in range(layers):
        x = m.Add(x, m.dense(m.attention(x, lambda scores: m.Add(scores, m.key_mask(mask)))))
        x = m.LayerNormalization(x, 1 + m.weight(WIDTH) / 8, m.weight(WIDTH) / 8)
    real = m.floats(m.Unsqueeze(mask, [2]))
    mean = m.Div(m.ReduceSum(m.Mul(x, real), [1], keepdims=0), m.ReduceSum(real, [1], keepdims=0))
    return m.save(path, external, last_hidden_state=x, sentence_embedding=mean)
