"""The tests that test_autograd.py runs in a process of their own: PyTorch must not share one with TVM."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import ragtune

FOLDER = Path(os.environ["BUNDLES"])
OFFSETS = [0, 2, 5]


@pytest.fixture(params=["cpu", "opencl", "bfloat16"])
def linear(request):
    """The kernel, an input and a weight."""
    kernel = ragtune.load(FOLDER / request.param, device="opencl" if request.param == "opencl" else "cpu")
    dtype = torch.bfloat16 if request.param == "bfloat16" else torch.float32
    return kernel, torch.randint(4, (5, 8)).to(dtype), torch.randint(4, (8, 8)).to(dtype)


def assert_has_no_gradient(result, expected):
    torch.testing.assert_close(result.detach(), expected.detach())
    with pytest.raises(ragtune.RagtuneError, match="has no gradient"):
        (result + expected).sum().backward()


def test_backward_raises_whichever_argument_requires_grad(linear):
    kernel, x, weight = linear
    tracked, parameter = x.clone().requires_grad_(), torch.nn.Parameter(weight)
    assert_has_no_gradient(kernel(x=tracked, weight=weight, offsets=OFFSETS), tracked @ weight.T)
    assert_has_no_gradient(kernel.bind(weight=weight)(x=tracked, offsets=OFFSETS), tracked @ weight.T)
    assert_has_no_gradient(kernel(x=x, weight=parameter, offsets=OFFSETS), x @ parameter.T)
    assert_has_no_gradient(kernel.bind(weight=parameter)(x=x, offsets=OFFSETS), x @ parameter.T)
    out = torch.empty_like(x)
    assert kernel(x=tracked, weight=weight, offsets=OFFSETS, out=out) is out
    assert_has_no_gradient(out, tracked @ weight.T)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_where_pytorch_records_nothing(linear, mode):
    kernel, x, weight = linear
    bound = kernel.bind(weight=torch.nn.Parameter(weight))
    with mode():
        assert not bound(x=x.clone().requires_grad_(), offsets=OFFSETS, out=torch.empty_like(x)).requires_grad
    assert not kernel(x=x, weight=weight, offsets=OFFSETS).requires_grad


def test_a_layer_after_a_detached_result_trains(linear):
    kernel, x, weight = linear
    scale = torch.ones((), requires_grad=True)
    (kernel(x=x.requires_grad_(), weight=weight, offsets=OFFSETS).detach().float() * scale).sum().backward()
    assert scale.grad == (x.float() @ weight.float().T).sum()


def test_out_is_an_in_place_change(linear):
    kernel, x, weight = linear
    saved, leaf = torch.ones_like(x), torch.ones_like(x, requires_grad=True)
    loss = (saved * leaf).sum()
    kernel(x=x, weight=weight, offsets=OFFSETS, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert_has_no_gradient(kernel(x=x, weight=weight, offsets=OFFSETS, out=leaf * 2), x @ weight.T)
    for out in (leaf, leaf[:]):
        with pytest.raises(ragtune.InputError, match="leaf tensor"):
            kernel(x=x, weight=weight, offsets=OFFSETS, out=out)
    assert (leaf == 1).all()


@pytest.mark.filterwarnings("ignore")
def test_traces_and_transforms_are_refused(linear):
    kernel, x, weight = linear

    class Layer(torch.nn.Module):
        def forward(self, x):
            return kernel(x=x, weight=weight, offsets=OFFSETS)

    def dual():
        with forward_ad.dual_level():
            Layer()(forward_ad.make_dual(x, x))

    for attempt in (
        lambda: torch.jit.trace(Layer(), x),
        lambda: make_fx(Layer())(x),
        lambda: torch.export.export(Layer(), (x,)),
        lambda: torch.func.grad(lambda x: Layer()(x).sum())(x),
        lambda: torch.func.jvp(Layer(), (x,), (x,)),
        lambda: torch.vmap(Layer())(x[None]),
        dual,
    ):
        with pytest.raises(ragtune.InputError):
            attempt()


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_function_makes_the_call_each_time(linear):
    kernel, x, weight = linear
    compiled = torch.compile(lambda x: kernel(x=x + 1, weight=weight, offsets=OFFSETS) * 2, backend="eager")
    for given in (x, x.flip(0)):
        torch.testing.assert_close(compiled(given), (given + 1) @ weight.T * 2)
    assert_has_no_gradient(compiled(x.requires_grad_()), (x + 1) @ weight.T * 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("entry_is_traced", [True, False])
def test_a_call_with_numpy_arrays_alone_stays_out_of_compiled_graphs(entry_is_traced):
    torch.compiler.reset()
    kernel, rng, offsets = ragtune.load(FOLDER / "cpu"), np.random.default_rng(0), np.array(OFFSETS)
    weight = rng.integers(4, size=(8, 8)).astype(np.float32)
    bound = kernel.bind(weight=weight)
    call = bound if entry_is_traced else torch.compiler.disable(ragtune.Kernel.__call__, recursive=False).__get__(bound)
    graphs = []

    def keep(graph, examples):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: call(x=x + 1, offsets=offsets) * 2, backend=keep)
    for x in rng.integers(4, size=(3, 5, 8)).astype(np.float32):
        np.testing.assert_array_equal(compiled(x), (x + 1) @ weight.T * 2)
        np.testing.assert_array_equal(bound(x=x, offsets=offsets), x @ weight.T)
    assert len(graphs) == 2, "the sum before the call, and the product after it"


def test_a_model_has_no_gradient_either():
    model, x = ragtune.load(FOLDER / "model"), torch.ones(5, 8, requires_grad=True)
    assert_has_no_gradient(model(x=x, offsets=OFFSETS), x.tanh())
    assert isinstance(model(x=x.detach().numpy(), offsets=OFFSETS), np.ndarray)
