"""The devices of a PJRT client, and the arrays on them."""

import atexit
import os
import sys
import traceback
from types import ModuleType
from typing import Any

from murni.core.array import NumpyArray
from murni.core.devices import Device, Platform
from murni.core.types import ArrayType
from murni.runtime.pjrt.failures import Call, Ledger


class Buffer:
    """One device's part of an array of the client's. The parts stay together until one is needed alone."""

    __slots__ = ("array", "call", "devices", "place")

    def __init__(self, array: Any, devices: tuple[Any, ...], place: int, call: Call | None) -> None:
        self.array, self.devices, self.place = array, devices, place
        self.call = call  # The run whose failure would make the contents meaningless.


class PjrtPlatform(Platform):
    """`api` is the module `client`, and `client` one that it opened."""

    on_host = False

    def __init__(self, name: str, api: ModuleType, client: Any, job: Any) -> None:
        kind = "cpu" if name == "xla-cpu" else "gpu" if name in ("cuda", "rocm") else name
        hosts = [0] if job is None else job.hosts
        self.handles = {
            Device(number, kind, own.device_kind, own.process_index, hosts[own.process_index]): own
            for number, own in enumerate(client.devices)
        }
        super().__init__([*self.handles], *(() if job is None else (job.rank, job.size)))
        self.name, self.api, self.client, self.ledger = name, api, client, Ledger()
        self.process = os.getpid()
        atexit.register(self._report_at_exit)

    def alone(self, buffer: Buffer) -> Any:
        """The client's array of just this part."""
        return buffer.array if len(buffer.devices) == 1 else self.api.parts(buffer.array)[buffer.place]

    def put(self, data: NumpyArray, device: Device) -> Buffer:
        handle = self.handles[device]
        return Buffer(self.api.to_device(data, handle), (handle,), 0, None)

    def get(self, buffer: Buffer, type: ArrayType) -> NumpyArray:
        self.ledger.raise_first(buffer.call)
        return self.api.to_host(self.alone(buffer)).view(type.dtype)

    def wait(self, buffer: Buffer) -> None:
        ledger = self.ledger
        if ledger.pending or ledger.has_failed:
            ledger.raise_first(buffer.call)
        buffer.array.block_until_ready()

    def _report_at_exit(self) -> None:
        """A failure whose results nobody read still fails the process."""
        if os.getpid() != self.process:
            return
        try:
            self.ledger.raise_first()
        except Exception as error:
            print("A jitted function failed, and its results were never read:", file=sys.stderr)
            traceback.print_exception(type(error), error, None)
            sys.stdout.flush()
            os._exit(1)
