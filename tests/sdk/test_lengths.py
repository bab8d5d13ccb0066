import gzip
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ragtune
from ragtune import files, tables
from ragtune.lengths import parse_lengths
from ragtune.summary import summarise

LENGTHS = [12, 1024, 0, 12, 2500]
COUNTED = {"histogram": {"0": 1, "12": 2, "1024": 1, "2500": 1}}
PLAIN = "12\n1024\n0\n12\n2500\n"
TABLE = "name,length\na,12\nb,1024\nc,0\nd,12\ne,2500\n"


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def parquet(columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer)
    return buffer.getvalue()


def read(content, column=None):
    return parse_lengths(content if isinstance(content, bytes) else content.encode(), "the file", column)


SAVED_AS = {
    "one a line": PLAIN,
    "one line": "12, 1024, 0, 12, 2500",
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "utf-16": TABLE.encode("utf-16"),
    "utf-16 without a mark": TABLE.encode("utf-16-be"),
    "windows-1252": TABLE.replace("a,", "caf\xe9,").encode("cp1252"),
    "crlf": TABLE.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "header": "length\n" + PLAIN,
    "comment": "# from a log\n" + PLAIN,
    "blank rows": "\n" + TABLE.replace("c,0", "\n,\nc,0"),
    "semicolons": TABLE.replace(",", ";"),
    "tabs": TABLE.replace(",", "\t"),
    "aligned": TABLE.replace(",", "    "),
    "declared separator": "sep=;\n" + TABLE.replace(",", ";"),
    "title": "Lengths of requests\n\n" + TABLE,
    "title with a number": "Exported,2024\n\n" + TABLE,
    "index": ",length\n0,12\n1,1024\n2,0\n3,12\n4,2500\n",
    "joined files": TABLE.replace("c,0", "name,length\nc,0"),
    "text with line breaks": TABLE.replace("b,", '"b,\n7",'),
    "points": PLAIN.replace("\n", ".0\n"),
    "three decimals": PLAIN.replace("\n", ".000\n"),
    "decimal commas": TABLE.replace(",", ";").replace("\n", ",0\n").replace("length,0", "length"),
    "savetxt": "".join(f"{length:.18e}\n" for length in LENGTHS),
    "thousands": "12\n1,024\n0\n12\n2,500\n",
    "thousands in quotes": TABLE.replace("1024", '"1,024"'),
    "thousands by space": "12\n1 024\n0\n12\n2\u202f500\n",
    "thousands by point": TABLE.replace(",", ";").replace("1024", "1.024"),
    "quoted": "".join(f'"{length}"\n' for length in LENGTHS),
    "json": json.dumps(LENGTHS, indent=1),
    "json shapes": json.dumps({"lengths": LENGTHS}),
    "json histogram": json.dumps(COUNTED["histogram"]),
    "json records": json.dumps([{"id": "a", "n": length} for length in LENGTHS]),
    "json columns": json.dumps({"id": list("abcde"), "n": LENGTHS}),
    "json under a comment": "// lengths\n" + json.dumps(LENGTHS),
    "json lines": "".join(json.dumps({"id": "a", "n": length}) + "\n" for length in LENGTHS),
    "npy": npy(np.array(LENGTHS, np.int32)),
    "npy of floats in a column": npy(np.array(LENGTHS, np.float32)[:, None]),
    "parquet": parquet({"id": list("abcde"), "n": LENGTHS}),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_reads_like_the_clean_one(way):
    assert read(SAVED_AS[way]) == COUNTED


def test_gzip_and_standard_input(tmp_path, monkeypatch):
    (tmp_path / "lengths.gz").write_bytes(gzip.compress(TABLE.encode()))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(PLAIN.encode())))
    assert ragtune.read_lengths(tmp_path / "lengths.gz") == ragtune.read_lengths("-") == COUNTED


def test_a_column_is_named_in_any_case_or_by_its_place():
    assert read("Context Tokens,out\n5,1\n6,2\n", "context_tokens") == {"histogram": {"5": 1, "6": 1}}
    assert read("5,1\n6,2\n", "2") == {"histogram": {"1": 1, "2": 1}}


def test_several_columns_stay_together_as_records():
    shapes = read("q,k\n1,900\n2,30\n1,900\n", {"offsets": "q", "kv_offsets": "k"})
    assert shapes == {"histogram": {"kv_offsets=900,offsets=1": 2, "kv_offsets=30,offsets=2": 1}}


@pytest.mark.parametrize("content", ["[[3, 0], [4, 4]]", "[3, 0]\n[4, 4]\n", npy(np.array([[3, 0], [4, 4]]))])
def test_lists_of_lengths_are_recorded_batches(content):
    assert read(content) == {"batches": [[3, 0], [4, 4]]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("5\n\n-3\n", "line 3: a length cannot be negative"),
        ("-3\n5\n", "line 1: a length cannot be negative"),
        ("5\n2.5\n", "line 2: a length must be a whole number"),
        ("5\n1.000\n", "line 2: .*if it means 1000"),
        ("5\nabc\n6\n", "line 2: 'abc' is not a length"),
        ("12x\n5\n6\n", "line 1: '12x' is not a length"),
        ("NaN\n5\n", "line 1: the length is missing"),
        ("length\n#DIV/0!\n5\n", "line 2: the length is missing"),
        ('length\n""\n5\n', "line 2: the length is missing"),
        ("length\nabout 12\n5\n", "line 2: 'about 12' is not a length"),
        ("id,n\na,\nb,5\nc,6\n", "line 2: the length is missing"),
        ("id,n\na,5\nb\nc,6\n", "line 3: the length is missing"),
        ("id,n\na,5\nb,1,024\nc,6\n", "line 3: 3 cells where there are 2 columns"),
        ("id,n\na,5\nb,6\nTotal,11\n", "line 4: this row is a total"),
        ("5\n2000000\n", "line 2: 2000000 is above the limit"),
        ("a,b\n1,2\n3,4\n", "choose with --column from a, b"),
        ('{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n', "choose with --column from a, b"),
        ('{"n": 1}\n\n{"n": }\n', "line 3"),
        ("[null, 4, 5]", "entry 1: the length is missing"),
        ("[4, true]", "entry 2: 'True' is not a length"),
        ("array([12, 40, 7])", "line 1"),
        ("", "holds no lengths"),
        ("length\n", "holds no lengths"),
        ("[]", "holds no lengths"),
        (npy(np.arange(9))[:-5], "not a readable array"),
        (npy(np.array([{}], object)), "not a readable array"),
        (b"PAR1 cut off", "not a readable Parquet"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_a_fault_is_named_with_its_place(content, message):
    with pytest.raises(ragtune.InputError, match=message):
        read(content)


def test_an_unknown_column_lists_the_choices():
    with pytest.raises(ragtune.InputError, match="no column 'size': its columns are name, length"):
        read(TABLE, "size")


def test_limits_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_LENGTHS", 4)
    for content in (PLAIN, TABLE):
        with pytest.raises(ragtune.InputError, match="limit of 4 lengths"):
            read(content)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1 << 20)
    (tmp_path / "big.gz").write_bytes(gzip.compress(b"1\n" * (1 << 20)))
    with pytest.raises(ragtune.InputError, match="limit of 1 MiB"):
        ragtune.read_lengths(tmp_path / "big.gz")


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(st.text('0123456789,;.\t\n "[]{}:-ea#', max_size=40) | st.binary(max_size=20), st.sampled_from([None, "a", "1"]))
def test_any_content_is_read_or_refused(content, column):
    try:
        assert read(content, column).keys() & {"histogram", "batches"}
    except ragtune.InputError as error:
        assert "the file" in str(error)


def test_padding_waste_matches_padded_batches():
    lengths = np.random.default_rng(0).integers(1, 200, 500)
    operator = {"kind": "attention", "heads": 1, "head_dim": 1}
    summary = summarise(ragtune.Workload(operator=operator, shapes={"lengths": lengths, "batch_size": 8}).shapes)
    batches = np.random.default_rng(1).choice(lengths, (20_000, 8))
    assert summary["padding_waste"] == pytest.approx(1 - batches.mean() / batches.max(axis=1).mean(), abs=0.005)
    assert (summary["count"], summary["min"], summary["max"]) == (500, lengths.min(), lengths.max())
    assert summary["mean"] == pytest.approx(lengths.mean())
