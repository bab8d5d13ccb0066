"""/metrics, for Prometheus. It needs no key, so it holds only totals."""

from __future__ import annotations

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float], labels: Sequence[str] = ()) -> Histogram:
            return Histogram(f"ragtune_host_{name}", meaning, labels, registry=registry, buckets=buckets)

        self.requests = histogram("request_seconds", "Time until the answer is ready", _SECONDS, ("route", "status"))
        self._sequences = histogram("batch_sequences", "Sequences in a batch", [1 << power for power in range(10)])
        self._tokens = histogram("batch_tokens", "Tokens in a batch", [1 << power for power in range(4, 16)])
        self._seconds = histogram("batch_seconds", "The model's time for a batch", _SECONDS)
        self.queue = Gauge("ragtune_host_queue", "Requests that have no answer yet", registry=registry)
        self.swaps = Counter("ragtune_host_swaps", "Bundles swapped in", registry=registry)
        self.follow_failures = Counter(
            "ragtune_host_follow_failures", "Looks at the workload's best that failed", registry=registry
        )

    def observe_batch(self, sequences: int, tokens: int, seconds: float) -> None:
        self._sequences.observe(sequences)
        self._tokens.observe(tokens)
        self._seconds.observe(seconds)
