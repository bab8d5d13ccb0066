import contextlib
import io
import json
import random
import subprocess
import sys
import zipfile

import pytest
from cpus import HOST, assert_matches, bundle, inputs, operator

from ragtune import load
from ragtune.errors import BundleError
from ragtune.runtime import bundle as bundles
from ragtune.runtime.bundle import merge_bundles, read_bundle
from ragtune.runtime.executors import cpu

LINEAR = operator("linear", in_features=70, out_features=83, bias=True, activation="gelu")


def edited(built, manifest=lambda fields: None, binary=lambda content: content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(built)) as old, zipfile.ZipFile(buffer, "w") as new:
        fields = json.loads(old.read("manifest.json"))
        manifest(fields)
        new.writestr("manifest.json", json.dumps(fields))
        for name in old.namelist()[1:]:
            new.writestr(name, binary(old.read(name)))
    return buffer.getvalue()


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_cut_off_bundle_is_named(tmp_path, share):
    path, built = tmp_path / "my kernel.ragtune", bundle(LINEAR)
    path.write_bytes(built[: int(len(built) * share)])
    with pytest.raises(BundleError, match=r"my kernel\.ragtune is cut off"):
        load(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(BundleError, match=r"cannot read .*none\.ragtune: No such file"):
        load(tmp_path / "none.ragtune")


def test_a_changed_library_is_never_loaded():
    with pytest.raises(BundleError, match="does not match its digest"):
        load(edited(bundle(LINEAR), binary=lambda content: content[:-1] + b"!"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda fields: fields.update(format_version=99), "has format 99.*upgrade ragtune"),
        (lambda fields: fields["libraries"][0].update(calling_convention=9), "calling convention 9"),
        (lambda fields: fields.pop("signature"), "bad manifest: signature"),
        (lambda fields: fields["libraries"][0]["target"].update(arch="riscv64"), "it is for Linux riscv64"),
    ],
)
def test_a_manifest_that_cannot_be_used_says_why(edit, message):
    with pytest.raises(BundleError, match=message):
        load(edited(bundle(LINEAR), edit))


def test_a_bundle_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(bundles, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(BundleError, match="the limit is 1,000"):
        load(bundle(LINEAR))


def test_a_flipped_byte_is_an_error_or_changes_nothing():
    built, rng = bundle(LINEAR), random.Random(0)
    for at in [*range(60), *range(len(built) - 220, len(built)), *rng.sample(range(len(built)), 200)]:
        with contextlib.suppress(BundleError):
            damaged = read_bundle(built[:at] + bytes([built[at] ^ rng.randint(1, 255)]) + built[at + 1 :])
            assert damaged == read_bundle(built)


def test_a_cpu_without_the_tuned_instructions_gets_the_baseline_and_a_warning(monkeypatch):
    tuned = edited(bundle(LINEAR), lambda fields: fields["libraries"][0]["flags"].append("avx9000"))
    merged = merge_bundles([(tuned, {}), (bundle(LINEAR, HOST.baseline()), {})])
    with pytest.warns(RuntimeWarning, match="lacks avx9000"):
        kernel = load(merged)
    assert kernel.library.target.is_baseline
    arrays = inputs(LINEAR, [20])
    assert_matches(LINEAR, kernel(**arrays), arrays)

    flags = cpu.host_flags() | {"avx9000"}
    monkeypatch.setattr(cpu, "host_flags", lambda: flags)
    assert load(merged).library.target == HOST


def test_only_one_operator_can_be_merged():
    with pytest.raises(BundleError, match="one operator"):
        merge_bundles([(bundle(LINEAR), {}), (bundle(operator("attention", heads=2, head_dim=64)), {})])


def test_pytorch_tensors_go_in_and_come_out_with_no_compiler_loaded(tmp_path):
    (tmp_path / "linear.ragtune").write_bytes(bundle(LINEAR))
    program = """
import sys, torch, ragtune
layer, x = torch.nn.Linear(70, 83), torch.randn(70, 12).T
kernel = ragtune.load("linear.ragtune").bind(weight=layer.weight, bias=layer.bias)
result = kernel(x=x, offsets=torch.tensor([0, 5, 12], dtype=torch.int32))
torch.testing.assert_close(result, torch.nn.functional.gelu(layer(x)))
out = torch.empty(12, 83)
assert kernel(x=x, offsets=[0, 12], out=out) is out and out.equal(result)
assert not {"tvm", "tuner"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
