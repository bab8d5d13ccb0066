"""`ragtune host` as a process, and tiny bundles for it."""

import contextlib
import functools
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import httpx
from graphs import model_bundle
from models import edit_json, import_path, write_model
from prometheus_client.parser import text_string_to_metric_families


@functools.cache
def tiny_bundle(labels=0):
    """An embedder whose pooling leaves its prompt "query" out; or with `labels`, a cross-encoder."""
    with tempfile.TemporaryDirectory() as name:
        folder = write_model(Path(name), labels=labels, layers=1)
        if not labels:
            edit_json(folder / "config_sentence_transformers.json", prompts={"query": "q u "})
            edit_json(folder / "1_Pooling/config.json", include_prompt=False)
        imported = import_path(folder)
    return model_bundle(imported.graph, "float32", imported.text, imported.tokenizer)


@dataclass
class Hosted:
    process: subprocess.Popen
    url: str
    http: httpx.Client

    def post(self, path, **fields):
        response = self.http.post(path, json=fields)
        assert response.status_code == 200, response.text
        return response.json()

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(each.value for family in families for each in family.samples if each.name == f"ragtune_host_{name}")


@contextlib.contextmanager
def hosted(bundle, *options, python=sys.executable):
    command = [python, "-m", "ragtune.host", bundle, "--port", 0, *options]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            before = []
            for line in process.stderr:
                if "serving at" in line:
                    break
                before.append(line)
            else:
                raise AssertionError("".join(before))
            with httpx.Client(base_url=(url := line.split()[-1]), trust_env=False, timeout=60) as http:
                yield Hosted(process, url, http)
        finally:
            process.kill()
        assert "Traceback" not in (log := process.stderr.read()), log
