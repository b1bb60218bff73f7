"""Replacing a file so that a crash at any moment leaves either the old one or the new one.

The lock is on the temporary file itself, where filelock would leave a file of its own beside every checkpoint.
"""

import contextlib
import errno
import os
import stat
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self

try:
    import fcntl
except ImportError:  # Windows, where checkpoints can still be loaded.
    fcntl = None  # type: ignore[assignment]

_WRITE_FAILURES = (errno.EIO, errno.ENOSPC, errno.EDQUOT)
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_running: list["Replacement"] = []  # In the order of their starts. A signal handler could not take a lock round it.


def sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the data in the drive's cache.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:  # File systems that cannot open or sync a folder say so with many different numbers.
        if error.errno in _WRITE_FAILURES:
            raise


def make_folder(folder: Path) -> None:
    for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        missing.mkdir(exist_ok=True)
        sync_folder(missing.parent)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def _exclusive(path: Path, mode: int) -> Iterator[tuple[int, Path]]:
    """A descriptor of a file that no other writer holds, and its name, which is `path` wherever files can be locked."""
    is_shared = True
    while True:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, mode)
        try:
            try:
                if is_shared:
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError as error:  # Some network file systems have no locks.
                if error.errno is None:  # A signal handler has raised it.
                    raise
                path.unlink(missing_ok=True)
                path, is_shared = path.with_name(f"{path.name}.{uuid.uuid4().hex}"), False
                continue
            if _is_at(descriptor, path):  # Or else the writer that held the lock before has renamed or removed it.
                yield descriptor, path
                return
        finally:
            os.close(descriptor)


class Replacement:
    """One save to a path, from its start to its end. It never replaces what a save that started later has written."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self._target, self._thread = os.fspath(path), Path(os.path.realpath(path)), threading.get_ident()
        self._held: tuple[int, Path] | None = None
        self._is_superseded = False
        self.is_collective = False

    def __enter__(self) -> Self:
        _running.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _running.remove(self)

    def _earlier(self) -> list["Replacement"]:
        running = _running.copy()
        return running[: running.index(self)]

    def interrupted(self) -> list["Replacement"]:
        """The saves that cannot go on until this one ends, because a signal handler runs it on top of them."""
        return [other for other in self._earlier() if other._thread == self._thread]

    @property
    def temporary(self) -> Path:
        """Where the file is being written."""
        assert self._held is not None
        return self._held[1]

    def _discard(self) -> None:
        if self._held and _is_at(*self._held):
            self.temporary.unlink()

    @contextlib.contextmanager
    def file(self) -> Iterator[BinaryIO]:
        """A file that takes the place of the path, durably, if the block ends without an error.

        The temporary file has the same name each time, so what a killed writer left is reused by the next.
        """
        target = self._target
        if fcntl is None:
            raise OSError(errno.ENOSYS, "a safe save needs POSIX file locks. On Windows, use WSL")
        if target.exists() and not target.is_file():
            raise OSError(f"{self.path} is a folder or a device. Give the path of a file.")
        make_folder(target.parent)
        mode = stat.S_IMODE(target.stat().st_mode) | stat.S_IWUSR if target.exists() else None
        rivals = [other for other in self.interrupted() if other._target == target]
        name = f".{target.name}{'.nested' * len(rivals)}.partial"  # Waiting for a rival's lock would never end.
        with _exclusive(target.with_name(name), mode or 0o666) as (descriptor, temporary):
            try:
                self._held = descriptor, temporary
                os.ftruncate(descriptor, 0)
                if mode:
                    with contextlib.suppress(OSError):  # FAT and some network file systems have no modes.
                        os.fchmod(descriptor, mode)
                with open(descriptor, "wb", closefd=False) as file:
                    yield file
                sync(descriptor)
                self._commit(rivals)
            finally:
                self._discard()
                self._held = None
        sync_folder(target.parent)

    def _commit(self, rivals: list["Replacement"]) -> None:
        try:
            if not self._is_superseded:
                os.replace(self.temporary, self._target)
        except FileNotFoundError:
            if not self._is_superseded:
                raise
        for other in self._earlier():
            if other._target == self._target:
                other._is_superseded = True
        for rival in rivals:  # One may have been stopped between its test above and its rename.
            rival._discard()
