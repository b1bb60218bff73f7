"""Which devices this process uses."""

import dataclasses
import functools
import os
import warnings
from typing import Any

from murni.core.devices import Device, Platform, define_platform
from murni.core.errors import ProcessError
from murni.runtime.distributed import joining, launchers
from murni.runtime.distributed.processes import Job
from murni.runtime.pjrt import plugins

_MAX_DEVICES = 1024


@dataclasses.dataclass
class Request:
    """What a JAX program has asked for in its own code. It takes the place of JAX's environment variables."""

    cpu_only: bool = False
    cpu_devices: int | None = None


requested = Request()


def devices_per_process() -> int:
    """MURNI_DEVICES, or else the count that a JAX program asks of XLA, or one."""
    flags = dict(flag.partition("=")[::2] for flag in os.environ.get("XLA_FLAGS", "").split())
    asked = os.environ.get("JAX_NUM_CPU_DEVICES") or flags.get("--xla_force_host_platform_device_count")
    chosen = os.environ.get("MURNI_DEVICES", "").strip() or str(requested.cpu_devices or asked or 1)
    if not (chosen.isdecimal() and 1 <= int(chosen) <= _MAX_DEVICES):
        raise ValueError(f"MURNI_DEVICES is {chosen!r}. Set it to a number from 1 to {_MAX_DEVICES}, or unset it.")
    return int(chosen)


def _job() -> Job | None:
    """A Slurm task that MPI cannot join has devices of its own. It hears why only if it makes a mesh of them."""
    try:
        return joining.job()
    except ProcessError:
        if (launch := launchers.current()) and launch.by_srun:
            return None
        raise


class _Cpu(Platform):
    """It finds its devices when they are first asked for, since in a job that waits for the other processes."""

    def __init__(self) -> None:
        if launchers.current() is None:
            self._find_devices()

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and "local_devices" not in vars(self):
            self._find_devices()
        return super().__getattribute__(name)

    def _find_devices(self) -> None:
        if (processes := _job()) is None:
            return super().__init__([Device(number) for number in range(devices_per_process())])
        # The processes are the devices, whatever MURNI_DEVICES says.
        devices = [Device(rank, process_index=rank, host_index=host) for rank, host in enumerate(processes.hosts)]
        return super().__init__(devices, processes.rank, processes.size)


def _named(name: str) -> Platform:
    if name == "cpu":
        return _Cpu()
    if name == "xla-cpu":
        return plugins.open_xla_cpu(devices_per_process(), _job())
    if name in plugins.KINDS:
        return plugins.open_accelerator(name, _job())
    if os.path.isfile(name):
        return plugins.open_path(name, _job())
    raise plugins.Unavailable(
        f"MURNI_PLATFORM is {name!r}, which is neither a platform nor a file. Set it to cpu, "
        f"{', '.join(plugins.KINDS)}, xla-cpu or the path of a PJRT plugin, or unset it."
    )


def asked_for() -> str:
    """MURNI_PLATFORM, or else the CPU if a JAX program asks for that alone, or nothing."""
    cpu_only = requested.cpu_only or os.environ.get("JAX_PLATFORMS") == "cpu"
    return os.environ.get("MURNI_PLATFORM", "").strip() or ("cpu" if cpu_only else "")


@functools.cache
def find() -> Platform:
    if name := asked_for():
        return _named(name)
    for name in plugins.KINDS:
        if plugins.has_hardware(name) and plugins.library_of(name):
            try:
                return _named(name)
            except plugins.Unavailable as error:
                if _job() is not None:  # The other processes may have started theirs.
                    raise
                warnings.warn(f"Murni is using the CPU. {error}", RuntimeWarning, stacklevel=2)
    return _Cpu()


define_platform(find, joining.job)
