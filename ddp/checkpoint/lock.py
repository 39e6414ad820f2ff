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
from ddp_watchdog.system.fence import refuse_if_fenced_off

_HEARTBEAT_S = 1.0
_WATCH_S = 5.0  # a holder on another host counts as dead if its file stays the same for this long


class Lock:
    """The lock on a folder of checkpoints.

    A POSIX lock keeps out other jobs on this host. For jobs on other hosts, the holder rewrites the
    file every second, to show that it is alive.
    """

    _held: ClassVar[set[Path]] = set()  # a process can take a POSIX lock twice

    def __init__(self, folder: Path) -> None:
        self.path = lock_path(folder)
        self.token = uuid.uuid4().hex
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
        refuse_if_fenced_off()
        if holder.get("run") and holder["run"] == self._me["run"]:
            self.path.unlink()  # our own earlier attempt, whose host may be frozen
            holder = {}
        elif holder and holder.get("host") != self._me["host"]:
            self._require_no_heartbeat(holder)
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error means a file system without locks, where the heartbeat must do.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                os.close(self._descriptor)
                raise self._busy(holder) from None
        os.ftruncate(self._descriptor, 0)
        self._write(0)
        self._held.add(self.path)
        self._heartbeat = threading.Thread(
            target=self._keep_rewriting, name="ddp-lock", daemon=True
        )
        self._heartbeat.start()

    def _require_no_heartbeat(self, holder: dict[str, Any]) -> None:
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

    def _keep_rewriting(self) -> None:
        beat = 0
        while not self._released.wait(_HEARTBEAT_S):
            beat += 1
            with ignoring(OSError):
                self._write(beat)

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join(_WATCH_S)
        self._held.discard(self.path)
        with ignoring(OSError):
            if self.path.stat().st_ino == os.fstat(self._descriptor).st_ino:
                self.path.unlink()
        os.close(self._descriptor)


def lock_path(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.lock")


def read_lock(path: Path) -> dict[str, Any]:
    """Return who holds the lock, or an empty dict.

    The holder must not call this: closing any descriptor of the file would drop its POSIX lock.
    """
    with ignoring(OSError, ValueError, TypeError):
        # Listing the folder gets past NFS's cache of names that were missing.
        if path.name in os.listdir(path.parent):
            return dict(json.loads(path.read_text()))
    return {}
