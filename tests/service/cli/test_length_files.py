"""Every way in gives a file the hash of the clean one."""

import json
import subprocess

import pytest
from click.testing import CliRunner
from length_files import LENGTHS, SAVED_AS, as_bytes

from ragtune import InputError, Workload
from service.cli.workloads import print_hash

OPERATOR = {"kind": "layer_norm", "features": 8}
WORKLOAD = {"operator": OPERATOR, "shapes": {"lengths": LENGTHS}}
HASH = Workload.parse(WORKLOAD).hash


@pytest.fixture
def stack_urls():
    return {}


def hash_of(*arguments, given=None):
    return CliRunner().invoke(print_hash, list(map(str, arguments)), given, catch_exceptions=False).stdout.strip()


def test_by_name_and_on_standard_input(tmp_path):
    workload, lengths = tmp_path / "workload.json", tmp_path / "my lengths"
    workload.write_text(json.dumps({"operator": OPERATOR}))
    for way, content in SAVED_AS.items():
        lengths.write_bytes(as_bytes(content))
        assert hash_of(workload, "--lengths", lengths) == HASH, way
        assert hash_of(workload, "--lengths", "-", given=as_bytes(content)) == HASH, way


def test_through_a_real_pipe(cli):
    command = [*cli.program, "hash", cli.write("workload.json", {"operator": OPERATOR}), "--lengths", "-"]
    done = subprocess.run(command, input=SAVED_AS["gzip"], cwd=cli.folder, capture_output=True, check=True)
    assert done.stdout.decode().strip() == HASH


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_workload_file_as_windows_saves_it(tmp_path, encoding):
    content = json.dumps(WORKLOAD, indent=1).replace("\n", "\r\n").replace("1024", "1024.0").encode(encoding)
    (tmp_path / "workload.json").write_bytes(content)
    assert hash_of(tmp_path / "workload.json") == hash_of("-", given=content) == HASH


@pytest.mark.parametrize(("more", "message"), [((), "standard input is empty"), (("--lengths", "-"), "not both")])
def test_standard_input_that_cannot_serve_says_why(more, message):
    with pytest.raises(InputError, match=message):
        hash_of("-", *more, given=b"\n")


def test_uploaded_to_the_dashboard(rig):
    def upload(content, **params):
        headers = {"Content-Type": "application/octet-stream"}
        return rig.http.post("/v1/dashboard/lengths", content=as_bytes(content), params=params, headers=headers)

    for way, content in SAVED_AS.items():
        assert Workload(operator=OPERATOR, shapes=upload(content).json()).hash == HASH, way
    assert upload("a,B\n1,2\n3,2\n", column="b").json() == {"histogram": {"2": 2}}
    for content, message in [
        ("5\n\n-3\n", "log.csv, line 3: a length cannot be negative"),
        ("a,b\n1,2\n3,4\n", "from a, b"),
        ('{"\\ud800": 1, "b": 2}', "from \\ud800, b"),
        ('{"histogram": {"3": NaN}}', "the count of 3"),
        ("", "log.csv holds no lengths"),
    ]:
        answer = upload(content, name="log.csv")
        assert answer.status_code == 422
        assert message in answer.json()["detail"]


def test_the_column_that_was_read_is_named(tmp_path):
    (tmp_path / "workload.json").write_text(json.dumps({"operator": OPERATOR}))
    arguments = [str(tmp_path / "workload.json"), "--lengths", "-"]
    said = CliRunner().invoke(print_hash, arguments, '{"model": "a", "usage": {"prompt_tokens": 12}}\n' * 2).stderr
    assert "usage.prompt_tokens" in said
