import csv
import gzip
import io
import json
import pickle

import pytest
from fuzzing import edited, fuzz, spliced
from hypothesis import strategies as st
from length_files import as_bytes, npy, parquet

from ragtune import InputError, texts
from ragtune.lengths import parse_lengths
from ragtune.texts import parse_texts

TEXTS = ['"Well," she said; then she left', "#1 café in town,\tby far", "1984", "What is a ragged tensor?"]
RECORDS = [{"_id": f"p{at}", "text": text, "year": 2000 + at} for at, text in enumerate(TEXTS)]
ROWS = [list(RECORDS[0]), *(list(record.values()) for record in RECORDS)]
PAIRS = (("Who wrote it?", "Ann did, in May."), ("Where is it?", "On the shelf."))


def table(rows, delimiter=","):
    saved = io.StringIO()
    csv.writer(saved, delimiter=delimiter).writerows(rows)
    return saved.getvalue()


def lines(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


def read(name, content, *columns):
    return parse_texts(as_bytes(content), name, columns)


SAVED_AS = {
    "plain.txt": "\n".join(TEXTS),
    "plain": "\n\n  \n".join(TEXTS) + "\n",
    "windows.txt": "\r\n".join(TEXTS).encode("utf-16"),
    "table.csv": table(ROWS),
    "table": table(ROWS),
    "table.txt": table(ROWS, "\t"),
    "excel.csv": ("sep=;\n" + table([["Reviews of May", "", ""], ["", "", ""], *ROWS], ";")).encode("cp1252"),
    "table.csv.gz": gzip.compress(table(ROWS).encode()),
    "joined.csv": table(ROWS[:3] + ROWS[:1] + ROWS[3:]),
    "frame.csv": table([["", "Customer feedback"], *enumerate(TEXTS)]),
    "one column.csv": table([["text"], [""], *([text] for text in TEXTS)]),
    "one column by hand.csv": "sentence\n" + "\n".join(TEXTS),
    "pasted.csv": "```csv\n# Exported in May\n" + table([["text"], *([text] for text in TEXTS)]) + "```\n",
    "no header.csv": table(enumerate(TEXTS)),
    "list.json": json.dumps([None, *TEXTS, " "]),
    "list": json.dumps([None, *TEXTS]),
    "wrapped.json": json.dumps({"texts": TEXTS}, indent=1),
    "records.json": json.dumps({"version": 2, "data": RECORDS}),
    "by id.json": json.dumps({record["_id"]: record["text"] for record in RECORDS}),
    "frame.json": json.dumps({key: {str(at): each[key] for at, each in enumerate(RECORDS)} for key in RECORDS[0]}),
    "records.jsonl": lines([*RECORDS, {"_id": "p9", "text": None}]),
    "nested.jsonl": lines({"id": 3, "doc": {"body": text}} for text in TEXTS),
    "strings.jsonl": lines(TEXTS),
    "table.parquet": parquet({key: [record[key] for record in RECORDS] for key in RECORDS[0]}),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_the_same_texts_have_the_same_digest_however_they_were_saved(name):
    found = read(name, SAVED_AS[name])
    assert found.texts == tuple((text,) for text in TEXTS)
    assert found.digest == read("plain.txt", SAVED_AS["plain.txt"]).digest != read("other.txt", "other").digest


@pytest.mark.parametrize(
    "content",
    [
        "yes, please\nno, thanks\n",
        "a cat\tan animal\nthe sun\ta star\n",
        '["a"] is a list\nso is this\n',
        "text\nmore\n",
    ],
)
def test_each_line_of_plain_text_is_one_text(content):
    assert read("a.txt", content).texts == tuple((line,) for line in content.splitlines())


def test_a_text_may_have_several_lines_or_bare_quotation_marks():
    assert read("a.csv", 'id,text\r\n1,"one\r\ntwo"\r\n').digest == read("a.json", '["one\\r\\ntwo"]').digest
    assert read("a.tsv", 'id\ttext\n1\t"Hi" she said\n2\t"open\n').texts == (('"Hi" she said',), ('"open',))


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", table([("Answer", "q"), *(pair[::-1] for pair in PAIRS), ("", "half")]), ("q", "answer")),
        ("a.tsv", table(PAIRS, "\t"), ("1", "2")),
        ("a.jsonl", lines({"q": q, "a": a} for q, a in PAIRS), ("q", "a")),
        ("a.json", json.dumps(PAIRS), ()),
        ("a.parquet", parquet(dict(zip("qa", zip(*PAIRS, strict=True), strict=True))), ("q", "a")),
    ],
    ids=["csv", "tsv", "lines", "list", "parquet"],
)
def test_two_columns_make_pairs(name, content, columns):
    assert read(name, content, *columns).texts == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.jsonl", lines([{"title": "Rome", "text": "A city."}] * 2), (), "choose with --column from title, text"),
        ("a.tsv", table(PAIRS, "\t"), (), "choose with --column from 1, 2"),
        ("a.csv", table(ROWS), ("body",), "no column 'body': its columns are _id, text, year"),
        ("a.txt", "one thing\nanother\n", ("text",), "has no named columns: leave --column out"),
        ("a.csv", table(ROWS), ("a", "b", "c"), "pairs from two, and 3 were named"),
        ("a.csv", table(ROWS), ("year",), "holds numbers in year, not texts"),
        ("a.txt", "12\n40\n", (), "--lengths"),
        ("a.txt", "length\n12\n40\n", (), "--lengths"),
        ("a.csv", "id,n\na1,12\na2,40\n", (), "--lengths"),
        ("a.json", "[12, 40]", (), "--lengths"),
        ("a.npy", npy([1, 2]), (), "--lengths"),
        ("a.csv", "id,text\n1,fine\n2,well, no\n3,good\n", (), "line 3: 3 cells where there are 2 columns"),
        ("a.csv", 'id,text\n1,fine\n2,"open\n3,good\n', (), "line 3: a quote opens here"),
        ("a.json", '["a", ["b", "c"]]', (), "entry 2: this is a pair, and the first entry is a text"),
        ("a.jsonl", '{"t": "a"}\n\n{"t": ["b"]}\n', (), "line 3: this is a list, not a text"),
        ("a.json", '["a", "\\ud800"]', (), "entry 2: the text is not valid Unicode"),
        ("a.json", '{"q": ["a", "b"], "a": ["c"]}', ("q", "a"), "differ in length"),
        ("a.json", '["a", "b', (), "not valid JSON"),
        ("a.csv", "id,text\n", ("text",), "holds no texts"),
        ("a.txt", "\n \n", (), "holds no texts"),
        ("a.xlsx", b"PK\x03\x04", (), "workbook"),
    ],
)
def test_a_fault_is_named(name, content, columns, message):
    with pytest.raises(InputError, match=message):
        read(name, content, *columns)


def test_the_limit_is_on_the_unpacked_texts(monkeypatch):
    monkeypatch.setattr(texts, "MAX_TEXTS_BYTES", 1 << 20)
    for content in (gzip.compress(b"a text\n" * 200_000), parquet({"text": ["a text " * 100] * 2000})):
        with pytest.raises(InputError, match="limit of 1 MiB"):
            read("large", content)


@pytest.mark.parametrize("name", [name for name in SAVED_AS if not name.endswith(".gz")])
def test_texts_that_are_given_as_lengths_point_to_the_option_for_texts(name):
    with pytest.raises(InputError, match="with --texts") as refusal:
        parse_lengths(as_bytes(SAVED_AS[name]), name)
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)


def test_only_a_column_of_texts_points_there():
    content = b"text,tokens\nthe cat sat,3\nso did we,-1\n"
    with pytest.raises(InputError, match="holds texts, not lengths"):
        parse_lengths(content, "a.csv", "text")
    for column in (None, "tokens"):
        with pytest.raises(InputError, match=r"line 3: a length cannot be negative: -1$"):
            parse_lengths(content, "a.csv", column)


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_faulty_length_beside_texts_is_named_and_the_header_is_no_text(name):
    content = "request,length\nthe cat sat,3\nso did we,n/a\nall day,2\n"
    with pytest.raises(InputError, match="line 3: the length is missing"):
        parse_lengths(content.encode(), name)
    assert read(name, content).texts == (("the cat sat",), ("so did we",), ("all day",))


MARKS = st.sampled_from([*',;|\t\n\r "[]{}:1#a', "null", "text", "id", "sep=", "```", "\\ud800"])


@fuzz(100, 2000)
def test_a_damaged_file_is_read_or_refused(draw):
    name = draw(st.sampled_from(list(SAVED_AS)))
    pieces = MARKS.map(str.encode) | st.binary(max_size=4)
    assert_read_or_refused(draw, name, spliced(draw, as_bytes(SAVED_AS[name]), pieces))


@fuzz(60, 2000)
def test_any_text_is_read_or_refused(draw):
    name = draw(st.sampled_from(["file", "file.txt", "file.csv", "file.tsv", "file.json", "file.jsonl"]))
    assert_read_or_refused(draw, name, "".join(draw(st.lists(MARKS, max_size=25))))


@fuzz(60, 1000)
def test_edited_json_is_read_or_refused(draw):
    name = draw(st.sampled_from([name for name in SAVED_AS if name.endswith(".json")]))
    assert_read_or_refused(draw, name, json.dumps(edited(draw, json.loads(SAVED_AS[name]))))


def assert_read_or_refused(draw, name, content):
    try:
        found = read(name, content, *draw(st.sampled_from([(), ("text",), ("1", "2")])))
    except InputError as error:
        assert name.encode() in str(error).encode()
    else:
        assert found.texts and all(text.encode().strip() for entry in found.texts for text in entry)
