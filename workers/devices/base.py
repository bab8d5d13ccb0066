"""The seam between a board and a back end."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from measure.throttling import Throttling
from ragtune.runtime.model import Model
from ragtune.runtime.model_bundle import LooseModel
from ragtune.runtime.target import Target
from tuner.backends import backend_of
from workers.board import Board, memory_bytes
from workers.measuring.candidate import Candidate
from workers.measuring.messages import Announce, KernelRunner, Task
from workers.measuring.runner import Runner
from workers.options import Options


class BoardDevice:
    """As it is, this serves any back end whose bundles `ragtune.load` runs on NumPy arrays.

    The worker imports it too, so it loads no driver or compiler until a method needs one.
    """

    options: ClassVar[tuple[str, ...]] = ()
    """Those of `Options.for_the_device` that it takes."""
    has_variants: ClassVar[bool] = False
    """Whether its name may go on after a colon, as in `cuda:1`."""
    is_host_cpu: ClassVar[bool] = False
    """Whether its kernels run directly on this machine's cores, where the peers and the roofline are measured."""
    build_seconds: ClassVar[float] = 120.0
    candidate: ClassVar[type[Candidate]] = Candidate
    """How a bundle is loaded and called, and how long each may take."""
    model_work: ClassVar[float | None] = None
    """If it is too slow for whole batches, the multiply-adds that a model's check may take, and its timing."""
    finalise: Callable[[bytes], bytes] | None = None
    """Work on a bundle that is too costly for every trial. A finalist is timed, and served, as this returns it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def probe(self, options: Options) -> Board:
        """Raises a RagtuneError that says what is missing, if this machine has no such device.

        A board that offers one CPU is given no job that asks for threads.
        """
        return Board(backend_of(self.name).local_target(self.name), 1, memory_bytes())

    def name_suffix(self, options: Options) -> str:
        """It follows the host's name in the board's, so that workers of different kinds can run side by side."""
        return f"-{self.name.replace(':', '-')}"

    def throttling(self) -> Throttling | None:
        """What tells whether it is held below its full speed."""
        return None

    def admit(self, task: Task) -> None:
        """Raises InputError, before anything is built, for a task that is too much for it."""

    def pass_tokens(self, target: Target) -> int:
        """In one pass over the batches that a model is timed on, unless one batch of each size is more already."""
        return 4096

    def load_model(self, source: LooseModel, task: Task) -> Model:
        return Model(source, task.threads)

    def runner(self, announce: Announce) -> KernelRunner:
        """What checks and times bundles in the measuring child, which is replaced after any failure."""
        return Runner(announce, self.candidate)
