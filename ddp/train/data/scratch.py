"""Copies of the data in TMPDIR. They have no name, so they vanish however the job ends."""

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from ddp_watchdog.model.errors import UsageError


class Stored(NamedTuple):
    """An array's bytes in a file that can be mapped."""

    file: str
    offset: int
    shape: tuple[int, ...]
    fortran: bool
    dtype: str
    identity: tuple[int, ...] = ()  # the device and inode of a file with no name

    def map(self) -> np.ndarray:
        if not math.prod(self.shape):
            return np.zeros(self.shape, self.dtype)
        order: Any = "F" if self.fortran else "C"
        return np.memmap(
            self.file,
            self.dtype,
            mode="r",
            offset=self.offset,
            shape=tuple(self.shape),
            order=order,
        )

    def in_process(self, pid: int) -> "Stored":
        """Return this array as reached through the open file of process `pid`.

        Raises OSError if this process cannot reach that file.
        """
        if not self.identity:
            return self
        file = self.file.replace("self", str(pid))
        # In another container, the same number is another process.
        if _identity(os.stat(file)) != self.identity or not os.access(file, os.R_OK):
            raise OSError(f"{file} is not this job's")
        return self._replace(file=file)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def stored_in(file: IO[bytes], shape: tuple[int, ...], fortran: bool, dtype: str) -> Stored:
    """Describe the array that begins at the position of an open file."""
    identity: tuple[int, ...] = ()
    if isinstance(file.name, str):
        path = os.path.abspath(file.name)
    else:
        path = f"/proc/self/fd/{file.fileno()}"
        identity = _identity(os.fstat(file.fileno()))
    return Stored(
        path, offset=file.tell(), shape=shape, fortran=fortran, dtype=dtype, identity=identity
    )


class Scratch:
    """Temporary files for arrays. Arrays that have been mapped stay valid after `close`."""

    def __init__(self) -> None:
        self.arrays: dict[str, Stored] = {}
        self._array_files: dict[str, IO[bytes]] = {}
        self._files: list[IO[bytes]] = []

    def new_file(self) -> IO[bytes]:
        self._files.append(tempfile.TemporaryFile(prefix="ddp-data-"))  # noqa: SIM115
        return self._files[-1]

    def append(self, name: str, rows: np.ndarray) -> None:
        """Adds rows to the array of that name."""
        with needing_room():
            if name not in self.arrays:
                file = self._array_files[name] = self.new_file()
                self.arrays[name] = stored_in(
                    file, (0, *rows.shape[1:]), fortran=False, dtype=rows.dtype.str
                )
            self._array_files[name].write(np.ascontiguousarray(rows).data)
            self._array_files[name].flush()
        count, *rest = self.arrays[name].shape
        self.arrays[name] = self.arrays[name]._replace(shape=(count + len(rows), *rest))

    def close(self) -> None:
        for file in self._files:
            with contextlib.suppress(OSError):  # a full disk, which has been reported
                file.close()


@contextlib.contextmanager
def needing_room() -> Iterator[None]:
    """Report a failure to write the copy, such as a full disk, as a UsageError."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # the fault of compressed data, not of the disk
            raise
        raise UsageError(
            f"--data: copying it into {tempfile.gettempdir()} failed: {error.strerror}.\n"
            "Set TMPDIR to a local disk with room for it."
        ) from None
