"""docs/extending.md, followed on a copy of the source: each extension is one new module and its registries' lines."""

import pytest
from manual import ROOT, Step, patched, steps
from reader import Reader, write_checkout

UNFUSED = """
import numpy as np, ragtune
from ragtune.runtime.target import host_target
from tuner.backends import get_backend

kernel = ragtune.load("unfused.ragtune")
assert kernel.library.schedule["arithmetic"] == "unfused"
# The two products cancel only if the second is rounded, as the first is.
x = np.full((5, 2), 1 + 2**-12, np.float32)
weight = np.tile(x[0] * np.float32([1, -1]), (8, 1))
assert not kernel(x=x, weight=weight, offsets=[0, 5]).any()
assert np.allclose(kernel(x=x, weight=abs(weight), offsets=[0, 5]), x @ abs(weight).T)
assert "unfused" in get_backend("cpu").describe(kernel.manifest.operator, kernel.library.schedule, host_target())
"""
TOY = """
import numpy as np, ragtune

kernel = ragtune.load("toy.ragtune")
x = np.random.default_rng(0).normal(size=(7, 64)).astype(np.float32)
assert kernel.library.target.backend == "toy"
assert np.allclose(kernel(x=x, offsets=[0, 3, 3, 7]), [x[:3].sum(0), np.zeros(64), x[3:].sum(0)])
"""


@pytest.mark.parametrize(
    ("section", "registries", "check"), [("A micro-kernel", 1, UNFUSED), ("A back end", 3, TOY)], ids=["kernel", "toy"]
)
@pytest.mark.full
def test_an_extension_is_tuned_through_the_service_and_loads(section, registries, check, tmp_path):
    diff, *commands = (step for step in steps("extending") if step.section == section)
    changed = [path for path in patched(diff.text) if (ROOT / path).exists()]
    assert len(patched(diff.text)) == 1 + registries
    assert len(changed) == registries and all(path.endswith("/__init__.py") for path in changed)
    write_checkout(tmp_path / "checkout")
    with Reader(tmp_path / "checkout", tmp_path / "home", TRIALS="2") as reader:
        for step in (diff, *commands, Step("python", check, section)):
            reader.follow(step)
