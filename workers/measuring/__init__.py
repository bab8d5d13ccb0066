"""Build, check and time schedules in a child process that can be killed.

    with Measurer() as measurer:
        task = Task(workload, target, threads=1)
        default = measurer.build(task, space.default)        # Built or Failure
        measurer.measure(task, default.bundle)               # Measurement or Failure
        measurer.measure(task, other.bundle, control=default.bundle)
        measurer.retime(task, [other.bundle], control=default.bundle)

Importing this package does not load the compiler.
"""

from workers.measuring.measurer import Measurer
from workers.measuring.messages import Built, Checked, Interrupted, Limits, Task

__all__ = ["Built", "Checked", "Interrupted", "Limits", "Measurer", "Task"]
