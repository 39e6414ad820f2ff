"""Gives each attempt the job's standard input from its beginning."""

import os
import select
import stat
import subprocess
import threading
from typing import IO

from ddp_watchdog.model.log import ignoring

MOST_KEPT_BYTES = 64 << 20
_CHUNK_BYTES = 64 << 10


class JobInput:
    """Replays standard input. A file is read again, and a pipe's data is kept, up to a limit."""

    def __init__(self, may_restart: bool, descriptor: int = 0) -> None:
        self._descriptor = descriptor
        mode = stat.S_IFCHR
        with ignoring(OSError):
            mode = os.fstat(descriptor).st_mode
        # A terminal has no beginning to go back to, and /dev/null needs none.
        self.repeats = may_restart and not stat.S_ISCHR(mode)
        self._file_start = os.lseek(descriptor, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None
        self._kept = bytearray()
        self._reading = threading.Lock()
        self._copier: subprocess.Popen[bytes] | None = None
        self.is_lost = False  # too much came to keep, so no later attempt can have it all

    def feed(self, launcher: "subprocess.Popen[bytes]") -> None:
        """Start to pass the input to a new attempt, unless its launcher has inherited ours."""
        if launcher.stdin and self.repeats:
            threading.Thread(target=self._write, args=[launcher.stdin], daemon=True).start()
        elif launcher.stdin:
            # In a session of its own, it is not stopped for reading a terminal in the background.
            with ignoring(OSError), launcher.stdin as pipe:
                self._copier = subprocess.Popen(
                    ["cat"], stdin=self._descriptor, stdout=pipe, start_new_session=True
                )

    def stop(self) -> None:
        """Stop copying when an attempt has ended, so that later typing goes to the next one."""
        if self._copier:
            self._copier.kill()

    def _write(self, pipe: IO[bytes]) -> None:
        place = 0
        with ignoring(OSError), pipe:
            while chunk := self._chunk_at(place):
                pipe.write(chunk)
                pipe.flush()
                place += len(chunk)

    def _chunk_at(self, place: int) -> bytes:
        if self._file_start is not None:
            return os.pread(self._descriptor, _CHUNK_BYTES, self._file_start + place)
        # An earlier attempt's thread may hold the lock for as long as the pipe is silent.
        if place >= len(self._kept):
            with self._reading:
                if place >= len(self._kept):
                    return self._read_more()
        return bytes(self._kept[place : place + _CHUNK_BYTES])

    def _read_more(self) -> bytes:
        select.select([self._descriptor], [], [])  # whoever made it may have set it not to block
        chunk = os.read(self._descriptor, _CHUNK_BYTES)
        self.is_lost = self.is_lost or len(self._kept) + len(chunk) > MOST_KEPT_BYTES
        if not self.is_lost:
            self._kept += chunk
        return chunk
