"""Whether heat, a weak supply or a power mode holds this machine's CPUs below their full speed."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Collection
from pathlib import Path

from ragtune.runtime.system_files import read_number, read_text
from ragtune.runtime.target import ROOT, allowed_cpus

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2.0
_REMEMBERED_SECONDS = 60.0
_LOW_VOLTAGE, _HOT = "the supply's voltage is low", "it is too hot"
_FIRMWARE_BITS = (_LOW_VOLTAGE, "the firmware caps the clock", "the firmware slows the clock", _HOT)
"""The lowest bits of a Raspberry Pi's `get_throttled`. Higher ones tell of any time since it started."""


def reasons(cpus: Collection[int], root: Path = ROOT) -> list[str]:
    """What slows these CPUs at this moment."""
    found = []
    for path in root.glob("sys/devices/platform/soc*/*firmware/get_throttled"):
        bits = read_number(path, 16)
        found += [reason for bit, reason in enumerate(_FIRMWARE_BITS) if bits >> bit & 1]
    for sensor in root.glob("sys/class/hwmon/hwmon*"):
        if read_text(sensor / "name") == "rpi_volt" and read_number(sensor / "in0_lcrit_alarm"):
            found.append(_LOW_VOLTAGE)
    for cooler in root.glob("sys/class/thermal/cooling_device*"):
        kind = read_text(cooler / "type")
        if ("cpufreq" in kind or kind == "cpu-balanced") and read_number(cooler / "cur_state"):  # A fan costs no speed.
            found.append(_HOT)
    clock = root / f"sys/devices/system/cpu/cpu{min(cpus)}/cpufreq"
    allowed, full = read_number(clock / "scaling_max_freq"), read_number(clock / "cpuinfo_max_freq")
    if 0 < allowed < 0.95 * full and not (clock / "energy_performance_preference").exists():  # There `full` is a burst.
        found.append(f"the clock is held to {allowed // 1000} of {full // 1000} MHz")
    return list(dict.fromkeys(found))


class Throttling:
    """A board cools as soon as it stops timing, so a finding stands for a minute."""

    def __init__(self, root: Path = ROOT) -> None:
        self._root, self._cpus = root, allowed_cpus()
        self._looked_at = self._found_at = -math.inf
        self._found = ""

    def recent(self) -> str | None:
        now = time.monotonic()
        if now - self._looked_at >= _LOOK_SECONDS:
            self._looked_at = now
            if found := ", and ".join(reasons(self._cpus, self._root)):
                if now - self._found_at >= _REMEMBERED_SECONDS:
                    log.warning("this board is throttled, so its times are too long: %s", found)
                self._found, self._found_at = found, now
        return self._found if now - self._found_at < _REMEMBERED_SECONDS else None
