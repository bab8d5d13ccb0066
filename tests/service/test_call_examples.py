"""The call that `ragtune tune` and the dashboard offer for copying is one that runs."""

import numpy as np
import pytest
from cpus import as_tuple, bundle, inputs
from expressions import expression

from ragtune import load
from service.operators import call_of

DIMS = {"e": "offsets", "n": {"typical": 7}}
INPUTS = {"x": "e", "col": {"dims": ["e"], "index_into": "n"}}


@pytest.mark.parametrize(
    ("compute", "outputs"),
    [(["y[col[e]] += x[e]"], None), (["y[col[e]] = x[e]"], None), (["z[e] = x[e]", "y[col[e]] = x[e]"], ["z", "y"])],
)
def test_it_gives_a_scatters_size_or_its_array(compute, outputs):
    op = expression(DIMS, INPUTS, *compute, outputs=outputs)
    kernel, given = load(bundle(op)), inputs(op, [1]) | {"y": np.zeros(7, np.float32)}
    names, out = call_of(kernel.manifest.signature)
    arguments = [*(f"{name}={name}" for name in names), f"out={out}"]
    y = as_tuple(eval(f"kernel({', '.join(arguments)})", {"kernel": kernel, **given}))[-1]
    assert y[given["col"][0]] == given["x"][0] and (y is given["y"]) == bool(out)
