"""The places where arrays live."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Device:
    """One processor with its own memory."""

    id: int = 0
    platform: str = "cpu"
    device_kind: str = "cpu"
    process_index: int = 0

    def __repr__(self) -> str:
        return f"{self.platform.capitalize()}Device(id={self.id})"

    def __str__(self) -> str:
        return f"{self.platform}:{self.id}"


CPU = Device()


def devices(backend: str | None = None) -> list[Device]:
    """The devices of `backend`, by default those that new arrays are made on."""
    if backend not in (None, CPU.platform):
        raise RuntimeError(f"Unknown backend {backend!r}. The only platform here is {CPU.platform!r}.")
    return [CPU]


def check_placement(*placements: Any) -> None:
    """Refuse a `device=` or `out_sharding=` argument that asks for anything but the CPU."""
    for placement in placements:
        if placement is not None and placement != CPU and getattr(placement, "device_set", None) != {CPU}:
            raise ValueError(f"An array cannot be placed on {placement!r}. Pass {CPU!r} or None.")
