"""One sample of lengths, saved in the ways that people and their programs save it."""

import gzip
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet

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


def as_bytes(content):
    return content if isinstance(content, bytes) else content.encode()


SAVED_AS = {
    "one a line": PLAIN,
    "one line": "12, 1024, 0, 12, 2500",
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "utf-16": TABLE.encode("utf-16"),
    "utf-16 without a mark": TABLE.encode("utf-16-be"),
    "utf-16, big-endian": ("\ufeff" + TABLE).encode("utf-16-be"),
    "utf-32": TABLE.encode("utf-32"),
    "utf-32, big-endian": ("\ufeff" + TABLE).encode("utf-32-be"),
    "shift-jis": TABLE.replace("a,", "\u3001,").encode("shift_jis"),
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
    "parquet of text": parquet({"id": list("abcde"), "n": list(map(str, LENGTHS))}),
    "gzip": gzip.compress(TABLE.encode("utf-16")),
    "in a Markdown fence": f"```json\n{json.dumps(LENGTHS)}\n```\n",
    "capitals": TABLE.upper(),
    "title over one column": 'Lengths of requests\n""\nlength\n' + PLAIN,
    "ids that look like comments": "id,n\n" + "".join(f"#{at},{length}\n" for at, length in enumerate(LENGTHS)),
    "thousands by point with decimals": "length\n12,0\n1.024,0\n0,0\n12,0\n2.500,0\n",
    "json histogram of floats": json.dumps({f"{key}.0": count for key, count in COUNTED["histogram"].items()}),
}
