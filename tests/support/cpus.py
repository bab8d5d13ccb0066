"""Building kernels in the test's own process, and comparing them with the float64 reference."""

import functools
import random

import numpy as np
from pydantic import TypeAdapter

from measure.cases import Cases
from measure.check import WrongResult
from measure.guards import Guarded
from ragtune import Workload, load
from ragtune.operators import Operator
from ragtune.runtime.target import INSTRUCTION_SETS, host_flags, host_target
from tuner.backends import get_backend
from tuner.ops import program_of
from tuner.ops.reference import reference
from tuner.ops.samples import sample_inputs

BACKEND = get_backend("cpu")
HOST = host_target()
TARGETS = [
    HOST.model_copy(update={"isa": isa})
    for isa, flags in INSTRUCTION_SETS[HOST.arch].items()
    if host_flags().issuperset(flags)
]
"""Every instruction set that runs here."""


def operator(kind, **fields):
    return TypeAdapter(Operator).validate_python({"kind": kind, **fields})


def schedule_for(op, target=HOST, seed=None, **knobs):
    """The default with these knobs changed, or with a seed, a random schedule that has them."""
    space = BACKEND.space(op, target, 2).fix(knobs)
    return space.default if seed is None else space.sample(random.Random(seed))


@functools.cache
def bundle(op, target=HOST, seed=None, **knobs):
    return BACKEND.build(op, schedule_for(op, target, seed, **knobs), target, 2)


def inputs(op, lengths, seed=0):
    """`lengths` is a list, or lists by offsets argument."""
    lengths = lengths if isinstance(lengths, dict) else {"offsets": lengths}
    return sample_inputs(program_of(op), {name: np.array(each, np.int64) for name, each in lengths.items()}, seed)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_close(found, expected, tolerance, name=""):
    """Integers must be equal. For floats the tolerance is a share of the largest finite value."""
    assert found.size == expected.size
    found = np.asarray(found).reshape(expected.shape)
    if found.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected, name)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1e-30
    np.testing.assert_allclose(found.astype(np.float64), expected, rtol=0, atol=tolerance * scale, err_msg=name)


def assert_matches(op, results, arrays):
    program = program_of(op)
    for tensor, found in zip(program.results, as_tuple(results), strict=True):
        assert_close(found, reference(program, arrays, tensor.name), program.tolerance_of(tensor), tensor.name)


def check(op, built, batches, threads=(1, 3), change=dict):
    """Run into NaNs between guard zones, so that a kernel that skips an element or writes one too many fails."""
    kernels = [load(built, threads=count) for count in threads]
    for number, lengths in enumerate(batches):
        arrays = change(inputs(op, lengths, number))
        first = kernels[0](**arrays)
        assert_matches(op, first, arrays)
        for kernel in kernels:
            pairs = zip(program_of(op).results, as_tuple(first), strict=True)
            guarded = [Guarded.holding(_spoilt(op, *pair)) for pair in pairs]
            outs = tuple(each.array for each in guarded)
            again = kernel(**arrays, out=outs if isinstance(first, tuple) else outs[0])
            assert all(each.guards_are_intact() for each in guarded)
            for each, expected in zip(as_tuple(again), as_tuple(first), strict=True):
                np.testing.assert_array_equal(each, expected)


def _spoilt(op, tensor, like):
    """A result that is written in place keeps what it holds, and without `out` that is 0."""
    return np.full_like(like, 0 if program_of(op).is_updated(tensor) else 77 if tensor.is_integer else np.nan)


def check_as_a_board_does(op, built, schedule, target=HOST):
    """Between guard zones, on empty batches, a NaN and hard values, in each algorithm that the kernel holds."""
    shapes = {"lengths": [dict.fromkeys(op.offsets_arguments, 5)]}
    cases, kernel = Cases(Workload.parse({"operator": op.canonical(), "shapes": shapes}), 1 << 33), load(built)
    for case in cases.edges([], BACKEND.rewritten_lengths(op, schedule, target)):
        with np.errstate(all="ignore"):
            outs = tuple(out.array for out in case.outs)
            kernel(**case.arrays, out=outs if len(outs) > 1 else outs[0])
        try:
            case.verify([1.0] * len(case.outs))
        except WrongResult as error:
            raise WrongResult(f"{case.label}: {error}") from None
