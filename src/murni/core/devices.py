"""The places where arrays live."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from murni.core.types import ArrayType


@dataclass(frozen=True)
class Device:
    """One processor with its own memory."""

    id: int = 0
    platform: str = "cpu"
    device_kind: str = "cpu"
    process_index: int = 0
    host_index: int = 0  # Devices of one machine have the same.

    def __repr__(self) -> str:
        return f"{self.platform.capitalize()}Device(id={self.id})"

    def __str__(self) -> str:
        return f"{self.platform}:{self.id}"


class Platform:
    """The devices of a job, and how data reaches them. This base is the CPU's, whose buffers are NumPy arrays."""

    name = "cpu"
    on_host = True

    def __init__(self, devices: Sequence[Device], process_index: int = 0, process_count: int = 1) -> None:
        self.devices, self.process_index, self.process_count = list(devices), process_index, process_count
        self.local_devices = [device for device in devices if device.process_index == process_index]

    def put(self, data: Any, device: Device) -> Any:
        """A buffer on `device` with the contents of a NumPy array that nobody will change."""
        return data

    def get(self, buffer: Any, type: ArrayType) -> Any:
        return buffer

    def wait(self, buffers: Sequence[Any]) -> None:
        """Return once `buffers` have been computed."""


_find: Callable[[], Platform]
_join: Callable[[], object]


def define_platform(find: Callable[[], Platform], join: Callable[[], object]) -> None:
    """The hook through which the runtime says which devices there are. `find` must give the same each time."""
    global _find, _join
    _find, _join = find, join


def join_processes() -> None:
    """Before anything is sharded: raise if this is one of several processes that cannot reach each other."""
    _join()


def platform() -> Platform:
    return _find()


def devices(backend: str | None = None) -> list[Device]:
    """The devices of all processes."""
    found = platform()
    kind = found.devices[0].platform
    if backend not in (None, found.name, kind, *["gpu"] * (found.name in ("cuda", "rocm"))):
        raise RuntimeError(f"Unknown backend {backend!r}. The platform here is {found.name!r}; see `murni doctor`.")
    return list(found.devices)


def local_devices(process_index: int | None = None, backend: str | None = None) -> list[Device]:
    """The devices of one process, by default this one."""
    index, count = platform().process_index if process_index is None else process_index, platform().process_count
    if not 0 <= index < count:
        raise ValueError(f"There is no process {index}: this job has {count}, numbered from 0.")
    return [device for device in devices(backend) if device.process_index == index]


def device_count(backend: str | None = None) -> int:
    """How many devices all processes have together."""
    return len(devices(backend))


def local_device_count(backend: str | None = None) -> int:
    """How many devices this process has."""
    return len(local_devices(backend=backend))


def process_index(backend: str | None = None) -> int:
    """This process's number in its job, from 0."""
    return platform().process_index


def process_count(backend: str | None = None) -> int:
    """How many processes run this program together."""
    return platform().process_count
