import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from wire import broker

CONSUMER = """
import os, sys
from wire import broker, lifetime

def note(number):
    with open(sys.argv[2], "a") as file:
        file.write(f"{number}\\n")

lifetime.exit_when_told()
broker.consume(sys.argv[1], "queue", "note", note)
"""

WATCHED_PATH = """
import sys, threading
from wire import broker

class Watched(list):
    def insert(self, at, folder):
        print("added", folder)
        super().insert(at, folder)

def note():
    heard.set()

sys.path, heard = Watched(sys.path), threading.Event()
threading.Thread(target=broker.consume, args=(sys.argv[1], "queue", "note", note), daemon=True).start()
broker.Sender(sys.argv[1]).send("queue", "note")
print("heard", heard.wait(60))
"""


def test_each_message_reaches_one_consumer_once(tmp_path, until):
    url, heard = broker.folder_url(tmp_path / "a broker"), tmp_path / "heard"
    heard.touch()
    queue = tmp_path / "a broker" / "queue"
    queue.mkdir(parents=True)
    (queue / "0-cut-off.json").write_text('{"body": ')
    environment = {**os.environ, "RAGTUNE_LIFELINE": "1", "CELERY_BROKER_URL": "memory://"}
    command = [sys.executable, "-c", CONSUMER, url, heard]
    options = {"stdin": subprocess.PIPE, "env": environment, "cwd": tmp_path}
    with subprocess.Popen(command, **options) as one, subprocess.Popen(command, **options) as other:
        sender = broker.Sender(url)
        sender.send("queue-2", "note", [-1])
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda number: sender.send("queue", "note", [number]), range(400)))
        until(lambda: len(heard.read_text().split()) >= 400)
    assert sorted(map(int, heard.read_text().split())) == list(range(400))
    assert (one.returncode, other.returncode) == (0, 0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a broker", "heard"]


def test_the_current_folder_is_never_put_on_the_import_path(tmp_path):
    command = [sys.executable, "-P", "-c", WATCHED_PATH, broker.folder_url(tmp_path / "a broker")]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "heard True\n"
