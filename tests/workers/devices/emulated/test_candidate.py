"""A kernel that goes wrong under qemu is caught as it is on a real board."""

import subprocess

import cpus
import numpy as np
import pytest
from cpus import bundle, operator
from graphs import encoder, offsets_of

from ragtune import RagtuneError, Workload
from ragtune.runtime.bundle import Bundle, digest_of, read_bundle, write_bundle
from ragtune.runtime.model_bundle import LooseModel, ModelParts
from ragtune.runtime.parameters import pack_parameters
from ragtune.toolchain import c_compiler
from tuner.graph.compiler import compile_graph
from tuner.graph.evaluate import evaluate
from workers.devices import device_asked_for
from workers.devices.emulated import guest, target_of
from workers.devices.emulated.guest import core_named
from workers.devices.emulated.model import EmulatedModel
from workers.measuring import Measurer, Task
from workers.options import Options

A72, A76 = map(target_of, ("cortex-a72", "cortex-a76"))
SUM = operator("segment_reduce", features=4, reduce="sum")


def failure_of(op, target, built):
    with Measurer() as measurer:
        return measurer.check(Task(Workload(operator=op, shapes={"batches": [[3, 5]]}), target), built)


@pytest.mark.parametrize(
    ("statement", "status", "detail"),
    [
        ("((float *)frame[5])[-1] = 1", "wrong_result", "wrote outside its output"),
        ("*(volatile long *)8 = 1", "crash", "under qemu, it died of SIGSEGV"),
    ],
)
def test_a_faulty_library_fails_its_trial(tmp_path, statement, status, detail):
    source = (
        f"long ragtune_pack(long *frame) {{ return 0; }} long ragtune_run(long *frame) {{ {statement}; return 0; }}"
    )
    (tmp_path / "faulty.c").write_text(source)
    subprocess.run([*c_compiler("aarch64"), "-shared", "-fPIC", "faulty.c", "-o", "a.so"], cwd=tmp_path, check=True)
    binary, manifest = (tmp_path / "a.so").read_bytes(), read_bundle(bundle(SUM, A76)).manifest
    libraries = (manifest.libraries[0].model_copy(update={"digest": digest_of(binary)}),)
    faulty = write_bundle(Bundle(manifest.model_copy(update={"libraries": libraries}), {digest_of(binary): binary}))
    found = failure_of(SUM, A76, faulty)
    assert (found.status, detail in found.detail) == (status, True), found


@pytest.mark.full
def test_the_emulated_core_lacks_what_the_real_one_lacks():
    op = operator("linear", in_features=8, out_features=4, precision="int8")
    assert "SIGILL" in failure_of(op, A72, bundle(op, A76)).detail


def test_an_unknown_core_and_a_missing_emulator_are_named(monkeypatch):
    def probe(core):
        options = Options.parse(["--server=unused", f"--emulate={core}"])
        return device_asked_for(options).probe(options)

    with pytest.raises(RagtuneError, match=r"no core 'z80'.*cortex-a76"):
        probe("z80")
    monkeypatch.setenv("PATH", "")
    guest._command.cache_clear()
    with pytest.raises(RagtuneError, match="apt install qemu-user"):
        probe("cortex-a76")


def test_a_whole_model_runs_under_qemu_on_several_threads():
    graph, arm, offsets = encoder(layers=1), target_of("cortex-a72"), offsets_of([5, 0, 9])
    compiled = compile_graph(graph)
    bundle = ModelParts({}, compiled.steps, [cpus.bundle(each, arm) for each in compiled.kernels]).to_bytes()
    parameters = np.frombuffer(pack_parameters(compiled.parameters), np.uint8)
    model = EmulatedModel(LooseModel(bundle, parameters), 2, core_named("cortex-a72"))
    inputs = {name: np.arange(14) % 2 for name in graph.inputs}
    expected = evaluate(graph, inputs, offsets)
    for name in model.outputs:
        np.testing.assert_allclose(model(**inputs, offsets=offsets, output=name), expected[name], atol=1e-4)
    assert min(model.profile(**inputs, offsets=offsets)) > 0
