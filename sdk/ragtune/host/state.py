"""What a running server holds."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from ragtune.host.batcher import Batcher
from ragtune.host.limits import Limits
from ragtune.host.metrics import Metrics
from ragtune.host.tasks import Tasks
from ragtune.runtime.model import Model
from ragtune.runtime.model_bundle import ModelManifest
from ragtune.workload import Workload


class Host:
    """The model in use, and what outlasts a swap: the queue, the lengths seen and the metrics."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self.limits, self.metrics = limits, Metrics()
        self.batcher = Batcher(limits.batch_tokens, model.threads, self.metrics.observe_batch)
        self.tasks, self.workload_hash = self._ready(model), workload_hash_of(model.manifest)
        self.pending = 0
        """Requests that have no answer yet. Only the event loop changes it."""
        self.following: dict[str, Any] | None = None
        """With a service, the trial that is served and the last look's error."""
        self.metrics.queue.set_function(lambda: self.pending)

    def swap(self, model: Model) -> None:
        """From any thread. Requests that have begun end on the old model, which is freed after the last of them."""
        self.tasks, self.workload_hash = self._ready(model), workload_hash_of(model.manifest)
        self.metrics.swaps.inc()

    def info(self) -> dict[str, Any]:
        tasks = self.tasks
        return {
            "operator": tasks.model.manifest.operator,
            "workload_hash": self.workload_hash,
            "max_input_length": tasks.text.max_length,
            "threads": tasks.model.threads,
            "limits": asdict(self.limits),
            "following": self.following,
        }

    def _ready(self, model: Model) -> Tasks:
        """One call shows that the model runs here, and spares the first request its page faults."""
        tasks = Tasks(model, self.batcher, self.limits)
        entry = ("a", "b") if tasks.text.score else ("a",)
        model(**model.arguments_for(model.codec.samples([entry])), output=tasks.text.main_output)
        return tasks


def workload_hash_of(manifest: ModelManifest) -> str | None:
    return Workload.parse(manifest.workload).hash if manifest.workload else None
