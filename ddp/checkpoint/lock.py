"""Keeps two jobs out of one folder, on file systems whose locks may not reach other hosts."""

import errno
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any, ClassVar

from ddp_watchdog.launch.settings import RUN_ID
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.log import ignoring

_BEAT_S = 1.0
_WATCH_S = 5.0


class Lock:
    """A POSIX lock settles it on one host. For the others, the holder keeps rewriting the file."""

    _held: ClassVar[set[Path]] = set()  # POSIX locks do not keep a process from itself

    def __init__(self, folder: Path) -> None:
        self.path, self.token = lock_path(folder), uuid.uuid4().hex
        self._me = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "run": os.environ.get(RUN_ID),
            "token": self.token,
        }
        self._released = threading.Event()
        if self.path in self._held:
            raise self._busy(self._me)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        holder = read_lock(self.path)
        if holder.get("run") and holder["run"] == self._me["run"]:
            self.path.unlink()  # our own earlier attempt, whose host may be frozen
            holder = {}
        elif holder and holder.get("host") != self._me["host"]:
            self._require_stillness(holder)
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                os.close(self._descriptor)
                raise self._busy(holder) from None
        os.ftruncate(self._descriptor, 0)
        self._write(0)
        self._held.add(self.path)
        self._beater = threading.Thread(target=self._beat, name="ddp-lock", daemon=True)
        self._beater.start()

    def _require_stillness(self, holder: dict[str, Any]) -> None:
        deadline = time.monotonic() + _WATCH_S
        while time.monotonic() < deadline:
            time.sleep(0.2)
            if (now := read_lock(self.path)) and now != holder:
                raise self._busy(holder)

    def _busy(self, holder: dict[str, Any]) -> UsageError:
        who = f" (pid {holder.get('pid')} on host {holder.get('host')})" if holder else ""
        return UsageError(
            f"A live job{who} is using {self.path.parent}.\n"
            "Wait for it or end it, or choose another --run-dir or DDP_RUN_DIR."
        )

    def _write(self, beat: int) -> None:
        # In place, and flushed: NFS shows that to whoever opens the file next.
        os.pwrite(self._descriptor, json.dumps(self._me | {"beat": beat}).encode(), 0)
        os.fsync(self._descriptor)

    def _beat(self) -> None:
        beat = 0
        while not self._released.wait(_BEAT_S):
            beat += 1
            with ignoring(OSError):
                self._write(beat)

    def release(self) -> None:
        self._released.set()
        self._beater.join(_WATCH_S)
        self._held.discard(self.path)
        with ignoring(OSError):
            if self.path.stat().st_ino == os.fstat(self._descriptor).st_ino:
                self.path.unlink()
        os.close(self._descriptor)


def lock_path(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.lock")


def read_lock(path: Path) -> dict[str, Any]:
    """Never for the holder: closing any descriptor of the file would drop its lock."""
    with ignoring(OSError, ValueError, TypeError):
        if path.name in os.listdir(path.parent):  # NFS remembers that a name was missing
            return dict(json.loads(path.read_text()))
    return {}
