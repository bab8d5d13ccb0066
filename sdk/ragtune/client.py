"""The REST client."""

from __future__ import annotations

import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import numpy as np

from ragtune import files
from ragtune.connection import Connection, is_transient
from ragtune.errors import BundleError, InputError, JobError, ServiceError, WaitTimeout
from ragtune.limits import MAX_IMPORT_SECONDS, MAX_PAGE
from ragtune.records import Record
from ragtune.runtime.loading import read_any_bundle
from ragtune.uploads import Chunks, open_upload
from ragtune.workload import Workload

WorkloadLike = Workload | Mapping[str, Any]

DEFAULT_URL = "http://127.0.0.1:8000"
_RESTART_SECONDS = 60.0
"""How long a wait outlasts a service that has gone away."""


class Client:
    """`url`, `token` and `ca_file` (a private CA) default to RAGTUNE_SERVER, RAGTUNE_TOKEN and RAGTUNE_CA_FILE."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        timeout: float = 60.0,
        ca_file: files.FilePath | None = None,
    ) -> None:
        url = url or os.environ.get("RAGTUNE_SERVER") or DEFAULT_URL
        self._connection = Connection(url, token or os.environ.get("RAGTUNE_TOKEN"), timeout, ca_file)
        self.url = self._connection.url

    def submit(
        self,
        workload: WorkloadLike,
        trials: int | None = None,
        seconds: float | None = None,
        *,
        devices: str | Sequence[str] = (),
        threads: int = 1,
        strategy: str = "model",
        seed: int = 0,
        priority: int = 0,
        fix: Mapping[str, Any] | None = None,
        schedule: Mapping[str, Any] | None = None,
        idempotency_key: str | None = None,
        compare: bool = False,
    ) -> Job:
        """Start a job. It ends after `trials` or `seconds`, whichever comes first; with neither, after 64 trials.

        A model's kernels share the budget, which is 192 trials by default. With `compare`, the winner is also timed
        beside ONNX Runtime and PyTorch.
        """
        parsed = Workload.parse(workload)
        request = {
            "workload": parsed.to_json(),
            "budget": {"trials": trials, "seconds": seconds},
            "devices": [devices] if isinstance(devices, str) else devices or [],
            "threads": threads,
            "strategy": strategy,
            "seed": seed,
            "priority": priority,
            "fix": fix or {},
            "schedule": schedule,
            **_given(compare=compare or None),  # A service of release 0.1.0 refuses the field.
        }
        key = quote(idempotency_key or uuid.uuid4().hex, safe=":/@=+")
        headers = {"Idempotency-Key": key, "Content-Type": "application/json"}
        body = json.dumps(request, default=_plain)
        options: dict[str, Any] = {"content": body, "headers": headers}
        if parsed.operator.import_seconds:
            options["timeout"] = 2 * parsed.operator.import_seconds
        return Job(self._connection, self._connection.json("POST", "/v1/jobs", 1.0, **options))

    def upload_model(self, model: files.FilePath | bytes, name: str | None = None) -> Record:
        """Have the service import a model, unless it has already. The answer's `digest` goes into a `model` operator.

        `model` is a folder, an ONNX file or a zip of a folder; or the content of such a file.
        """
        with open_upload(model) as upload:
            digest, size = hashlib.file_digest(upload, "sha256").hexdigest(), upload.seek(0, os.SEEK_END)
            try:
                return Record(self._connection.json("GET", f"/v1/models/{digest}"))
            except ServiceError as error:
                if error.status != 404:
                    raise
            name = name or (None if isinstance(model, bytes) else Path(model).resolve().name)
            options: dict[str, Any] = {
                "content": Chunks(upload),
                "params": _given(name=name and _printable(name)),
                "headers": {"Content-Type": "application/octet-stream", "Content-Length": str(size)},
            }
            return Record(self._connection.json("POST", "/v1/models", timeout=2 * MAX_IMPORT_SECONDS, **options))

    def calibrate(self, digest: str, samples: files.FilePath | bytes) -> Record:
        """Have int8 scales picked for an uploaded model. `samples` is a calibration file, or its content.

        The answer's `digest` is the operator's `calibration`, and its `layers` have each layer's `error`.
        """
        named = {} if isinstance(samples, bytes) else {"name": _printable(files.display_name(samples))}
        options: dict[str, Any] = {
            "content": samples if isinstance(samples, bytes) else files.read_bytes(samples),
            "headers": {"Content-Type": "application/octet-stream"},
        }
        path = f"/v1/models/{_segment(digest, 'a digest')}/calibrations"
        return Record(self._connection.json("POST", path, params=named, timeout=2 * MAX_IMPORT_SECONDS, **options))

    def upload_texts(
        self, digest: str, texts: files.FilePath | bytes | Iterable[str | Sequence[str]], columns: Sequence[str] = ()
    ) -> Record:
        """Send texts for an uploaded model: a file, its content, or a list of texts or of pairs.

        Two `columns` make pairs. The answer's `digest` is the operator's `texts`, and its `shapes` have their lengths.
        """
        query: dict[str, Any] = {"column": [columns] if isinstance(columns, str) else list(columns)}
        if isinstance(texts, str | os.PathLike):
            query["name"], texts = _printable(files.display_name(texts)), files.read_bytes(texts)
        elif not isinstance(texts, bytes):
            listed = json.dumps(list(texts), ensure_ascii=False, separators=(",", ":"), default=_plain)
            texts = listed.encode(errors="backslashreplace")  # Half a character becomes JSON's escape for it.
        options: dict[str, Any] = {"content": texts, "headers": {"Content-Type": "application/octet-stream"}}
        path = f"/v1/models/{_segment(digest, 'a digest')}/texts"
        return Record(self._connection.json("POST", path, params=query, timeout=2 * MAX_IMPORT_SECONDS, **options))

    def job(self, job_id: str) -> Job:
        return Job(self._connection, self._connection.json("GET", f"/v1/jobs/{_segment(job_id)}"))

    def jobs(self, state: str | None = None, workload_hash: str | None = None) -> Iterator[Job]:
        """Newest first, fetched a page at a time."""
        pages = _items(self._connection, "/v1/jobs", _given(state=state, workload_hash=workload_hash))
        return (Job(self._connection, fields) for fields in pages)

    def devices(self) -> list[Record]:
        return list(_items(self._connection, "/v1/devices", {"limit": MAX_PAGE}))

    def drain(self, device: str) -> Record:
        """The board finishes what it holds, and gets no more work until `resume`."""
        return self._act_on(device, "drain")

    def resume(self, device: str) -> Record:
        """End a board's drain or quarantine."""
        return self._act_on(device, "resume")

    def revoke_device(self, device: str, withdraw: bool = False) -> Record:
        """Revoke a board and its token. With `withdraw`, what it built or timed is no longer served."""
        return self._act_on(device, "revoke", withdraw=withdraw)

    def create_token(self, name: str, role: str) -> Record:
        """The answer's `token` cannot be read again."""
        return Record(self._connection.json("POST", "/v1/tokens", json={"name": name, "role": role}))

    def tokens(self) -> list[Record]:
        return list(_items(self._connection, "/v1/tokens", {"limit": MAX_PAGE}))

    def revoke_token(self, token_id: int, withdraw: bool = False) -> Record:
        path = f"/v1/tokens/{_segment(str(token_id))}/revoke"
        return Record(self._connection.json("POST", path, params={"withdraw": withdraw}))

    def cost_models(self) -> list[Record]:
        """For each back end: the model in use, its versions, and how it ranks workloads that it never saw."""
        return list(_items(self._connection, "/v1/costmodels", {}))

    def best(
        self, workload: str | WorkloadLike, device: str | None = None, threads: int | None = None, predict: bool = False
    ) -> Record:
        """The best schedule for a workload or its hash. `match` is exact, stale, nearest or default.

        With `predict`, an untuned workload gets the cost model's choice, whose `match` is predicted.
        """
        query = _given(device=device, threads=threads, predict=predict or None)
        return Record(self._connection.json("GET", f"{self._path_of(workload)}/best", params=query))

    def download(
        self,
        workload: str | WorkloadLike,
        path: files.FilePath,
        device: str | Sequence[str] | None = None,
        threads: int | None = None,
    ) -> Path:
        """Save the bundle of the best schedule. Without `device`, it holds every class that has a result."""
        query = _given(device=device, threads=threads)
        return _save(self._connection, f"{self._path_of(workload)}/bundle", query, path)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _act_on(self, device: str, action: str, **query: Any) -> Record:
        name = quote(device, safe="").replace(".", "%2E")
        return Record(self._connection.json("POST", f"/v1/devices/{name}/{action}", params=query))

    def _path_of(self, workload: str | WorkloadLike) -> str:
        if not isinstance(workload, str):
            workload = self._connection.json("POST", "/v1/workloads", json=Workload.parse(workload).to_json())["hash"]
        return f"/v1/workloads/{_segment(workload)}"


class Job(Record):
    """A job as it was when last fetched: `id`, `state`, `workload_hash`, `trials_done`, `results` and more."""

    def __init__(self, connection: Connection, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self._connection = connection
        self._path = f"/v1/jobs/{fields['id']}"

    @property
    def ended(self) -> bool:
        return self["state"] not in ("queued", "running")

    def refresh(self) -> Self:
        self.update(self._connection.json("GET", self._path))
        return self

    def wait(self, timeout: float | None = None) -> Self:
        """Return when the job has succeeded or been cancelled. Raises JobError if it failed."""
        started = time.monotonic()
        while not self.ended:
            waited = time.monotonic() - started
            left = float("inf") if timeout is None else timeout - waited
            time.sleep(max(0.0, min(0.05 + waited / 20, 1.0, left)))
            self.update(self._connection.json("GET", self._path, min(_RESTART_SECONDS, left)))
            if left <= 0 and not self.ended:
                why = f", waiting for {self.waiting_for}" if self.waiting_for else ""
                raise WaitTimeout(f"job {self.id} is still {self.state} after {timeout:g} s{why}")
        if self.state == "failed":
            raise JobError(f"job {self.id} failed: {self.error}")
        return self

    def cancel(self) -> Self:
        """Stop the job, and keep the best so far."""
        self.update(self._connection.json("POST", f"{self._path}/cancel"))
        return self

    def trials(self) -> list[Record]:
        return list(_items(self._connection, f"{self._path}/trials", {"limit": MAX_PAGE}))

    def kernels(self) -> list[Record]:
        """Of a model, for each device class: its `kernels` with their times, and its `check` against the original."""
        return list(_items(self._connection, f"{self._path}/kernels", {}))

    def events(self, after: int = 0) -> Iterator[Record]:
        """Each event's `id`, `event` and `data`, until the job ends. A broken stream resumes where it stopped."""
        while True:
            try:
                headers = {"Last-Event-ID": str(after)}
                with self._connection.stream("GET", f"{self._path}/events", headers=headers) as response:
                    for event in _parse_events(response.iter_lines()):
                        after = event["id"]
                        yield event
                return
            except ServiceError as error:
                if not is_transient(error):
                    raise
                time.sleep(0.5)
                self._connection.request("GET", self._path, _RESTART_SECONDS)

    def download(self, path: files.FilePath) -> Path:
        """Save this job's own result, which under `fix` or `schedule` may not be the workload's best."""
        return _save(self._connection, f"{self._path}/bundle", {}, path)


def _parse_events(lines: Iterator[str]) -> Iterator[Record]:
    fields: dict[str, str] = {}
    for line in lines:
        name, _, value = line.partition(": ")
        fields[name] = value
        if not line and "data" in fields:
            yield Record(id=int(fields["id"]), event=fields["event"], data=json.loads(fields.pop("data")))


def _items(connection: Connection, path: str, query: dict[str, Any]) -> Iterator[Record]:
    cursor: str | None = ""
    while cursor is not None:
        page = connection.json("GET", path, params={**query, "cursor": cursor})
        yield from map(Record, page["items"])
        cursor = page["next"]


def _save(connection: Connection, route: str, query: dict[str, Any], path: files.FilePath) -> Path:
    with files.replacing(path) as scratch:
        connection.download(route, scratch, params=query)
        try:
            read_any_bundle(scratch)  # A damaged download is an error now, not when it is loaded.
        except BundleError as error:
            raise BundleError(str(error).replace(str(scratch), "the bundle")) from None
    return Path(path)


def _given(**query: Any) -> dict[str, Any]:
    return {name: value for name, value in query.items() if value is not None}


def _printable(name: str) -> str:
    return "".join(filter(str.isprintable, name))[-200:]


def _segment(text: object, what: str = "a job's id or a workload's hash") -> str:
    if not isinstance(text, str) or not (text.isascii() and text.isalnum()):
        raise InputError(f"{text!r} is not {what}")
    return text


def _plain(value: object) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    raise InputError(f"a request cannot hold a {type(value).__name__}")
