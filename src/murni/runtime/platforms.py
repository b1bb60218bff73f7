"""Which devices this process uses."""

import functools
import os
import warnings

from murni.core.devices import Device, Platform, define_platform
from murni.runtime.pjrt import plugins
from murni.runtime.processes import job

_MAX_DEVICES = 1024


def devices_per_process() -> int:
    """MURNI_DEVICES, or else the count that a JAX program asks of XLA, or one."""
    flags = dict(flag.partition("=")[::2] for flag in os.environ.get("XLA_FLAGS", "").split())
    asked = os.environ.get("JAX_NUM_CPU_DEVICES") or flags.get("--xla_force_host_platform_device_count")
    chosen = os.environ.get("MURNI_DEVICES", "").strip() or asked or "1"
    if not (chosen.isdecimal() and 1 <= int(chosen) <= _MAX_DEVICES):
        raise ValueError(f"MURNI_DEVICES is {chosen!r}. Set it to a number from 1 to {_MAX_DEVICES}, or unset it.")
    return int(chosen)


def _cpu() -> Platform:
    if (processes := job()) is None:
        return Platform([Device(number) for number in range(devices_per_process())])
    # The processes are the devices, whatever MURNI_DEVICES says.
    devices = [Device(rank, process_index=rank, host_index=host) for rank, host in enumerate(processes.hosts)]
    return Platform(devices, processes.rank, processes.size)


def _named(name: str) -> Platform:
    if name == "cpu":
        return _cpu()
    if name == "xla-cpu":
        return plugins.open_xla_cpu(devices_per_process(), job())
    if name in plugins.KINDS:
        return plugins.open_accelerator(name, job())
    if os.path.isfile(name):
        return plugins.open_path(name, job())
    raise plugins.Unavailable(
        f"MURNI_PLATFORM is {name!r}, which is neither a platform nor a file. Set it to cpu, "
        f"{', '.join(plugins.KINDS)}, xla-cpu or the path of a PJRT plugin, or unset it."
    )


def asked_for() -> str:
    """MURNI_PLATFORM, or else the CPU if a JAX program asks for that alone, or nothing."""
    return os.environ.get("MURNI_PLATFORM", "").strip() or "cpu" * (os.environ.get("JAX_PLATFORMS") == "cpu")


@functools.cache
def find() -> Platform:
    if name := asked_for():
        return _named(name)
    for name in plugins.KINDS:
        if plugins.has_hardware(name) and plugins.library_of(name):
            try:
                return _named(name)
            except plugins.Unavailable as error:
                if job() is not None:  # The other processes may have started theirs.
                    raise
                warnings.warn(f"Murni is using the CPU. {error}", RuntimeWarning, stacklevel=2)
    return _cpu()


define_platform(find)
