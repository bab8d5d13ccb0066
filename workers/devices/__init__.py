"""The registry of devices: what a board does for each back end. `base.BoardDevice` says what one must answer."""

from __future__ import annotations

import pkgutil

from ragtune.errors import InputError
from workers.devices.base import BoardDevice
from workers.measuring.messages import Task
from workers.options import Options

DEVICES = {
    "cpu": "workers.devices.cpu:Cpu",
    "cuda": "workers.devices.gpu:Cuda",
    "opencl": "workers.devices.gpu:OpenCl",
    "fpga": "workers.devices.fpga:Fpga",
}
_EMULATED = {"cpu": "workers.devices.emulated:EmulatedCpu", "cuda": "workers.devices.gpu:InterpretedCuda"}


def get_device(name: str, emulated: bool = False) -> BoardDevice:
    """`name` is a back end's, such as `cuda`, or that of one of its devices, such as `cuda:1`."""
    backend, colon, _ = name.partition(":")
    if backend in DEVICES:
        device: BoardDevice = pkgutil.resolve_name((DEVICES | _EMULATED if emulated else DEVICES)[backend])(name)
        if device.has_variants or not colon:
            return device
    raise InputError(f"there is no back end {name!r}: the choices are {', '.join(DEVICES)}")


def device_of(task: Task) -> BoardDevice:
    return get_device(task.runs_on, task.target.is_emulated)


def device_asked_for(options: Options) -> BoardDevice:
    """Raises InputError for an option that its back end does not take."""
    taken = get_device(options.backend).options
    for option in options.for_the_device():
        if option not in taken:
            takers = " or ".join(name for name in DEVICES if option in get_device(name).options)
            raise InputError(f"{option} is for the {takers} back end, not for {options.backend}")
    return get_device(options.device, emulated=options.emulate is not None)
