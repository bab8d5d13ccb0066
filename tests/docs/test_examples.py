"""Every block of the manual is run, page by page. A page may count on `make demo`, and on nothing else before it."""

import json
import re
import shutil

import pytest
from fpgas import hardware_cache  # noqa: F401
from manual import PAGES, Step, steps
from quality import texts
from reader import SERVICE, Reader, write_checkout
from text_models import write_bundles

from benchmarks.fleet.servers import Postgres, Redis

FIRST_SCREEN = [step for step in steps("README") if step.is_run and not step.section]
REST = {page: [step for step in steps(page) if step.is_run and step not in FIRST_SCREEN] for page in PAGES}
del REST["compiler"]  # test_trace.py runs it.


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The folder, once the README's first screen has been followed. Its home is beside it."""
    folder = tmp_path_factory.mktemp("manual") / "checkout"
    write_checkout(folder)
    with Reader(folder, folder.with_name("home"), TRIALS="2") as reader:
        for step in FIRST_SCREEN:
            reader.follow(step)
    return folder


@pytest.fixture(scope="module")
def bundles_made():
    """The commands that only make a bundle, and that an earlier page has run word for word."""
    return set()


@pytest.mark.full
def test_the_first_screen_of_the_readme_tunes_and_calls_a_kernel(checkout):
    assert [step.language for step in FIRST_SCREEN] == ["sh", "python"]
    assert (checkout / "attention.ragtune").is_file()


@pytest.mark.full
@pytest.mark.parametrize("page", [page for page, rest in REST.items() if rest])
def test_a_page_can_be_followed(page, checkout, bundles_made, tmp_path, certificates):
    home = shutil.copytree(checkout.with_name("home"), tmp_path / "home")
    for file in (certificates.cert, certificates.key):
        shutil.copy(file, checkout)
    with Reader(checkout, home, RAGTUNE_CA_FILE=str(certificates.ca)) as reader:
        if page == "text":
            write_bundles(checkout)
        if page == "quality":
            (checkout / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts(48)))
        provide_servers(reader, "\n".join(step.text for step in REST[page]))
        needs_its_jobs = any("--retune" in step.text for step in REST[page])  # Each page has a new home.
        for step in REST[page]:
            if needs_its_jobs or step.text not in bundles_made:
                reader.follow(step)
            if re.fullmatch(r"ragtune (tune|model) .* --out \S+", step.text):
                bundles_made.add(step.text)


def provide_servers(reader, text):
    """Those that a page speaks of, and does not start."""
    for url in re.findall(r"postgresql://\S+", text):
        reader.stand_ins[url] = reader.enter_context(Postgres(["fsync=off"])).url()
    for url in re.findall(r"redis://\S+", text):
        reader.stand_ins[url] = reader.enter_context(Redis()).url
    if SERVICE in text:
        reader.follow(Step("sh", "ADMIN_TOKEN=$(ragtune token create --role admin --name admin)", ""))
        reader.follow(Step("sh", "ragtune serve --port 8443 --no-worker --tls-cert cert.pem --tls-key key.pem", ""))
