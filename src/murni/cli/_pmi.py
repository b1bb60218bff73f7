"""The launcher's side of PMI 1, through which the processes of MPICH and its kin find each other as MPI starts.

A request is a line of `name=value` words on a socket that the process inherited. Flux's RFC 13 specifies them.
"""

import contextlib
import socket
import uuid
from collections.abc import Sequence

_FIXED_REPLIES = {
    "init": "response_to_init rc=0 pmi_version=1 pmi_subversion=1",
    "get_maxes": "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024",
    "get_appnum": "appnum rc=0 appnum=0",
}


class Ended(Exception):
    """The job is over. It holds the exit status, and what to tell the user."""

    def __init__(self, status: int, message: str = "") -> None:
        self.status, self.message = status, message


class Server:
    """`links` has a socket to each process. All are on this machine."""

    def __init__(self, links: Sequence[socket.socket]) -> None:
        self.links, self.unread = links, [b""] * len(links)
        self.values = {"PMI_process_mapping": f"(vector,(0,1,{len(links)}))"}
        self.name = f"murni_{uuid.uuid4().hex}"  # MPICH names the job's shared memory after it.
        self.waiting = 0
        self.finalized: set[int] = set()

    def receive(self, rank: int, data: bytes) -> None:
        *lines, self.unread[rank] = (self.unread[rank] + data).split(b"\n")
        for line in lines:
            words, _, value = line.decode("latin-1").partition(" value=")  # A value comes last, and may have spaces.
            self._answer(rank, dict(word.partition("=")[::2] for word in words.split()), value)

    def _answer(self, rank: int, request: dict[str, str], value: str) -> None:
        match request.get("cmd"):
            case command if command in _FIXED_REPLIES:
                self._send(rank, _FIXED_REPLIES[command])
            case "get_my_kvsname":
                self._send(rank, f"my_kvsname rc=0 kvsname={self.name}")
            case "get_universe_size":
                self._send(rank, f"universe_size rc=0 size={len(self.links)}")
            case "put":
                self.values[request["key"]] = value
                self._send(rank, "put_result rc=0")
            case "get" if request["key"] in self.values:
                self._send(rank, f"get_result rc=0 value={self.values[request['key']]}")
            case "get":
                self._send(rank, "get_result rc=-1 msg=no_such_key")
            case "barrier_in":
                self.waiting = (self.waiting + 1) % len(self.links)
                for other in () if self.waiting else range(len(self.links)):
                    self._send(other, "barrier_out rc=0")
            case "finalize":
                self.finalized.add(rank)
                self._send(rank, "finalize_ack rc=0")
            case "abort":
                raise Ended(int(request.get("exitcode", 1)) % 256 or 1)
            case _:
                wanted = request.get("cmd") or request.get("mcmd")
                raise Ended(1, f"process {rank} asked its launcher for {wanted!r}. For that, use mpiexec.")

    def _send(self, rank: int, reply: str) -> None:
        with contextlib.suppress(OSError):  # It has ended, and its exit status will say why.
            self.links[rank].sendall(f"cmd={reply}\n".encode("latin-1"))
