"""The FPGA back end. The hardware is part of the schedule, and the target's `isa` names the part."""
