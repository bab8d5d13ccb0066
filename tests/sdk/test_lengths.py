import bz2
import gzip
import io
import json
import lzma

import numpy as np
import pytest
from length_files import COUNTED, PLAIN, SAVED_AS, TABLE, as_bytes, npy, parquet

import ragtune
from ragtune import files
from ragtune.lengths import find_lengths, parse_lengths
from ragtune.limits import MAX_LENGTH, MAX_LENGTHS
from ragtune.summary import summarise

OPERATOR = {"kind": "attention", "heads": 1, "head_dim": 1}


def read(content, column=None):
    return parse_lengths(files.unpacked(as_bytes(content), "the file"), "the file", column)


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_reads_like_the_clean_one(way):
    found, clean = (ragtune.Workload(operator=OPERATOR, shapes=each) for each in (read(SAVED_AS[way]), COUNTED))
    assert found.to_json() == clean.to_json()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["", "7", "é\n1\n", "Länge €\n1\u2019024\n"])
def test_short_text_is_decoded_exactly(text, encoding):
    assert files.decode(text.encode(encoding), "the file") == text


def test_thousands_separators_on_every_line_are_read_where_they_can_mean_nothing_else():
    assert read("1,024\n2,500\n") == read("1 024\n2 500\n") == {"histogram": {"1024": 1, "2500": 1}}
    assert read("128,256,512") == {"histogram": {"128": 1, "256": 1, "512": 1}}


def test_records_of_offsets_stay_records():
    shapes = {"lengths": [{"offsets": 1, "kv_offsets": 900}]}
    assert read(json.dumps(shapes)) == shapes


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


@pytest.mark.parametrize(
    "content",
    ["[[3, 0], [4, 4]]", '{"batches": [["3", 0.0], [4, 4]]}', "[3, 0]\n[4, 4]\n", npy(np.array([[3, 0], [4, 4]]))],
)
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
        ("[1, 2]\n\n[3, -4]\n", "line 3: a length cannot be negative"),
        ("[1, 2]\n[3, null]\n", "line 2: the length is missing"),
        ("[1, 2]\n3\n", "line 2: a batch is a list"),
        ('{"batches": [[1], [2.5]]}', "entry 2: a length must be a whole number"),
        ('{"histogram": {"-3": 2}}', "the file: histogram: a length must be .* not '-3'"),
        ('{"histogram": {"3": NaN}}', "the file: histogram: the count of 3"),
        ('{"n": 1}\n{"n": 2}, {"n": 3}\n', "Extra data at line 2"),
        ('{"operator": {"kind": "vgemm"}}', "a workload without shapes"),
        ("id,n\n1,\n2,\n3,7\n", "choose with --column from id, n"),
        ('n,text\n5,"a\n6,b\n7,c\n', "line 2: a quote opens here"),
        ('n,text\n4,"a\nb"\n5,"c\n6,say "d" twice\n7,e\n', "line 4: a quote opens here"),
        ("12,400\n13,500\n", "line 1: 12,400 may be one length or several"),
        ("12, 1,024, 7", "line 1: 024 seems to follow a thousands separator"),
        (parquet({"n": [1, None]}), "row 2: the length is missing"),
        (bz2.compress(b"1"), "packed with bzip2"),
        (lzma.compress(b"1"), "packed with xz"),
        (gzip.compress(PLAIN.encode())[:-5], "cannot read the file"),
        ("", "holds no lengths"),
        ("length\n", "holds no lengths"),
        ("[]", "holds no lengths"),
        (npy(np.arange(9))[:-5], "not a readable array"),
        (npy(np.array([{}], object)), "not a readable array"),
        (b"PAR1 cut off", "not a readable Parquet"),
        (b"PK\x03\x04", "workbook"),
        (np.int32([50, 51]).tobytes(), "not a text file"),
        (TABLE.encode("utf-16")[:-1], "damaged or cut off"),
    ],
)
def test_a_fault_is_named_with_its_place(content, message):
    with pytest.raises(ragtune.InputError, match=message):
        read(content)


def test_an_unknown_column_lists_the_choices():
    with pytest.raises(ragtune.InputError, match="no column 'size': its columns are name, length"):
        read(TABLE, "size")


LONG = {
    "text": lambda count: "7\n" * count,
    "one line": lambda count: "7," * (count - 1) + "7",
    "table": lambda count: "id,n\n" + "a,7\n" * count,
    "quoted table": lambda count: "id,n\n" + '"a",7\n' * count,
    "json": lambda count: json.dumps([7] * count),
    "json columns": lambda count: json.dumps({"id": [None] * count, "n": [7] * count}),
    "json lines": lambda count: '{"n": 7}\n' * count,
    "npy": lambda count: npy(np.full(count, 7, np.int8)),
    "parquet": lambda count: parquet({"n": np.full(count, 7)}),
}


@pytest.mark.parametrize("form", LONG)
def test_the_limit_on_lengths_is_exact(form, monkeypatch):
    monkeypatch.setattr(files, "MAX_LENGTHS", 300)
    assert read(LONG[form](300)) == {"histogram": {"7": 300}}
    with pytest.raises(ragtune.InputError, match="limit of 300 lengths"):
        read(LONG[form](301))


@pytest.mark.parametrize(
    "form", ["text", *(pytest.param(form, marks=pytest.mark.full) for form in ("table", "json", "parquet"))]
)
def test_ten_million_lengths_are_read(form):
    assert read(LONG[form](10_000_000)) == {"histogram": {"7": 10_000_000}}


@pytest.mark.parametrize(("head", "entry"), [("id,n\n", "a,7\n"), ("", "7;"), ("[", "7,"), ("", '{"n":7}\n')])
@pytest.mark.full
def test_far_too_many_lengths_are_refused_before_any_is_parsed(head, entry):
    """Parsing would find the fault in the third."""
    with pytest.raises(ragtune.InputError, match="limit of 10,000,000 lengths"):
        read(head + entry * 2 + entry.replace("7", "x") + entry * (MAX_LENGTHS + 1000))


@pytest.mark.parametrize(("line", "fault"), [("7\n", "-1\n"), ("a,7\n", "a,\n"), ('{"n": 7}\n', '{"n": }\n')])
def test_lines_are_counted_across_the_pieces_of_a_long_file(line, fault, monkeypatch):
    monkeypatch.setattr(files, "_PIECE", 50)
    assert read(line * 500 + "\n" + line * 9) == {"histogram": {"7": 509}}
    with pytest.raises(ragtune.InputError, match=r"line 502\b"):
        read(line * 500 + "\n" + fault + line * 9)


def test_the_limit_on_a_length_is_exact():
    assert read(f"{MAX_LENGTH}\n") == read(f"n\n{MAX_LENGTH:,}\n") == {"histogram": {str(MAX_LENGTH): 1}}
    with pytest.raises(ragtune.InputError, match="line 1: 1048577 is above the limit of 1,048,576"):
        read(f"{MAX_LENGTH + 1}\n")


def test_the_limit_on_a_file_is_on_its_unpacked_size(monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(ragtune.InputError, match="limit of 1 MiB"):
        read(gzip.compress(b"1\n" * (1 << 20)))


def test_padding_waste_matches_padded_batches():
    lengths = np.random.default_rng(0).integers(1, 200, 500)
    summary = summarise(ragtune.Workload(operator=OPERATOR, shapes={"lengths": lengths, "batch_size": 8}).shapes)
    batches = np.random.default_rng(1).choice(lengths, (20_000, 8))
    assert summary["padding_waste"] == pytest.approx(1 - batches.mean() / batches.max(axis=1).mean(), abs=0.005)
    assert (summary["count"], summary["min"], summary["max"]) == (500, lengths.min(), lengths.max())
    assert summary["mean"] == pytest.approx(lengths.mean())


def test_padding_waste_of_recorded_batches_is_exact():
    shapes = ragtune.Workload(operator=OPERATOR, shapes={"batches": [[1, 3], [4], [2, 2, 8]]}).shapes
    assert summarise(shapes)["padding_waste"] == pytest.approx(1 - 20 / (6 + 4 + 24))


def records(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


USAGE = [{"status": 200, "usage": {"prompt_tokens": length}, "choices": [{"index": 0}]} for length in (12, 40, 7)]
THREE = {"histogram": {"7": 1, "12": 1, "40": 1}}


@pytest.mark.parametrize(
    "content",
    [
        records(*USAGE),
        json.dumps(USAGE),
        json.dumps({"data": USAGE}),
        parquet({key: [row[key] for row in USAGE] for key in USAGE[0]}),
    ],
    ids=["lines", "list", "wrapped", "parquet"],
)
def test_a_nested_field_is_a_column(content):
    with pytest.raises(ragtune.InputError, match=r"from status, usage\.prompt_tokens$"):
        read(content)
    for column in ("usage.prompt_tokens", "prompt_tokens"):
        assert find_lengths(as_bytes(content), "the file", column) == (THREE, ["usage.prompt_tokens"])


def test_one_record_is_read_as_many_are():
    assert read(json.dumps(USAGE[0], indent=1), "usage.prompt_tokens") == {"histogram": {"12": 1}}


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("12\n40\n7\n", None),
        ("a,12\nb,40\nc,7\n", "2"),
        ("name;Länge\na;12\nb;40\nc;7\n", "Länge"),
        ("when,value\n2024-01-05 10:00:00 UTC,12\n2024-01-06,40\nx,7\n", "value"),
        ("text,numTokens\nthe mean cat sat,12\nmean,40\nAverage people like dogs,7\n", "numTokens"),
        (records(*({"length": length, "meta": {"year": 2020}} for length in (12, 40, 7))), "length"),
        (records(*({"id": "a", "usage": {"tokens": length}} for length in (12, 40, 7))), "usage.tokens"),
        ('{"result": {"sizes": [12, 40, 7]}}', "result.sizes"),
        ('{"length": {"0": 12, "1": 40, "2": 7}}', "length"),
        ('{"name": {"3": "a", "5": "b", "9": "c"}, "n": {"3": 12, "5": 40, "9": 7}}', "n"),
        ('{"columns": ["n"], "index": [0, 1, 2], "data": [[12], [40], [7]]}', "n"),
        ('{"0": {"n": 12}, "1": {"n": 40}, "2": {"n": 7}}', "n"),
        (parquet({"zip": ["1", "2", "3"], "n": [12, 40, 7]}), "n"),
    ],
)
def test_the_column_that_was_used_is_told(content, column):
    shapes, used = find_lengths(as_bytes(content), "the file")
    assert (shapes, list(used)) == (THREE, [column] if column else [])


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("id,text\n17,hello\n4,world\n", "id"),
        ("userID,name\n17,a\n4,b\n", "userID"),
        ("text,label\nfine,1\nbad,0\n", "label"),
        ("text,upvotes\nfine,17\nbad,4\n", "upvotes"),
        ("k,note\n17,the cat sat down\n4,b\n", "k"),
        ("1,a\n2,b\n3,c\n", "1"),
        (",text\n0,a\n1,b\n", ""),
        ("tokens,count\n0-10,17\n11-20,4\n", "count"),
        ("nr,length\n17,12 tokens\n4,40 tokens\n", "nr"),
        (records({"prompt": "a", "max_tokens": 256}, {"prompt": "b", "max_tokens": 64}), "max_tokens"),
        (records({"status": 200, "usage": None}, {"status": 200, "usage": None}), "status"),
        (records({"y": 3, "input_ids": [101, 7]}, {"y": 2, "input_ids": [101]}), "y"),
        ('{"offsets": [0, 12, 52]}', "offsets"),
        ('{"cu_seqlens": [0, 12, 52]}', "cu_seqlens"),
        ('{"input_ids": [[101, 7], [101]]}', "input_ids"),
        (parquet({"id": [17, 4], "text": ["a", "b"]}), "id"),
    ],
)
def test_numbers_that_may_be_something_else_are_read_only_when_chosen(content, column):
    with pytest.raises(ragtune.InputError, match=f"may hold no lengths.*'{column}'.*choose with --column from"):
        read(content)
    assert not column or read(content, column)


def test_only_a_bare_object_keyed_by_row_numbers_is_in_doubt():
    for text in ('{"0": 12, "1": 40, "2": 7}', '{"1": 40, "0": 12}', '{"0": 12}'):
        with pytest.raises(ragtune.InputError, match="may be a histogram, or lengths by row number"):
            read(text)
        assert read(f'{{"histogram": {text}}}') == {"histogram": json.loads(text)}
    for text in ('{"1": 12, "2": 40}', '{"0": 12, "2": 40}'):
        assert read(text) == {"histogram": json.loads(text)}
    with pytest.raises(ragtune.InputError):
        read('{"length_counts": {"0": 12, "1": 40}}')


@pytest.mark.parametrize(
    "label", ["Average", "avg.", "MEAN:", "Median length", "Max", "Subtotal", "Total (tokens)", "p95", "Mittelwert"]
)
def test_a_last_row_that_sums_up_the_others_is_refused(label):
    rows = [{"name": "a", "n": 12}, {"name": "b", "n": 28}, {"name": label, "n": 20}]
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    for content in (f"name,n\na,12\nb,28\n{label},20\n\n", records(*rows), json.dumps(columns)):
        for column in (None, "n"):
            with pytest.raises(ragtune.InputError, match=r"[34]: this row is a total or another summary"):
                read(content, column)


def test_a_last_row_without_a_label_may_be_a_total():
    with pytest.raises(ragtune.InputError, match="line 4: this last row has no label"):
        read("name,n\na,12\nb,28\n,40\n")
