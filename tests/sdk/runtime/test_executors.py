"""A device is one executor and a line in the registry. This one computes with NumPy, and has several results."""

import numpy as np
import pytest
from cpus import operator

from ragtune import BundleError, InputError, load
from ragtune.runtime import archive, executors
from ragtune.runtime.bundle import Bundle, digest_of, read_bundle, write_bundle
from ragtune.runtime.executors.base import Executor, HostExecutable
from ragtune.runtime.manifest import Argument, Library, Manifest, Signature
from ragtune.runtime.target import Target

TARGET = Target(backend="abacus", arch="abacus", isa="beads")
X = Argument(name="x", dtype="int8", layout="packed", dims=("offsets",))
SCALE = Argument(name="scale", dtype="float32", layout="shared", dims=())
SCALED = Argument(name="scaled", dtype="float32", layout="packed", dims=("offsets",))
POSITIVE = Argument(name="positive", dtype="bool", layout="packed", dims=("offsets",))
CALL = {"x": np.array([3, -1, 2], np.int8), "scale": np.float32(0.5), "offsets": [0, 1, 3]}
EXPECTED = [1.5, -0.5, 1.0], [True, False, True]


class Abacus(Executor):
    name, title = "abacus", "an abacus"

    def target(self, device):
        return TARGET

    def baseline(self, target):
        return TARGET

    def load(self, bundle, library, device, threads):
        return Beads(bundle.manifest.signature, library)


class Beads(HostExecutable):
    def compute(self, batch, inputs, results):
        arrays = self.constants | inputs
        results[0][...] = arrays["x"] * arrays["scale"]
        results[1][...] = arrays["x"] > 0


ABACUS = Abacus()


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(executors.EXECUTORS, "abacus", "abacus")
    resolve = executors._resolve
    monkeypatch.setattr(executors, "_resolve", lambda name: ABACUS if name == "abacus" else resolve(name))


def bundle(inputs=(X, SCALE), outputs=(SCALED, POSITIVE)):
    library = Library(digest=digest_of(b""), target=TARGET, threads=1, schedule={}, generator_version=1)
    signature = Signature(inputs=inputs, offsets=("offsets",), outputs=outputs)
    manifest = Manifest(operator=operator("layer_norm", features=1), signature=signature, libraries=(library,))
    return write_bundle(Bundle(manifest, {library.digest: b""}))


def test_several_results_are_a_tuple_each_of_its_own_dtype():
    kernel = load(bundle())
    for results in (kernel(**CALL), kernel.bind(scale=CALL["scale"])(x=CALL["x"], offsets=CALL["offsets"])):
        assert isinstance(results, tuple) and [each.dtype for each in results] == [np.float32, np.bool_]
        np.testing.assert_equal(results, EXPECTED)


def test_out_takes_a_tuple():
    out = np.zeros(6, np.float32)[::2], np.zeros(3, bool)
    assert load(bundle())(**CALL, out=out) is out
    np.testing.assert_equal(out, EXPECTED)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"out": np.zeros(3, np.float32)}, "out must be a tuple of arrays, for scaled, positive"),
        ({"out": (np.zeros(3, np.float32),)}, "out must be a tuple"),
        ({"out": (np.zeros(3, np.float32), np.zeros(3, np.int8))}, r"out\[1\] must have dtype bool, not int8"),
        ({"out": (np.zeros(2, np.float32), np.zeros(3, bool))}, r"out\[0\] must have shape \[3\], not \[2\]"),
        ({"x": np.zeros(3, np.int64)}, "x must have dtype int8, not int64"),
        ({"scale": np.zeros(1, np.float32)}, r"scale must have shape \[\], not \[1\]"),
        ({"stream": 0}, "stream is unknown"),
    ],
)
def test_every_device_gets_the_same_checks(changes, message):
    with pytest.raises(InputError, match=message):
        load(bundle())(**CALL | changes)


@pytest.mark.parametrize(
    ("inputs", "outputs", "version"),
    [([SCALE], [SCALED], 2), ([X], [SCALED], 3), ([SCALE], [POSITIVE], 3), ([SCALE], [SCALED, SCALED], 3)],
)
def test_only_a_bundle_that_needs_it_has_format_3(inputs, outputs, version):
    assert read_bundle(bundle(inputs, outputs)).manifest.format_version == version


def test_a_release_that_reads_format_2_says_to_upgrade(monkeypatch):
    monkeypatch.setattr(archive, "FORMAT_VERSION", 2)
    with pytest.raises(BundleError, match="has format 3, and this ragtune reads up to 2: upgrade ragtune"):
        load(bundle())
