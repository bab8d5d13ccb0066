"""The REST client: a method for each public route."""

from __future__ import annotations

import gzip
import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from ragtune import files, rest
from ragtune.connection import Connection
from ragtune.errors import InputError, ServiceError
from ragtune.job import Job as Job
from ragtune.labels import check_labels
from ragtune.limits import MAX_BODY_BYTES, MAX_IMPORT_SECONDS, MAX_PAGE
from ragtune.records import Record
from ragtune.uploads import Chunks, open_upload
from ragtune.workload import Workload

WorkloadLike = Workload | Mapping[str, Any]

DEFAULT_URL = "http://127.0.0.1:8000"
_HISTORY_SECONDS = 3600.0
"""How long an export, an import or a prune may take."""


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
        labels: Mapping[str, str] | None = None,
    ) -> Job:
        """Start a job. It ends after `trials` or `seconds`, whichever comes first; with neither, after 64 trials.

        A model's kernels share the budget, which is 192 trials by default. With `compare`, the winner is also timed
        beside ONNX Runtime and PyTorch. `labels` are for `jobs`, `workloads` and `events` to find it by.
        """
        parsed = Workload.parse(workload)
        labels = check_labels({} if labels is None else labels)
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
            **rest.given(compare=compare or None, labels=labels or None),  # Release 0.1.0 refuses these fields.
        }
        options = rest.json_body(request)
        options["headers"]["Idempotency-Key"] = quote(idempotency_key or uuid.uuid4().hex, safe=":/@=+")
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
                return self.model(digest)
            except ServiceError as error:
                if error.status != 404:
                    raise
            name = name or (None if isinstance(model, bytes) else Path(model).resolve().name)
            options = rest.raw_body(Chunks(upload))
            options["params"] = rest.given(name=name and rest.printable(name))
            options["headers"]["Content-Length"] = str(size)
            return Record(self._connection.json("POST", "/v1/models", timeout=2 * MAX_IMPORT_SECONDS, **options))

    def model(self, digest: str) -> Record:
        return Record(self._connection.json("GET", f"/v1/models/{rest.segment(digest, 'a digest')}"))

    def models(self) -> Iterator[Record]:
        """Those that were uploaded, newest first."""
        return rest.items(self._connection, "/v1/models", {})

    def calibrate(self, digest: str, samples: files.FilePath | bytes) -> Record:
        """Have int8 scales picked for an uploaded model. `samples` is a calibration file, or its content.

        The answer's `digest` is the operator's `calibration`, and its `layers` have each layer's `error`.
        """
        named = {} if isinstance(samples, bytes) else {"name": rest.printable(files.display_name(samples))}
        options = rest.raw_body(samples if isinstance(samples, bytes) else files.read_bytes(samples))
        path = f"/v1/models/{rest.segment(digest, 'a digest')}/calibrations"
        return Record(self._connection.json("POST", path, params=named, timeout=2 * MAX_IMPORT_SECONDS, **options))

    def upload_texts(
        self, digest: str, texts: files.FilePath | bytes | Iterable[str | Sequence[str]], columns: Sequence[str] = ()
    ) -> Record:
        """Send texts for an uploaded model: a file, its content, or a list of texts or of pairs.

        Two `columns` make pairs. The answer's `digest` is the operator's `texts`, and its `shapes` have their lengths.
        """
        query: dict[str, Any] = {"column": [columns] if isinstance(columns, str) else list(columns)}
        if isinstance(texts, str | os.PathLike):
            query["name"], texts = rest.printable(files.display_name(texts)), files.read_bytes(texts)
        elif not isinstance(texts, bytes):
            listed = json.dumps(list(texts), ensure_ascii=False, separators=(",", ":"), default=rest.plain)
            texts = listed.encode(errors="backslashreplace")  # Half a character becomes JSON's escape for it.
        options = rest.raw_body(texts)
        path = f"/v1/models/{rest.segment(digest, 'a digest')}/texts"
        return Record(self._connection.json("POST", path, params=query, timeout=2 * MAX_IMPORT_SECONDS, **options))

    def job(self, job_id: str) -> Job:
        return Job(self._connection, self._connection.json("GET", f"/v1/jobs/{rest.segment(job_id)}"))

    def jobs(
        self, state: str | None = None, workload_hash: str | None = None, labels: Mapping[str, str] | None = None
    ) -> Iterator[Job]:
        """Newest first, fetched a page at a time. With `labels`, only those that have them all."""
        query = rest.given(state=state, workload_hash=workload_hash) | rest.label_filter(labels)

        def job_of(fields: Record) -> Job:
            if labels and "labels" not in fields:  # Release 0.1.0 ignores the filter, and would give every job.
                raise ServiceError(f"{self.url} runs a release that has no labels: upgrade it", 200)
            return Job(self._connection, fields)

        return map(job_of, rest.items(self._connection, "/v1/jobs", query))

    def events(self, after: int | None = None, labels: Mapping[str, str] | None = None) -> Iterator[Record]:
        """Every job's changes of state, without end: each event's `id`, `event` and `data`.

        They start at this call, or `after` the event with that id; 0 gives all that are on record. A broken stream
        resumes where it stopped.
        """
        query = rest.label_filter(labels)
        start = rest.latest_event_id(self._connection, "/v1/events") if after is None else after
        return rest.events(self._connection, "/v1/events", query, start, endless=True)

    def devices(self) -> list[Record]:
        return list(rest.items(self._connection, "/v1/devices", {"limit": MAX_PAGE}))

    def control_timings(self, device: str) -> Iterator[Record]:
        """What the default schedule took on that board in each search round, newest first."""
        return rest.items(self._connection, f"{rest.device_path(device)}/controls", {})

    def drain(self, device: str) -> Record:
        """The board finishes what it holds, and gets no more work until `resume`."""
        return self._act_on(device, "drain")

    def resume(self, device: str, expected_hold: str | None = None) -> Record:
        """End a board's drain or quarantine. With `expected_hold`, it is refused if the board's `hold` is another."""
        return self._act_on(device, "resume", **rest.given(expected_hold=expected_hold))

    def revoke_device(self, device: str, withdraw: bool = False) -> Record:
        """Revoke a board and its token. With `withdraw`, what it built or timed is no longer served."""
        return self._act_on(device, "revoke", withdraw=withdraw)

    def create_token(self, name: str, role: str) -> Record:
        """The answer's `token` cannot be read again."""
        return Record(self._connection.json("POST", "/v1/tokens", json={"name": name, "role": role}))

    def tokens(self) -> list[Record]:
        return list(rest.items(self._connection, "/v1/tokens", {"limit": MAX_PAGE}))

    def revoke_token(self, token_id: int, withdraw: bool = False) -> Record:
        path = f"/v1/tokens/{rest.segment(str(token_id))}/revoke"
        return Record(self._connection.json("POST", path, params={"withdraw": withdraw}))

    def cost_models(self) -> list[Record]:
        """For each back end: the model in use, its versions, and how it ranks workloads that it never saw."""
        return list(rest.items(self._connection, "/v1/costmodels", {}))

    def health(self) -> Record:
        """Its `status` and `version`. Raises ServiceError if the service or its database is away."""
        return Record(self._connection.json("GET", "/healthz"))

    def metrics(self) -> str:
        """In Prometheus's text format."""
        return self._connection.request("GET", "/metrics").decode()

    def whoami(self) -> Record:
        """The token's `name` and `role`, and whether the service is `open` without one."""
        return Record(self._connection.json("GET", "/v1/whoami"))

    def store_workload(self, workload: WorkloadLike) -> Record:
        """Make a workload known without tuning it. The answer has its `hash`."""
        return Record(self._connection.json("POST", "/v1/workloads", json=Workload.parse(workload).to_json()))

    def workload(self, workload_hash: str) -> Record:
        """With its `operator` and `shapes`."""
        return Record(self._connection.json("GET", f"/v1/workloads/{rest.segment(workload_hash)}"))

    def workloads(self, kind: str | None = None, labels: Mapping[str, str] | None = None) -> Iterator[Record]:
        """Newest first, each with its `bests` but not its shapes. With `labels`, those of the jobs that have them."""
        return rest.items(self._connection, "/v1/workloads", rest.given(kind=kind) | rest.label_filter(labels))

    def best(
        self, workload: str | WorkloadLike, device: str | None = None, threads: int | None = None, predict: bool = False
    ) -> Record:
        """The best schedule for a workload or its hash. `match` is exact, stale, nearest or default.

        With `predict`, an untuned workload gets the cost model's choice, whose `match` is predicted.
        """
        query = rest.given(device=device, threads=threads, predict=predict or None)
        return Record(self._connection.json("GET", f"{self._path_of(workload)}/best", params=query))

    def download(
        self,
        workload: str | WorkloadLike,
        path: files.FilePath,
        device: str | Sequence[str] | None = None,
        threads: int | None = None,
    ) -> Path:
        """Save the bundle of the best schedule. Without `device`, it holds every class that has a result."""
        query = rest.given(device=device, threads=threads)
        return rest.save_bundle(self._connection, f"{self._path_of(workload)}/bundle", query, path)

    def bests(self, workload: str | WorkloadLike) -> Iterator[Record]:
        """Every schedule that has been served for it, why, and by whose doing. Newest first."""
        return rest.items(self._connection, f"{self._path_of(workload)}/bests", {})

    def promote(
        self,
        workload: str | WorkloadLike,
        *,
        trial: int | None = None,
        job: str | Job | None = None,
        device: str | None = None,
        threads: int | None = None,
        note: str | None = None,
        expected_change: int | None = None,
    ) -> Record:
        """Serve a trial's schedule, or a job's result, until a job finds a faster one.

        As in `pin`, `unpin` and `rollback`, `device` and `threads` are needed only if they leave a choice, and the call
        is refused if `expected_change` is given and is not the `id` of the latest change. The answer is the change.
        """
        return self._change(workload, "promote", device, threads, note, expected_change, trial=trial, job=_id_of(job))

    def pin(
        self,
        workload: str | WorkloadLike,
        *,
        trial: int | None = None,
        job: str | Job | None = None,
        device: str | None = None,
        threads: int | None = None,
        note: str | None = None,
        expected_change: int | None = None,
    ) -> Record:
        """Keep the served schedule, or the one named, whatever jobs and imports find."""
        return self._change(workload, "pin", device, threads, note, expected_change, trial=trial, job=_id_of(job))

    def unpin(
        self,
        workload: str | WorkloadLike,
        *,
        device: str | None = None,
        threads: int | None = None,
        note: str | None = None,
        expected_change: int | None = None,
    ) -> Record:
        """Let jobs replace the served schedule again."""
        return self._change(workload, "unpin", device, threads, note, expected_change)

    def rollback(
        self,
        workload: str | WorkloadLike,
        *,
        pin: bool = False,
        device: str | None = None,
        threads: int | None = None,
        note: str | None = None,
        expected_change: int | None = None,
    ) -> Record:
        """Serve the schedule that was served before this one. Each call goes one further back."""
        return self._change(workload, "rollback", device, threads, note, expected_change, pin=pin)

    def history(
        self, *, format: str = "jsonl", workload_hashes: str | Sequence[str] = (), job: str | Job | None = None
    ) -> bytes:
        """An export as JSON lines, which `import_history` reads, or the trials as `csv`."""
        hashes = [workload_hashes] if isinstance(workload_hashes, str) else list(workload_hashes)
        query = rest.given(format=format, workload_hash=hashes, job=_id_of(job))
        return self._connection.request("GET", "/v1/history", params=query, timeout=_HISTORY_SECONDS)

    def export_history(
        self,
        path: files.FilePath,
        *,
        format: str | None = None,
        workload_hashes: str | Sequence[str] = (),
        job: str | Job | None = None,
    ) -> Record:
        """Save `history`: as CSV if the file is named *.csv, and packed if *.gz. The answer has its size in `bytes`."""
        name = Path(path).name.lower()
        format = format or ("csv" if name.removesuffix(".gz").endswith(".csv") else "jsonl")
        data = self.history(format=format, workload_hashes=workload_hashes, job=job)
        data = gzip.compress(data, 6) if name.endswith(".gz") else data
        files.write_bytes(path, data)
        return Record(path=os.fspath(path), format=format, bytes=len(data))

    def import_history(self, history: files.FilePath | bytes, name: str | None = None) -> Record:
        """Add an export, from a file or its content. `name` is for messages. The answer counts what was added.

        A history holds native code, which the service will serve: import only one that you trust.
        """
        name = name or ("the history" if isinstance(history, bytes) else files.display_name(history))
        data = files.unpacked(history, name) if isinstance(history, bytes) else files.read_bytes(history)
        if len(packed := gzip.compress(data, 3)) > MAX_BODY_BYTES:
            limit = f"{MAX_BODY_BYTES >> 20} MiB"
            raise InputError(f"{name} packs to more than the limit of {limit}: export it by --workload")
        options = rest.raw_body(packed)
        query = {"name": rest.printable(name)}
        return Record(self._connection.json("POST", "/v1/history", params=query, timeout=_HISTORY_SECONDS, **options))

    def prune(
        self,
        older_than_days: float,
        *,
        keep_trials: bool = False,
        dry_run: bool = False,
        details: bool = False,
        expected: Mapping[str, Any] | None = None,
    ) -> Record:
        """Delete old jobs' trials and binaries. Every best, past or present, and each job's result stay.

        With `details`, the answer names its `deleted_models` and `skipped_jobs`. With `expected`, a dry run's count of
        `trials` and the digests of its `models`, the call is refused if more would go.
        """
        request = {"older_than_days": older_than_days, "keep_trials": keep_trials, "dry_run": dry_run}
        body = rest.json_body(request | rest.given(details=details or None, expected=expected))
        return Record(self._connection.json("POST", "/v1/history/prune", timeout=_HISTORY_SECONDS, **body))

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _act_on(self, device: str, action: str, **query: Any) -> Record:
        return Record(self._connection.json("POST", f"{rest.device_path(device)}/{action}", params=query))

    def _change(
        self,
        workload: str | WorkloadLike,
        verb: str,
        device: str | None,
        threads: int | None,
        note: str | None,
        expected_change: int | None,
        **more: Any,
    ) -> Record:
        change = rest.given(device=device, threads=threads, note=note, expected_change=expected_change, **more)
        return Record(self._connection.json("POST", f"{self._path_of(workload)}/{verb}", **rest.json_body(change)))

    def _path_of(self, workload: str | WorkloadLike) -> str:
        workload_hash = workload if isinstance(workload, str) else self.store_workload(workload).hash
        return f"/v1/workloads/{rest.segment(workload_hash)}"


def _id_of(job: str | Job | None) -> str | None:
    return job["id"] if isinstance(job, Job) else job
