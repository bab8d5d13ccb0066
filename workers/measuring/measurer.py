"""The worker's side of the measuring child."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from ragtune.runtime.target import Target
from tuner.space import Schedule
from tuner.trial import Failure, Outcome
from workers.measuring.messages import Built, Checked, Limits, Task


class Measurer:
    """One long-lived child, started on first use and again after each death. It dies with this process.

    Whatever a candidate does comes back as a `Failure`. Calls raise only `Interrupted`, and `InputError` when the
    task itself cannot run on this device (too big for its memory, more threads than CPUs): that fails the job.
    One thread makes the calls; any thread may `interrupt`.
    """

    def __init__(self, limits: Limits | None = None) -> None:
        raise NotImplementedError

    def start(self) -> None:
        """Start the child now, without waiting, so that it loads the compiler while there is no work."""
        raise NotImplementedError

    def build(self, task: Task, schedule: Schedule, target: Target | None = None) -> Built | Failure:
        """A one-library bundle, for `target` (the baseline, say) if given, or else for the task's."""
        raise NotImplementedError

    def measure(self, task: Task, bundle: bytes, control: bytes | None = None) -> Outcome:
        """Check one bundle, then time it in turns with `control`, the default schedule's bundle.

        Call it for each trial of a round. The default itself needs no control, and its `relative` is 1.
        """
        raise NotImplementedError

    def retime(self, task: Task, finalists: Sequence[bytes], control: bytes) -> tuple[Outcome, list[Outcome]]:
        """Check and time all in turns, on held-out batches. Returns the control's outcome, and each finalist's.

        A finalist may be the control. `tuner.trial.winner` picks from the outcomes.
        """
        raise NotImplementedError

    def check(self, task: Task, bundle: bytes) -> Checked | Failure:
        """Check without timing, as for the baseline library."""
        raise NotImplementedError

    def interrupt(self) -> None:
        """Make the running call, and every later one until `resume`, raise `Interrupted` at once."""
        raise NotImplementedError

    def resume(self) -> None:
        """Take calls again. Call it when a round starts."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
