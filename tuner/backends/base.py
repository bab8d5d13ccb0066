"""What the search, the service and the command line ask of a back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ragtune.errors import InputError
from ragtune.operators import Operator
from ragtune.runtime.manifest import Library
from ragtune.runtime.target import Target
from tuner.ops.samples import Lengths
from tuner.space import KnobValue, Schedule, Space

if TYPE_CHECKING:
    from tuner.graph.ir import Graph
    from tuner.graph.partition import ChainPattern, Match

PeakLoop = tuple[Callable[[], object], float]
"""A call that keeps one core's multipliers busy, and the multiply-adds that it makes."""


@dataclass(frozen=True)
class Work:
    """In multiply-adds of one arithmetic, or with `arithmetic` None in elements of plain loops."""

    arithmetic: str | None
    useful: float
    computed: float
    """With the padding."""


@dataclass(frozen=True)
class Accelerator:
    """How a device takes some layers of a model, whose other kernels run on a host."""

    noun: str
    """For messages, such as "an FPGA"."""
    precision: str
    """The only one that it computes in."""
    layers: str
    """What its patterns match, in words."""
    patterns: Sequence[ChainPattern]
    operator_of: Callable[[Graph, Match], tuple[Operator, dict[str, str]]]
    """The kernel for a match, and the value for each of its arguments."""
    hardware_knobs: Callable[[Mapping[str, KnobValue]], dict[str, KnobValue]]
    """The part of a schedule that all of a model's layers must share."""


class Backend(ABC):
    """Compiles for one kind of device. Only `build` and `peak_loop` may load a compiler: the API calls the rest."""

    device_kind = "device"
    """For messages, such as "GPU"."""
    generator_version = 1
    """Rises when a schedule's code changes, which makes stored times stale."""
    compiler = "tvm"
    """The module that `build` needs. A board loads it while it waits for work."""
    hosts_models = False
    """Whether it runs every kernel of a whole model."""
    model_storage: str | None = None
    """The type in which a model's tensors pass between its products here, if the precision permits a narrow one."""
    model_tokens: int | None = None
    """The most that its kernels are tuned for, if a batch goes through a model whole, and not a chunk at a time."""
    accelerator: Accelerator | None = None
    final_round_rebuilds = False
    """Whether a finalist's report brings a bundle that replaces the one built, as after synthesis."""

    def precisions(self, target: Target) -> set[str]:
        """Those that a model's products gain from on this device."""
        return {"float32"}

    def weight_grid(self, target: Target) -> str:
        """How this device's kernels scale a row of int8 weights: a `Grid` of graph/weight_rounding.py."""
        return "bytes"

    @abstractmethod
    def local_target(self, device: str) -> Target:
        """This machine's device, named as for `--backend`. Raises InputError if it cannot be used here."""

    def target_named(self, architecture: str) -> Target:
        """To build for with no device at hand. Raises InputError for one that it does not know."""
        raise InputError(f"this back end builds only for a {self.device_kind} that is at hand")

    @abstractmethod
    def space(self, operator: Operator, target: Target, threads: int) -> Space: ...

    @abstractmethod
    def build(self, operator: Operator, schedule: Schedule, target: Target, threads: int) -> bytes:
        """A bundle that holds this one library."""

    def require_compiler(self) -> None:  # noqa: B027
        """Raise InputError if `build` needs a program that this machine lacks."""

    def check_target(self, target: Target) -> None:  # noqa: B027
        """Raise InputError if it cannot build for this device."""

    def describe_library(self, library: Library) -> str | None:
        """A sentence on what its provenance records, where the user should hear of that."""
        return None

    def features(
        self, operator: Operator, schedule: Schedule, target: Target, threads: int, batches: Sequence[Lengths]
    ) -> dict[str, float]:
        """Numbers for the cost model. The names are the same for every operator."""
        return {name: float(value) for name, value in schedule.items() if not isinstance(value, str)}

    def edge_lengths(self, operator: Operator, schedule: Schedule, target: Target) -> list[int]:
        """Lengths one below, at and one above each tile of the schedule."""
        return []

    def rewritten_lengths(self, operator: Operator, schedule: Schedule, target: Target) -> list[dict[str, int]]:
        """For each rewritten algorithm that the kernel holds, a segment that runs it: a length for each offsets."""
        return []

    def describe(self, operator: Operator, schedule: Schedule, target: Target) -> str:
        """The loop nest, as text for people."""
        return "\n".join(f"{name} = {value}" for name, value in schedule.items())

    def rewrites(self, operator: Operator, schedule: Schedule, target: Target) -> list[str]:
        """A line for people on each rewrite that the schedule applies. With none, it computes as the operator reads."""
        return []

    def work(self, operator: Operator, schedule: Schedule, target: Target, batches: Sequence[Lengths]) -> list[Work]:
        """What the kernel computes on all of these batches, in any number of parts."""
        raise InputError(f"the {target.backend} back end does not count a kernel's work")

    def peak_loop(self, operator: Operator, schedule: Schedule, target: Target, arithmetic: str) -> PeakLoop | None:
        """None if the device's peak is not measured."""
        return None
