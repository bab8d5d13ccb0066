"""The tests that test_torch.py runs in a process of their own."""

import copy
import gc
import io
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim

import ragtune
from ragtune.integrations.torch import as_module
from ragtune.runtime.arrays import like

FOLDER = Path(os.environ["BUNDLES"])
CASES = sorted(path.stem for path in FOLDER.glob("*.batches"))
OFFSETS = torch.tensor([0, 2, 2, 5])
pytestmark = pytest.mark.filterwarnings("ignore")


def load(name):
    """The kernel, and batches of tensors. A scalar is a number."""
    batches = pickle.loads((FOLDER / f"{name}.batches").read_bytes())
    converted = [
        {name: like(OFFSETS, x.copy()) if np.ndim(x) else np.asarray(x).item() for name, x in batch.items()}
        for batch in batches
    ]
    return ragtune.load(FOLDER / f"{name}.ragtune"), converted


def bound_case(name):
    kernel, batches = load(name)
    constants = {name: batches[0][name] for name in kernel.manifest.signature.constants}
    constants = {name: x for name, x in constants.items() if torch.is_tensor(x)}
    return kernel.bind(**constants), [{name: x[name] for name in x if name not in constants} for x in batches]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def jagged(values, offsets=OFFSETS, **options):
    return torch.nested.nested_tensor_from_jagged(values, offsets, **options)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def dynamic(batch):
    """Whatever an operator allows to vary does."""
    return {name: [Dim.AUTO] * x.ndim if torch.is_tensor(x) else None for name, x in batch.items()}


@pytest.fixture
def linear():
    return bound_case("linear")[0]


@pytest.mark.parametrize("name", CASES)
def test_a_module_gives_what_its_kernel_gives(name):
    for kernel, batches in (load(name), bound_case(name)):
        module = as_module(kernel)
        for batch in batches:
            assert_equal(module(**batch), kernel(**batch))
        strided = {name: torch.stack([x, x], -1)[..., 0] if torch.is_tensor(x) else x for name, x in batches[0].items()}
        strided["offsets"] = strided["offsets"].int()
        assert_equal(module(**strided), kernel(**batches[0]))


@pytest.mark.parametrize("name", CASES)
def test_the_operator_passes_opcheck(name):
    kernel, batches = bound_case(name)
    module = as_module(kernel)
    for batch in (batches[0], batches[-1]):
        assert set(torch.library.opcheck(module.op, module.op_arguments(**batch)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", CASES)
def test_one_graph_serves_every_length(name):
    """No reset comes between these, so they also show that many signatures do not use up the limit on compilations."""
    kernel, batches = bound_case(name)
    counter = CompileCounterWithBackend("aot_eager")
    module = compiled(as_module(kernel), counter, dynamic=True)
    with torch.fx.experimental._config.patch(use_duck_shape=False):  # Two sizes may be equal by chance.
        for batch in batches[1:3]:
            assert_equal(module(**batch), kernel(**batch))
    assert counter.frame_count == 1
    assert_equal(module(**batches[-1]), kernel(**batches[-1]))


@pytest.mark.parametrize("name", CASES)
def test_an_exported_program_takes_other_lengths(name):
    kernel, (_, batch, other, *_) = bound_case(name)
    other |= {name: x for name, x in batch.items() if not torch.is_tensor(x) and name != "n"}
    shapes = dynamic(batch) | ({"n": Dim.DYNAMIC} if "n" in batch else {})
    file = io.BytesIO()
    module = as_module(kernel)
    torch.export.save(torch.export.export(module, (), batch, dynamic_shapes=shapes), file)
    assert_equal(torch.export.load(file).module()(**other), kernel(**other))


class Residual(torch.nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.scale, self.layer = torch.nn.Parameter(torch.tensor(2.0)), as_module(kernel)

    def forward(self, x, offsets=None):
        return x + self.layer(x=x * self.scale, offsets=offsets)


@pytest.mark.parametrize("wrap", [lambda module: module, compiled], ids=["eager", "compiled"])
def test_a_jagged_result_shares_its_inputs_offsets(linear, wrap):
    block = wrap(Residual(linear))
    for offsets in (OFFSETS, torch.tensor([0, 3, 9], dtype=torch.int32)):
        values = torch.randn(int(offsets[-1]), 8)
        x = jagged(values, offsets)
        found = block(x)
        assert found.shape == x.shape
        assert_equal((found + x).values(), values + linear(x=values * 2, offsets=offsets) + values)


@pytest.mark.parametrize("wrap", [lambda module: module, compiled], ids=["eager", "compiled"])
def test_inference_beside_parameters_works_and_backward_raises(linear, wrap):
    x, block = torch.randn(5, 8), wrap(Residual(linear))
    found = block(x, OFFSETS)
    assert_equal(found, x + linear(x=x * 2, offsets=OFFSETS))
    with pytest.raises(ragtune.RagtuneError, match="has no gradient"):
        found.sum().backward()
    with torch.inference_mode():
        assert not block(x, OFFSETS).requires_grad

    kernel, (batch, *_) = load("linear")
    tracked = wrap(as_module(kernel.bind(weight=torch.nn.Parameter(batch.pop("weight")))))
    with pytest.raises(ragtune.RagtuneError, match="has no gradient"):
        tracked(**batch).sum().backward()


@pytest.mark.full
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_result_for_each_segment_meets_other_tensors_of_that_size(strict):
    kernel, (batch, other, *_) = bound_case("bag")

    class Mean(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bag, self.head = as_module(kernel), torch.nn.Linear(4, 2)

        def forward(self, indices, offsets):
            return self.head(self.bag(table=batch["table"], indices=indices, offsets=offsets) / offsets.diff()[:, None])

    mean, shapes = Mean(), ([Dim.DYNAMIC], [Dim.DYNAMIC])
    program = torch.export.export(mean, (other["indices"], other["offsets"]), dynamic_shapes=shapes, strict=strict)
    given = other["indices"][:6], torch.tensor([0, 1, 2, 4, 6])
    torch.testing.assert_close(program.run_decompositions().module()(*given), mean(*given))


def test_other_derivatives_are_refused(linear):
    module, x = as_module(linear), torch.randn(5, 8)
    with pytest.raises(ragtune.InputError, match="no derivative"):
        torch.func.jvp(lambda x: module(x=x, offsets=OFFSETS), (x,), (x,))
    with pytest.raises(RuntimeError):
        torch.func.grad(lambda x: module(x=x, offsets=OFFSETS).sum())(x)
    with pytest.raises(ragtune.RagtuneError, match="has no gradient"):
        module(x=jagged(x.requires_grad_())).values().sum().backward()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: {"x": x}, "offsets is missing"),
        (lambda x: {"x": x, "offsets": OFFSETS, "weight": x}, "weight is unknown or already bound"),
        (lambda x: {"x": x, "offsets": OFFSETS, "out": x}, "takes no out"),
        (lambda x: {"x": "text", "offsets": OFFSETS}, "x must be a tensor, not str"),
        (lambda x: {"x": x.double(), "offsets": OFFSETS}, "x must have dtype float32"),
        (lambda x: {"x": x, "offsets": [0, 2.5, 5]}, "one row of integers"),
        (lambda x: {"x": x, "offsets": [0, [2], 5]}, "offsets must be a tensor, or a list of numbers"),
        (lambda x: {"x": x, "offsets": [0, 4]}, "must end at the 5 rows"),
        (lambda x: {"x": jagged(x, lengths=torch.tensor([1, 0, 2]))}, "holes"),
        (lambda x: {"x": jagged(x).transpose(1, 2)}, "ragged in dimension 1"),
        (lambda x: {"x": jagged(x), "offsets": [0, 1, 2, 5]}, "one set of offsets"),
        (lambda x: {"x": torch.nested.nested_tensor([x, x])}, "layout=torch.jagged"),
        (lambda x: {"x": x, "offsets": jagged(x)}, "offsets cannot be a nested tensor"),
    ],
)
def test_bad_arguments_are_named(linear, arguments, message):
    with pytest.raises(ragtune.InputError, match=message):
        as_module(linear)(**arguments(torch.randn(5, 8)))


def test_lists_and_numpy_arrays_become_tensors(linear):
    x = torch.randn(5, 8)
    for module in (as_module(linear), compiled(as_module(linear))):
        assert_equal(module(x=x.numpy(), offsets=OFFSETS.tolist()), linear(x=x, offsets=OFFSETS))


def test_modules_of_one_signature_share_a_graph_and_keep_their_own_weights():
    kernel, (batch, *_) = load("linear")
    weight, counter = batch.pop("weight"), CompileCounterWithBackend("eager")
    for factor in range(12):
        bound = kernel.bind(weight=weight * factor)
        assert_equal(compiled(as_module(bound), counter)(**batch), bound(**batch))
    assert counter.frame_count == 1


def test_a_copy_of_a_network_views_its_own_parameter():
    kernel, (batch, *_) = load("linear")
    network = torch.nn.Module()
    network.bias = torch.nn.Parameter(batch.pop("bias"))
    network.layer = as_module(kernel.bind(weight=batch.pop("weight")).bind_view(bias=network.bias)).eval()
    before = network.layer(**batch).detach()
    for twin in (copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        twin.bias.data += 1
        torch.testing.assert_close(twin.layer(**batch), before + 1)
        assert_equal(network.layer(**batch), before)
        assert not twin.layer.training and list(twin.state_dict()) == ["bias"]


def test_a_kernel_lives_as_long_as_a_module_or_a_program_needs_it():
    kernel, (batch, *_) = bound_case("linear")
    expected, alive, module = kernel(**batch), weakref.ref(kernel), as_module(kernel)
    module(**batch)
    del kernel, module
    assert alive() is None

    module = as_module(bound_case("linear")[0])
    alive, program = weakref.ref(module.target), torch.export.export(module, (), batch)
    del module
    gc.collect()
    assert_equal(program.module()(**batch), expected)


IN_ANOTHER_PROCESS = """
import sys, pytest, torch, ragtune
from ragtune.integrations.torch import as_module

program, (constants, batch, expected) = torch.export.load("program.pt2").module(), torch.load("values.pt")
kernel = ragtune.load(sys.argv[1])
other = as_module(kernel.bind(**{name: 2 * x for name, x in constants.items()}))
with pytest.raises(ragtune.InputError, match="not loaded here"):
    program(**batch)
same = as_module(kernel.bind(**constants))
assert torch.equal(program(**batch), expected)
"""


@pytest.mark.full
def test_a_saved_program_finds_an_equal_kernel_in_another_process(tmp_path):
    kernel, (batch, *_) = load("linear")
    constants = {name: batch.pop(name) for name in ("weight", "bias")}
    module = as_module(kernel.bind(**constants))
    torch.export.save(torch.export.export(module, (), batch, strict=True), tmp_path / "program.pt2")
    torch.save((constants, batch, module(**batch)), tmp_path / "values.pt")
    subprocess.run([sys.executable, "-c", IN_ANOTHER_PROCESS, FOLDER / "linear.ragtune"], cwd=tmp_path, check=True)


@pytest.mark.full
def test_inductor_compiles_around_the_call(linear):
    block = compiled(Residual(linear), "inductor", dynamic=True)
    with torch.no_grad():
        for offsets in (OFFSETS, torch.tensor([0, 3, 9, 11, 12])):
            x = torch.randn(int(offsets[-1]), 8)
            expected = x + linear(x=x * 2, offsets=offsets)
            assert_equal(block(x, offsets), expected)
            assert_equal(block(jagged(x, offsets)).values(), expected)


@pytest.mark.full
@pytest.mark.parametrize("wrap", [lambda module: module, compiled], ids=["eager", "compiled"])
def test_each_nested_tensor_brings_its_own_offsets(wrap):
    kernel, (batch, *_) = load("attention")
    q, (k, v) = (
        jagged(batch["q"], batch["offsets"]),
        (jagged(batch[name], batch["kv_offsets"].clone()) for name in "kv"),
    )
    module = wrap(as_module(kernel))
    mixed, lse = module(q=q, k=k, v=v)
    assert mixed.shape == q.shape and lse.shape == q.shape[:3]
    assert_equal((mixed.values(), lse.values()), kernel(**batch))
    with pytest.raises(ragtune.InputError, match="k, v must have one set of kv_offsets"):
        module(q=q, k=k, v=jagged(batch["v"], torch.tensor([0, 2, 3, 7])))


@pytest.mark.full
def test_a_kernel_on_a_gpu_takes_the_cpus_tensors():
    _, (batch, *_) = load("linear")
    kernel = ragtune.load(FOLDER / "opencl", device="opencl").bind(weight=batch.pop("weight"))
    assert_equal(compiled(copy.deepcopy(as_module(kernel)))(**batch), kernel(**batch))
    with pytest.raises(ragtune.InputError, match="a kernel or a model, not PosixPath"):
        as_module(FOLDER / "opencl")


@pytest.mark.full
def test_a_triangle_needs_no_offsets():
    kernel, (batch, *_) = load("trmm")
    del batch["offsets"]
    assert_equal(compiled(as_module(kernel))(**batch), kernel(**batch))


@pytest.mark.full
def test_a_model_gives_the_outputs_that_are_asked_for():
    model, ids = ragtune.load(FOLDER / "encoder"), torch.tensor([3, 1, 4, 1, 5])
    names = ["sentence_embedding", "last_hidden_state", "sentence_embedding"]
    batch, module = {"input_ids": ids, "offsets": OFFSETS}, copy.deepcopy(as_module(model))
    pooled, hidden, _ = expected = model(**batch, output=names)
    torch.library.opcheck(module.op, module.op_arguments(**batch, output=names))
    for call in (module, compiled(module)):
        assert_equal(call(**batch), hidden)
        assert_equal(call(**batch, token_type_ids=torch.zeros_like(ids), output=names), expected)
        assert_equal(call(input_ids=jagged(ids)).values(), hidden)
        assert_equal(call(input_ids=jagged(ids), output=names[0]), pooled)
    shapes = {"input_ids": [Dim("tokens")], "offsets": [Dim("bounds")], "output": None}
    program = torch.export.export(module, (), batch | {"output": names[0]}, dynamic_shapes=shapes).module()
    other = {"input_ids": ids.repeat(2), "offsets": torch.tensor([0, 10]), "output": names[0]}
    assert_equal(program(**other), model(**other))
    with pytest.raises(ragtune.InputError, match="output must be one of"):
        module(**batch, output="logits")


@pytest.mark.full
def test_a_models_input_may_be_a_tuple():
    x = torch.randn(5, 4), torch.randn(5, 4)
    assert_equal(compiled(as_module(ragtune.load(FOLDER / "tuple")))(x=x, offsets=OFFSETS), x[0] + x[1])
