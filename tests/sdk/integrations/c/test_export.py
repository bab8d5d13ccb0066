"""The folder that an export writes, and the kernels that its library picks."""

import os
import re
import resource
import subprocess
import sys

import pytest
from c_libraries import UNSUPPORTED_CPU, Failure, open_library, run, run_example
from cpus import HOST, bundle, operator
from manual import ROOT

import ragtune
from ragtune.integrations.c import export
from ragtune.integrations.c.folders import write_export
from ragtune.runtime import arm
from ragtune.runtime.bundle import Bundle, merge_bundles, read_bundle, write_bundle
from ragtune.runtime.target import EXTENSIONS, INSTRUCTION_SETS, Target, host_flags, usable_cpus

OPERATOR = operator("segment_reduce", features=4)
RELEASE = ROOT / "tests/compatibility/releases/0.1.0"
FILES = ["ragtune_bundle.h", "libragtune_bundle.so", "example.c", "Makefile"]
FLAGS = [*next(iter(INSTRUCTION_SETS[HOST.arch].values())), *EXTENSIONS]


def labelled(*changes):
    """A bundle that has one library several times, each with some other fields."""
    built = read_bundle(bundle(OPERATOR))
    libraries = tuple(built.manifest.libraries[0].model_copy(update=each) for each in changes)
    return write_bundle(Bundle(built.manifest.model_copy(update={"libraries": libraries}), built.binaries))


def called(model, **changes):
    return {"target": HOST.model_copy(update={"model": model}), **changes}


BASELINE = {"target": HOST.baseline(), "flags": ()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_folder_can_be_moved_and_needs_only_the_c_library(tmp_path):
    path, folder, moved = tmp_path / "a 'b'.ragtune", tmp_path / 'new/a "b" $c', tmp_path / "it's moved"
    path.write_bytes((RELEASE / "model.ragtune").read_bytes())
    assert export(path, folder) == [folder / name for name in (*FILES[:2], "weights", *FILES[2:])]
    printed = run_example(folder)
    path.unlink()
    folder.rename(moved)
    assert run(moved / "example", env={}) == printed and "sentence_embedding, 32 values" in printed
    library = moved / "libragtune_bundle.so"
    assert re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", library)) == ["libc.so.6"]
    declared = re.findall(r"^\w.*\b(ragtune_\w+)\(", (moved / FILES[0]).read_text(), re.MULTILINE)
    assert sorted(run("nm", "-D", "--defined-only", "-j", library).split()) == sorted(declared)


def test_it_replaces_an_earlier_export_and_leaves_the_rest(tmp_path):
    export(RELEASE / "model.ragtune", tmp_path)
    run_example(tmp_path)
    (tmp_path / "main.c").write_text("mine")
    export(bundle(OPERATOR), tmp_path)
    assert sorted(contents(tmp_path)) == sorted([*FILES, "example", "main.c"])
    assert "out, 8 values" in run_example(tmp_path)


@pytest.mark.parametrize("name", [*FILES, "weights"])
def test_a_users_own_file_is_not_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ragtune.InputError, match=f"holds your own {name}"):
        export(RELEASE / "model.ragtune", tmp_path)
    assert contents(tmp_path) == {name: b"mine"}


def test_an_example_that_was_edited_is_the_users_own(tmp_path):
    example = export(bundle(OPERATOR), tmp_path)[2]
    example.write_text(example.read_text() + "/* mine */\n")
    before = contents(tmp_path)
    with pytest.raises(ragtune.InputError, match=r"holds your own example\.c"):
        export(RELEASE / "kernel.ragtune", tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("source", "options", "problem"),
    [
        (RELEASE / "cuda.ragtune", {}, "only a CPU's bundle can be exported to C, and this one is for cuda"),
        (RELEASE / "calls.json", {}, "not a ragtune bundle"),
        (RELEASE / "kernel.ragtune", {"threads": 0}, "threads must be a whole number from 1"),
        (RELEASE / "model.ragtune", {"device_class": "m1"}, "CPU classes are .*generic-sse2, and not 'm1'"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, source, options, problem):
    with pytest.raises(ragtune.InputError, match=problem):
        export(source, tmp_path / "c", **options)
    assert not contents(tmp_path)


def test_a_missing_compiler_or_a_file_in_the_way_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(ragtune.InputError, match="file is not a folder"):
        export(RELEASE / "kernel.ragtune", tmp_path / "file/c")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(ragtune.RagtuneError, match="needs a C compiler: run `apt install gcc`"):
        export(RELEASE / "kernel.ragtune", tmp_path / "c")
    assert list(contents(tmp_path)) == ["file"]


def test_a_write_that_fails_leaves_everything_as_it_was(tmp_path):
    export(bundle(OPERATOR), tmp_path)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    files = {"ragtune_bundle.h": [b"short"], "example.c": [bytes(1 << 20)] * 64}
    resource.setrlimit(resource.RLIMIT_FSIZE, (32 << 20, limits[1]))
    try:
        for folder in (tmp_path, tmp_path / "new/c"):
            with pytest.raises(ragtune.InputError, match="File too large"):
                write_export(folder, files)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@pytest.mark.filterwarnings("ignore:this CPU lacks")
@pytest.mark.parametrize(
    ("libraries", "threads", "picked"),
    [
        ([BASELINE, called("other"), {}], 0, HOST.device_class),
        ([BASELINE, called("a", provenance={"timing": "modelled"}), called("b"), called("c")], 0, f"b-{HOST.isa}"),
        ([called("a", threads=1), called("b", threads=4), called("c", threads=16)], 5, f"b-{HOST.isa}"),
        ([{"flags": ("from_the_future",)}, BASELINE], 0, HOST.baseline().device_class),
    ],
)
def test_it_picks_the_library_and_the_threads_that_python_picks(tmp_path, libraries, threads, picked):
    export(source := labelled(*libraries), tmp_path)
    kernel = ragtune.load(source, threads=threads or None)
    with open_library(tmp_path, threads=threads) as handle:
        assert handle.device_class == kernel.library.target.device_class == picked
        assert handle.threads == kernel.threads


def test_an_export_can_set_the_class_and_the_default_threads(tmp_path):
    export(
        labelled({}, called("other"), BASELINE), tmp_path, threads=usable_cpus() + 1, device_class=f"other-{HOST.isa}"
    )
    with open_library(tmp_path) as usual, open_library(tmp_path, threads=1000) as most:
        assert (usual.device_class, usual.threads, most.threads) == (f"other-{HOST.isa}", usable_cpus() + 1, 256)


def test_the_instructions_that_this_cpu_lacks_are_named(tmp_path):
    export(labelled({"flags": tuple(FLAGS)}), tmp_path)
    with pytest.raises(Failure) as failure:
        open_library(tmp_path)
    assert failure.value.status == UNSUPPORTED_CPU
    assert str(failure.value).partition("this CPU lacks")[2].split() == [f for f in FLAGS if f not in host_flags()]


def test_an_arm_core_is_known_by_its_numbers():
    assert arm.numbered_model("neoverse-n1", ["asimddp"]) == "aarch64 0x41 0xd0c asimddp"
    assert arm.numbered_model("neoverse-v1 no i8mm", ["asimddp", "bf16"]) == "aarch64 0x41 0xd40 asimddp bf16"
    assert arm.numbered_model("generic", []) == "generic"


@pytest.mark.full
@pytest.mark.skipif(HOST.arch != "x86_64" or HOST.isa == "sse2", reason="it emulates an older x86 CPU")
def test_an_older_cpu_gets_the_baseline_or_an_error(tmp_path):
    export(bundle(OPERATOR), tmp_path)
    run_example(tmp_path)
    command = ["qemu-x86_64", "-cpu", "Nehalem", tmp_path / "example"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "error 3: " in done.stderr and "this CPU lacks avx2 fma" in done.stderr
    export(merge_bundles([(bundle(OPERATOR, target), {}) for target in (HOST, HOST.baseline())]), tmp_path)
    here, emulated = run_example(tmp_path).splitlines(), run(*command).splitlines()
    assert here[0].startswith(HOST.device_class) and emulated[0].startswith("generic-sse2") and here[1] == emulated[1]


@pytest.mark.full
@pytest.mark.skipif(HOST.arch != "x86_64", reason="it cross-compiles")
def test_a_bundle_for_arm_is_cross_compiled(tmp_path):
    target = Target(arch="aarch64", isa="neon")
    both = merge_bundles([(bundle(OPERATOR, each), {}) for each in (target, HOST)])
    export(both, tmp_path / "here")
    export(both, tmp_path, device_class=target.device_class)
    run("make", "-s", "CC=aarch64-linux-gnu-gcc", cwd=tmp_path, env={"PATH": os.environ["PATH"]})
    emulated = run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", tmp_path / "example")
    assert (
        emulated.startswith("generic-neon")
        and emulated.splitlines()[1] == run_example(tmp_path / "here").splitlines()[1]
    )
