"""Whatever a file of lengths, a workload or samples holds, it is read, or refused with an error of ours."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from fuzzing import edited, fuzz, spliced
from hypothesis import strategies as st
from length_files import SAVED_AS, as_bytes

from ragtune import InputError, Workload, files
from ragtune.calibration import parse_samples
from ragtune.labels import check_labels, parse_label
from ragtune.lengths import parse_lengths
from ragtune.shapes import Shapes
from ragtune.summary import summarise

MARKS = st.sampled_from([*'0179,;.|\t\n\r "[]{}:-e#\0', "1,024", "null", "NaN", "sep=", "\u00b2", "\u0663", "\\ud800"])
COLUMNS = st.sampled_from([None, None, "length", "n", "2", {"offsets": "n", "kv_offsets": "id"}])
SHAPES = [
    {"lengths": [3, {"offsets": 4}], "batch_size": {"1": 0.9, "8": 0.1}},
    {"histogram": {"3": 2, "offsets=9": 1}, "batch_size": [1, 8]},
    {"batches": [[3, 0], [{"offsets": 4}]]},
    {"distribution": {"name": "zipf", "exponent": 1.5, "max": 90}},
]
WORKLOADS = [json.loads(path.read_text()) for path in sorted(Path(__file__).parents[2].glob("examples/*.json"))]
WORKLOADS += [{"operator": {"kind": "layer_norm", "features": 8}, "shapes": shapes} for shapes in SHAPES]
QUANTISED = {"weights": "int4", "group_size": 32, "precision": "int8"}
OPERATORS = [
    {"kind": "attention", "heads": 4, "kv_heads": 2, "head_dim": 8, "softcap": 30, "lse": True, "window": [3, 1]},
    {"kind": "moe", "experts": 4, "top_k": 2, "features": 64, "hidden": 32, "normalize": False, **QUANTISED},
    {"kind": "linear", "in_features": 64, "out_features": 8, **QUANTISED},
    {"kind": "embedding_bag", "features": 8, "rows": 100, "reduce": "sum", "weighted": True},
    {"kind": "model", "digest": "a" * 64, "texts": "b" * 64, "quality": 0.999},
    {"kind": "model", "digest": "a" * 64, "calibration": "b" * 64, "precision": "int8", "storage": "bfloat16"},
]
WORKLOADS += [{"operator": operator, "shapes": {"lengths": [3, 9]}} for operator in OPERATORS]


def assert_read_or_refused(content, column):
    try:
        shapes = parse_lengths(files.unpacked(as_bytes(content), "the file"), "the file", column)
    except InputError as error:
        assert b"the file" in str(error).encode()
    else:
        Shapes.model_validate(shapes)
        json.dumps(shapes, allow_nan=False, ensure_ascii=False).encode()  # As the dashboard gets it.


@fuzz(150, 2000)
def test_any_text_is_read_or_refused(draw):
    assert_read_or_refused(draw(st.lists(MARKS, max_size=30).map("".join) | st.binary(max_size=20)), draw(COLUMNS))


@fuzz(200, 3000)
def test_a_damaged_file_is_read_or_refused(draw):
    content = as_bytes(SAVED_AS[draw(st.sampled_from(list(SAVED_AS)))])
    assert_read_or_refused(spliced(draw, content, MARKS.map(str.encode) | st.binary(max_size=4)), draw(COLUMNS))


@fuzz(100, 1000)
def test_edited_shapes_are_read_or_refused(draw):
    assert_read_or_refused(json.dumps(edited(draw, draw(st.sampled_from(SHAPES)))), draw(COLUMNS))


@fuzz(100, 2000)
def test_an_edited_workload_is_refused_or_keeps_its_hash_when_stored(draw):
    try:
        workload = Workload.parse(edited(draw, draw(st.sampled_from(WORKLOADS))))
    except InputError as error:
        assert str(error).encode()
        return
    assert Workload.parse(json.loads(json.dumps(workload.to_json(), allow_nan=False))).hash == workload.hash
    assert 0 <= summarise(workload.shapes)["padding_waste"] < 1


def test_the_workloads_that_are_edited_are_right():
    assert len({Workload.parse(each).hash for each in WORKLOADS}) == len(WORKLOADS)


def test_a_workload_that_was_pasted_with_its_markdown_fence_is_read(tmp_path):
    (path := tmp_path / "workload.json").write_text(f"```json\n{json.dumps(WORKLOADS[0], indent=1)}\n```\n")
    assert files.read_json(path) == WORKLOADS[0]


@fuzz(40, 500)
def test_edited_labels_are_refused_or_read_alike_from_a_command_line(draw):
    try:
        labels = check_labels(edited(draw, {"team": "a=b", "x": ""}))
    except InputError as error:
        assert "label" in str(error).encode().decode()
    else:
        assert dict(parse_label(f"{key}={value}".encode().decode()) for key, value in labels.items()) == labels


@fuzz(60, 1000)
def test_damaged_calibration_samples_are_read_or_refused(draw):
    np.savez(arrays := io.BytesIO(), input_ids=[1, 2, 3], offsets=[0, 1, 3])
    content = draw(
        st.sampled_from([b"a b\tc\nd\te\n", b'{"texts": ["a", "b"]}', b'["a","b"]\n["c","d"]', arrays.getvalue()])
    )
    try:
        samples = parse_samples(spliced(draw, content, MARKS.map(str.encode) | st.binary(max_size=4)), "the file")
    except InputError as error:
        assert b"the file" in str(error).encode()
    else:
        assert samples.digest and (samples.arrays or [text.encode() for entry in samples.texts for text in entry])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,\nx,y\nx,y\nx,y,5\nx,5\n", "no column of numbers"),
        (b"sep=,\n1,12\n2,40\n", "several columns of numbers: choose with --column from 1, 2"),
    ],
)
def test_a_header_that_does_not_fit_its_rows_picks_no_column(content, message):
    with pytest.raises(InputError, match=message):
        parse_lengths(content, "the file", None)
