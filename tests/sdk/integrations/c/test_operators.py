"""An operator's exported library gives Python's bytes, and refuses what Python refuses."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from c_libraries import BAD_ARGUMENT, OUT_OF_MEMORY, STRICT, Failure, Handle, open_library, run, run_example
from cpus import as_tuple, bundle, inputs, operator
from expressions import OTHERS, RandomExpression, expression
from manual import ROOT
from typed_expressions import TypedExpression

import ragtune
from ragtune.integrations.c import export
from ragtune.runtime.arguments import Batch

SCATTER = expression(
    {"int": "offsets", "d": 2, "n": {"typical": 9}},
    {
        "errno": {"dims": ["int", "d"], "dtype": "bfloat16"},
        "free": {"dims": ["int"], "index_into": "n", "skip": -1},
        "parent": {"dims": ["int"], "index_into": "int"},
        "on": {"dims": [], "dtype": "bool"},
    },
    "main[free[int],d] += where(on, errno[parent[int],d], 0)",
    "NULL[b,d] = argmax(int, errno[int,d])",
    outputs=["main", {"name": "NULL", "dtype": "int32"}],
)
PAGED = operator("paged_attention", heads=1, head_dim=8, page_size=4)
INT4 = operator("linear", in_features=16, out_features=4, weights="int4", group_size=8)
DISTANCES = OTHERS["distances"]
X = np.ones((3, 2), "bfloat16")
SCATTERED = {"errno": X, "free": [0, -1, 2], "parent": [1, 0, 0], "on": True, "offsets": [0, 2, 3], "n": 3}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def folder_of(op):
        return export(bundle(op), tmp_path_factory.mktemp("c"))[0].parent

    return folder_of


def batch(op, lengths=(3, 0, 17, 1), seed=0):
    """Python's arguments, and C's, which have every size."""
    signature = ragtune.load(bundle(op)).manifest.signature
    lengths = list(lengths) if signature.segments is None else np.resize([*lengths, 0], signature.segments)
    arrays = inputs(op, {name: np.add(lengths, at) for at, name in enumerate(signature.offsets)}, seed)
    sizes = Batch(signature, arrays, {name: np.shape(each) for name, each in arrays.items()}).sizes
    arrays_named = {each.name for each in signature.inputs}
    return arrays, arrays | {f"{name}.size" if name in arrays_named else name: size for name, size in sizes.items()}


def assert_gives_pythons_bytes(op, folder):
    kernel = ragtune.load(bundle(op), threads=2)
    signature = kernel.manifest.signature
    names, fill = [each.name for each in signature.outputs], 0 if any(e.updated for e in signature.outputs) else 0xA5
    with open_library(folder, threads=2) as handle:
        for lengths in [(3, 0, 17, 1), (70, 2), (0,), ()]:
            arrays, given = batch(op, lengths)
            expected = [each.tobytes() for each in as_tuple(kernel(**arrays))]
            assert handle.results(given, names, fill) == expected
            with handle.bind({name: given.pop(name) for name in signature.constants}) as bound:
                assert bound.results(given, names, fill) == expected
    assert all(f"\n{name}, " in run_example(folder) for name in names)


@pytest.mark.parametrize("op", [SCATTER, PAGED, INT4, DISTANCES], ids=["scatter", "paged", "int4", "two ragged"])
def test_it_gives_pythons_bytes(exported, op):
    assert_gives_pythons_bytes(op, exported(op))


def example(name):
    return ragtune.Workload.parse(json.loads((ROOT / f"examples/{name}.json").read_text())).operator


MORE = {
    "triangle": lambda: operator("trmm"),
    "vgemm": lambda: operator("vgemm"),
    "groups": lambda: operator("grouped_matmul", groups=3, in_features=16, out_features=8),
    "experts": lambda: operator("moe", experts=4, top_k=2, features=16, hidden=16, weights="int8", group_size=8),
    "halves": lambda: operator("attention", heads=2, head_dim=8, lse=True, dtype="float16"),
    "bags": lambda: operator("embedding_bag", features=4, rows=50, weighted=True),
    "one name twice": lambda: expression({"i": "offsets", "n": {"typical": 3}}, {"n": "in"}, "y[i] = sum(n, n[i,n])"),
    "cache": lambda: example("rotary_cache_write"),
    **{f"random {seed}": lambda seed=seed: RandomExpression(seed).operator for seed in range(3)},
    **{f"typed {seed}": lambda seed=seed: TypedExpression(seed).operator for seed in range(4)},
}


@pytest.mark.full
@pytest.mark.parametrize("name", MORE)
def test_every_kind_of_signature_gives_pythons_bytes(exported, name):
    assert_gives_pythons_bytes(op := MORE[name](), exported(op))


def test_the_header_states_the_arguments_and_is_c_plus_plus_too(exported):
    header = exported(SCATTER) / "ragtune_bundle.h"
    run("g++", *STRICT.split(), "-fsyntax-only", "-x", "c++", header)
    text = " ".join(header.read_text().split())
    assert '"free" int64[offsets[B]]; each from 0 to below n, or -1' in text
    assert '"main" float32[n, 2]' in text and '"NULL" int32[B, 2]' in text and '"on" one bool' in text


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"n": None}, "n is missing: give it as one int64, a size in the shape of main"),
        ({"errno": None}, r"errno is missing: give it as bfloat16\[offsets\[B\], 2\]"),
        ({"%s%n": 1}, "%s%n is unknown: the inputs are errno, free, on, parent, offsets, n$"),
        ({"n": -1}, "n is a size: a whole number from 0 to 2147483648, not -1"),
        ({"n": np.int32(3)}, "n is a size: one int64, not 4 bytes|n must be aligned"),
        ({"n": 2}, r"free\[2\] is 2, but it indexes a dimension of size 2"),
        ({"free": [0, -2, 1]}, r"free\[1\] is -2"),
        ({"parent": [1, 0, 1]}, r"parent\[2\] is 1, but it indexes a dimension of size 1"),
        ({"on": np.uint8(2)}, r"on\[0\] is 2, but it must be from 0 to 1"),
        ({"errno": X[:2]}, "errno must have 12 bytes, not 8"),
        ({"errno": X.astype("f4")}, "errno must have 12 bytes, not 24"),
        ({"errno": (None, 12)}, "errno is NULL"),
        ({"errno": (X.ctypes.data + 1, 12)}, "errno must be aligned to 2 bytes"),
        ({"errno": (X.ctypes.data, 2**64 - 2)}, "more than memory holds"),
        ({"offsets": (None, 0)}, r"B \+ 1 offsets"),
        ({"offsets": [1, 2, 3]}, "offsets must start at 0, not 1"),
        ({"offsets": [0, 4, 3]}, r"offsets\[2\] is 3 after 4"),
        ({"offsets": [0, 2, 2**62 + 3]}, "errno is .* more than memory holds"),  # Its bytes would wrap round to 12.
    ],
)
def test_a_bad_input_is_refused_and_nothing_is_written(exported, change, problem):
    given = {name: value for name, value in (SCATTERED | change).items() if value is not None}
    outputs = {"main": np.full(6, 7, "f4"), "NULL": np.full(4, 7, "i4")}
    with open_library(exported(SCATTER)) as handle, pytest.raises(Failure, match=problem) as failure:
        handle.call(given, outputs)
    assert failure.value.status == BAD_ARGUMENT and all((each == 7).all() for each in outputs.values())


def test_bad_outputs_are_refused(exported):
    room, free = np.zeros(20, "f4"), np.array([0, -1, 2])
    cases = {
        "main needs 24 bytes, and has room for 20": {"main": room[:5], "NULL": room[10:]},
        "NULL is missing": {"main": room},
        "y is unknown: the outputs are main, NULL": {"y": room},
        "output_count is 0": {},
        "NULL overlaps main": {"main": room, "NULL": room[5:]},
        "NULL overlaps free": {"main": room, "NULL": free[1:]},
    }
    with open_library(exported(SCATTER)) as handle:
        for problem, outputs in cases.items():
            with pytest.raises(Failure, match=problem):
                handle.call(SCATTERED | {"free": free}, outputs)
        handle.call(SCATTERED, {"main": room, "NULL": room[6:]})  # Room that a result does not take may be another's.
    assert room[:6].tolist() == [1, 1, 0, 0, 1, 1]


def test_rows_of_offsets_must_agree_and_their_product_must_not_wrap_round(exported):
    with open_library(exported(DISTANCES)) as handle:
        assert handle.output_bytes({"offsets": [0, 2, 5], "doc_offsets": [0, 7, 8]}, "out") == 4 * (2 * 7 + 3 * 1)
        with pytest.raises(Failure, match="doc_offsets has 1 segments, but offsets has 2"):
            handle.output_bytes({"offsets": [0, 2, 5], "doc_offsets": [0, 7]}, "out")
        with pytest.raises(Failure, match="more than memory holds"):
            handle.output_bytes({"offsets": [0, 2**32], "doc_offsets": [0, 2**32]}, "out")


def test_only_the_pages_that_a_sequence_uses_are_checked(exported):
    given = batch(PAGED, (8, 4))[1]  # with 9 and 5 keys
    table = given["block_table"]
    with open_library(exported(PAGED)) as handle:
        expected = handle.results(given, ["out"])
        table[1, 2] = 10**12
        assert handle.results(given, ["out"]) == expected
        with pytest.raises(Failure, match="row 0 of block_table has 2 pages of 4, but kv_offsets gives that segment 9"):
            handle.results(given | {"block_table": table[:, :2], "m": 2}, ["out"])
        table[1, 1] = pages = len(given["k_cache"])
        binding = handle.bind({"block_table": given.pop("block_table")})
        with binding as bound, pytest.raises(Failure, match=f"is {pages}, but it indexes a dimension of size {pages}"):
            bound.results(given, ["out"])


def test_weights_are_checked_and_copied_as_they_are_bound(exported):
    given = batch(INT4)[1]
    with open_library(exported(INT4)) as handle:
        expected, weight = handle.results(given, ["out"]), given.pop("weight")
        with pytest.raises(Failure, match="weight must have 64 bytes, not 48"):
            handle.bind({"weight": weight[:3]})
        with handle.bind({"weight": weight}) as partly:
            weight[3, 5] = 8
            binding = partly.bind({"scales": given.pop("scales")})
        with pytest.raises(Failure, match=r"weight\[53\] is 8, but it must be from -8 to 7"):
            handle.bind({"weight": weight})
    with binding as bound:  # It outlives the handles that it came from.
        assert bound.results(given, ["out"]) == expected
        with pytest.raises(Failure, match="weight is already bound"):
            bound.results(given | {"weight": weight}, ["out"])


def test_two_libraries_in_one_process_serve_many_threads(exported):
    cases = [(op, *batch(op, (90, seed, 40), seed)) for op in (INT4, DISTANCES) for seed in range(4)]
    expected = [[ragtune.load(bundle(op))(**arrays).tobytes()] for op, arrays, _ in cases]
    with open_library(exported(INT4), threads=2) as one, open_library(exported(DISTANCES), threads=3) as other:
        with ThreadPoolExecutor(6) as pool:
            found = pool.map(lambda case: (one if case[0] is INT4 else other).results(case[2], ["out"]), cases * 20)
            assert list(found) == expected * 20
        with pytest.raises(Failure, match="not a handle that this library opened"):
            Handle(one.library, other.pointer).results(cases[0][2], ["out"])


def test_a_copy_that_no_memory_holds_is_an_error(exported):
    with open_library(exported(SCATTER)) as handle, pytest.raises(Failure, match="more memory than there") as failure:
        handle.bind({"errno": (X.ctypes.data, 2**62)})
    assert failure.value.status == OUT_OF_MEMORY


def test_an_operator_takes_no_weights_file(exported):
    with pytest.raises(Failure, match="an operator has no weights file"):
        open_library(exported(INT4), exported(INT4) / "Makefile")
