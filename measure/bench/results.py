"""What a benchmark finds, and how it is shown."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, computed_field

from measure.throttling import reasons
from ragtune.runtime.target import allowed_cpus, host_target
from tuner.ops.samples import Lengths

OURS = "ragtune"
IN_INT8 = "in int8"
"""It is in the name of an engine that rounds its inputs to int8."""

Thoroughness = Literal["quick", "normal", "thorough"]
"""How much time goes to peers that lose clearly."""


class Entry(BaseModel):
    """One library in one layout, at the best setting that was found for it."""

    library: str
    layout: str
    variant: str = ""
    seconds: float | None = None
    """The mean time of a batch."""
    timing: Literal["interleaved", "screened"] | None = None
    """`screened` lost clearly on the first batch, and its time is scaled from that batch."""
    difference: float | None = None
    """The largest difference from the bundle's output, as a share of its scale. Of integers, the share that differ."""
    note: str = ""
    """Why there is no time."""

    @property
    def is_float32(self) -> bool:
        return not self.library.endswith(("bfloat16", "int8")) and IN_INT8 not in self.variant

    @property
    def label(self) -> str:
        return f"{self.library} {self.layout}" + (f" ({self.variant})" if self.variant else "")


class Comparison(BaseModel):
    batch_size: int
    batches: int
    passes: int
    seconds: float
    default_seconds: float | None
    peers: list[Entry]
    """Fastest first."""

    @property
    def best(self) -> Entry | None:
        return next((peer for peer in self.peers if peer.timing == "interleaved"), None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def best_peer(self) -> str | None:
        return self.best.label if self.best else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedup(self) -> float | None:
        """The best peer's time over the bundle's."""
        return self.best.seconds / self.seconds if self.best and self.best.seconds else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def float32_speedup(self) -> float | None:
        """The same, among the peers that compute in float32."""
        best = next((peer for peer in self.peers if peer.timing == "interleaved" and peer.is_float32), None)
        return best.seconds / self.seconds if best and best.seconds else None


class Report(BaseModel):
    operator: dict[str, Any]
    device_class: str
    threads: int
    schedule: dict[str, Any]
    versions: dict[str, str]
    notes: list[str]
    contests: list[Comparison]
    """One for each batch size. The name is a released key of `ragtune bench --json`."""
    timing: Literal["measured", "emulated"] = "measured"

    def text(self) -> str:
        operator = ", ".join(f"{name}={value}" for name, value in self.operator.items() if name != "kind")
        lines = [f"{self.operator['kind']}({operator}) on {self.device_class}, threads={self.threads}"]
        lines += (
            [] if self.timing == "measured" else [f"These times are {self.timing}, and say nothing of a real device."]
        )
        for each in self.contests:
            lines += ["", f"Batch size {each.batch_size}: {each.batches} unseen batches, {each.passes} passes"]
            lines += _table(each)
            if each.speedup:
                lines.append(f"The bundle is {each.speedup:.2f}× as fast as the best peer, {each.best_peer}.")
        if any(peer.timing == "screened" for comparison in self.contests for peer in comparison.peers):
            lines += ["", "~ lost clearly on one batch, and was not timed further."]
        return "\n".join([*lines, *self.notes])


@dataclass(frozen=True)
class SideBySide:
    """The mean seconds of a batch, for everything that took turns."""

    bundles: dict[str, float]
    peers: dict[str, float]
    """Those that take the bundle's own packed inputs."""
    prepadded_peers: dict[str, float]
    """Those whose padding and sorting are not timed."""
    shortlist: list[str]
    """The peers that are worth trying again on this workload."""
    batches: list[Lengths]
    named_peers: dict[str, float]
    """For each name that was asked for, the fastest peer with that in its label."""
    scratch_bytes: dict[str, int]
    """The most that a call of each bundle holds beyond its inputs, its packed weights and its results."""


@dataclass(frozen=True)
class PeerChoice:
    """Which peers a side-by-side timing takes."""

    shortlist: Sequence[str] = ()
    """Their labels. If it is empty, all are screened."""
    named: Sequence[str] = ()
    """The fastest peer with each of these in its label is timed, even if it loses clearly."""
    libraries: Sequence[str] | None = None
    """By default, all that are installed."""


def report_of(
    operator: dict[str, Any],
    threads: int,
    schedule: dict[str, Any],
    packages: Mapping[str, str],
    notes: Sequence[str],
    comparisons: Sequence[Comparison],
) -> Report:
    """Of times that were just taken on this machine. `packages` has the name that each library is installed by."""
    throttled = [f"This CPU was throttled, so every time is too long: {why}." for why in reasons(allowed_cpus())[:1]]
    return Report(
        operator=operator,
        device_class=host_target().device_class,
        threads=threads,
        schedule=schedule,
        versions={library: importlib.metadata.version(package) for library, package in packages.items()},
        notes=[*notes, *throttled],
        contests=list(comparisons),
    )


def _table(comparison: Comparison) -> list[str]:
    ours = [
        Entry(library=OURS, layout="bundle", seconds=comparison.seconds),
        Entry(library=OURS, layout="default schedule", seconds=comparison.default_seconds),
    ]
    entries = [entry for entry in ours if entry.seconds] + comparison.peers
    width = max(len(entry.label) for entry in entries)
    lines = [f"{'':{width}}  {'ms':>10}  {'× bundle':>8}  {'differs by':>10}"]
    for entry in entries:
        if entry.seconds is None:
            lines.append(f"{entry.label:{width}}  {entry.note}")
            continue
        time = f"{'~' if entry.timing == 'screened' else ''}{entry.seconds * 1e3:.3f}"
        difference = "" if entry.difference is None else f"{entry.difference:.0e}"
        lines.append(f"{entry.label:{width}}  {time:>10}  {entry.seconds / comparison.seconds:8.2f}  {difference:>10}")
    return [line.rstrip() for line in lines]
