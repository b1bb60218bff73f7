"""Replacing a file so that a crash at any moment leaves either the old one or the new one."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

try:
    import fcntl
except ImportError:  # Windows, where checkpoints can still be loaded.
    fcntl = None  # type: ignore[assignment]


def sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the data in the drive's cache.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def _make_folder(folder: Path) -> None:
    for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        missing.mkdir(exist_ok=True)
        _sync_folder(missing.parent)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[int]:
    """A descriptor of the file now at `path`, which no other writer holds."""
    while True:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            try:  # The writer that held the lock before has renamed or removed the file.
                current = os.path.samestat(os.fstat(descriptor), os.stat(path))
            except FileNotFoundError:
                current = False
            if current:
                yield descriptor
                return
        finally:
            os.close(descriptor)


def partial_path(path: str | os.PathLike[str]) -> Path:
    """Where the file that will replace `path` is written."""
    target = Path(os.path.realpath(path))
    return target.with_name(f".{target.name}.partial")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, durably, if the block ends without an error.

    The temporary file always has the same name, so what a killed writer left is reused by the next.
    """
    if fcntl is None:
        raise OSError(errno.ENOSYS, "a safe save needs POSIX file locks. On Windows, use WSL")
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"{os.fspath(path)} is a folder or a device. Give the path of a file.")
    _make_folder(target.parent)
    temporary = partial_path(target)
    with _locked(temporary) as descriptor:
        try:
            os.ftruncate(descriptor, 0)
            if target.exists():
                os.fchmod(descriptor, stat.S_IMODE(target.stat().st_mode) | stat.S_IWUSR)
            with open(descriptor, "wb", closefd=False) as file:
                yield file
            sync(descriptor)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
        os.replace(temporary, target)
    _sync_folder(target.parent)
