"""Building whole models in the test's own process, with default schedules."""

import itertools

import cpus
import numpy as np

from ragtune import load
from ragtune.runtime.model_bundle import ModelParts
from ragtune.runtime.parameters import pack_parameters
from tuner.backends import get_backend
from tuner.graph import blocks
from tuner.graph.builder import Builder
from tuner.graph.compiler import compile_graph
from tuner.graph.evaluate import evaluate
from tuner.graph.ir import TOKENS, TensorType


def fpga_bundle(kernel):
    backend = get_backend("fpga")
    target = backend.local_target("fpga")
    return backend.build(kernel, backend.space(kernel, target, 1).default, target, 1)


def model_bundle(graph, precision="float32", text=None, tokenizer=None, build=cpus.bundle, **options):
    compiled = compile_graph(graph, precision, **options)
    libraries = [
        (fpga_bundle if at in compiled.steps.offloaded else build)(kernel) for at, kernel in enumerate(compiled.kernels)
    ]
    operator = {"kind": "model", "digest": "0" * 64}
    parts = ModelParts(operator, compiled.steps, libraries, text, tokenizer)
    return parts.to_bytes(pack_parameters(compiled.parameters))


def offsets_of(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def assert_runs_right(graph, inputs, offsets, threads=2, tolerance=1e-4, precision="float32"):
    """Every output of the compiled model against the graph as it was written. Returns the model."""
    model = load(model_bundle(graph, precision), threads=threads)
    expected = evaluate(graph, inputs, offsets)
    for name, found in zip(model.outputs, model(**inputs, offsets=offsets, output=model.outputs), strict=True):
        assert found.shape == expected[name].shape
        scale = np.abs(expected[name]).max(initial=1e-30)
        np.testing.assert_allclose(found, expected[name], rtol=0, atol=tolerance * scale, err_msg=name)
    return model


def encoder(layers=2, width=32, heads=2, hidden=48, vocabulary=50, positions=40, seed=0, relative=False):
    """A BERT-like graph with random weights and mean pooling."""
    rng, b = np.random.default_rng(seed), Builder()

    def weight(*shape):
        return b.constant(rng.standard_normal(shape) / np.sqrt(shape[-1]))

    def dense(x, inputs, outputs):
        return b.add("add", b.add("linear", x, weight(outputs, inputs)), weight(outputs))

    def norm(x):
        return b.add("layer_norm", x, b.constant(rng.uniform(0.5, 1.5, width)), weight(width), eps=1e-12)

    ids, types = (b.input(name, TensorType((TOKENS,), "int64")) for name in ("input_ids", "token_type_ids"))
    places = b.add("positions", ids, start=2, pad_id=1) if relative else b.add("positions")
    x = b.add("add", b.add("gather", weight(vocabulary, width), ids), b.add("gather", weight(positions, width), places))
    x = norm(b.add("add", x, b.add("gather", weight(2, width), b.add("zeros_unless_given", types))))
    bias = [weight(heads, 2 * positions - 1)] if relative else []
    for _ in range(layers):
        projections = [dense(x, width, width) for _ in "qkv"]
        mixed = b.add("attention", *projections, *bias, heads=heads, scale=(width // heads) ** -0.5)
        x = norm(b.add("add", dense(mixed, width, width), x))
        x = norm(b.add("add", dense(b.add("gelu", dense(x, width, hidden)), hidden, width), x))
    return b.finish({"last_hidden_state": x, "sentence_embedding": b.add("pool", x, how="mean")})


def decoder(layers=2, width=32, heads=4, kv_heads=2, size=8, hidden=48, pool="last", fused=False, norms=False, **mask):
    """A Llama-like graph with random weights. `fused` stores q, k and v as one weight, and so gate and up."""
    rng, b = np.random.default_rng(0), Builder()

    def dense(x, outputs):
        inputs = b.types[x].sizes[0]
        return b.add("linear", x, b.constant(rng.standard_normal((outputs, inputs), np.float32) / inputs**0.5))

    def several(x, *widths):
        if not fused:
            return [dense(x, each) for each in widths]
        whole, ends = dense(x, sum(widths)), np.cumsum([0, *widths]).tolist()
        return [b.add("slice", whole, axis=1, start=start, stop=stop) for start, stop in itertools.pairwise(ends)]

    def norm(x, heads=1):
        return blocks.rms_norm(b, x, rng.uniform(0.5, 1.5, b.types[x].sizes[0] // heads), 1e-6, heads)

    def turned(x, heads):
        return blocks.rotary(b, norm(x, heads) if norms else x, angles, heads)

    ids = b.input("input_ids", TensorType((TOKENS,), "int64"))
    x = b.add("gather", b.constant(rng.standard_normal((50, width))), ids)
    angles = blocks.rotary_angles(b, 10000.0 ** -np.linspace(0, 1, size // 2, endpoint=False))
    for _ in range(layers):
        q, k, v = several(norm(x), heads * size, kv_heads * size, kv_heads * size)
        q, k = turned(q, heads), turned(k, kv_heads)
        mixed = blocks.attention(b, q, k, v, heads=heads, kv_heads=kv_heads, scale=size**-0.5, **mask)
        x = b.add("add", x, dense(mixed, width))
        x = b.add("add", x, dense(blocks.gated(b, *several(norm(x), hidden, hidden), "silu"), width))
    x = norm(x)
    return b.finish({"last_hidden_state": x, "sentence_embedding": b.add("pool", x, how=pool)})
