"""The runtime in one process with PyTorch and ONNX Runtime, each with threads of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from cpus import bundle, operator
from graphs import model_bundle
from models import import_path, write_model

PROGRAM = """
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np, psutil
from serving import assert_in_a_fork, repeating

import ragtune

kernel, model = ragtune.load("linear.ragtune", threads=2), ragtune.load("model.ragtune", threads=2)
import onnx.parser, onnxruntime, torch

torch.set_num_threads(2)
layer, x = torch.nn.Linear(96, 96, bias=False).requires_grad_(False), torch.randn(600, 96)
kernel, expected = kernel.bind(weight=layer.weight), (x.double() @ layer.weight.double().T).float()
graph = onnx.parser.parse_model('''<ir_version: 9, opset_import: ["" : 17]>
    product (float[T, 96] x, float[96, 96] w) => (float[T, 96] y) { y = Gemm<transB = 1>(x, w) }''')
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
texts = ["the cat, " * n for n in range(40)]
vectors = model.embed(texts)


def before_and_after_a_fork():
    np.testing.assert_allclose(kernel(x=x.numpy(), offsets=[0, 600]), expected.numpy(), atol=1e-4)
    np.testing.assert_array_equal(model.embed(texts), vectors)


def request(number):
    theirs = torch.from_numpy(session.run(None, {"x": x.numpy(), "w": layer.weight.numpy()})[0])
    for result in (layer(x), kernel(x=x, offsets=[0, number, 600]), theirs):
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)
    before_and_after_a_fork()
    assert (torch.full([100_000], 1e-38) / 16).view(torch.int32).all(), "subnormal numbers were flushed"


with ThreadPoolExecutor(4) as pool:
    list(pool.map(request, range(40)))
with repeating(before_and_after_a_fork):
    for _ in range(5):
        assert_in_a_fork(before_and_after_a_fork)

del session
time.sleep(0.5)
start = time.process_time()
time.sleep(1)
print(f"idle: {time.process_time() - start:.5f} CPU seconds in a second, {psutil.Process().num_threads()} threads")
assert time.process_time() - start < 0.1
"""


@pytest.mark.full
def test_all_three_serve_requests_at_once_and_then_fall_idle(tmp_path):
    imported = import_path(write_model(tmp_path / "tiny", layers=1))
    built = model_bundle(imported.graph, text=imported.text, tokenizer=imported.tokenizer)
    (tmp_path / "model.ragtune").write_bytes(built)
    (tmp_path / "linear.ragtune").write_bytes(bundle(operator("linear", in_features=96, out_features=96)))
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2] / "support")
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, check=True, timeout=300)
