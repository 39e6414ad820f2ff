"""The folder through which the hosts of one job talk while it runs.

It may be on a network file system, which can hang, and can hide a new file for a minute.
"""

import os
import shutil
import uuid
from pathlib import Path
from typing import TypeVar

import psutil

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.fence import refuse_if_fenced_off
from ddp_watchdog.system.files import GuardedIO, write_text
from ddp_watchdog.system.records import decode, encode

T = TypeVar("T")

_CACHING_FILE_SYSTEMS = ("nfs", "fuse", "cifs", "smb", "9p", "virtiofs", "afs", "beegfs")
_LONGEST_CACHING_S = 65.0


class JobFolder:
    """The `Mailbox` on a shared file system: a folder for each topic, a file for each record."""

    def __init__(self, path: Path, shared: bool = False) -> None:
        self.path, self._shared = path, shared
        self._attempt = GuardedIO().attempt

    @property
    def lag_s(self) -> float:
        """How long another host's file may stay unseen, to judge by the kind of file system."""

        def kind() -> str:
            place = self.path.resolve()
            mounts = [m for m in psutil.disk_partitions(True) if place.is_relative_to(m.mountpoint)]
            return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype

        caches = (self._attempt(kind) or "").startswith(_CACHING_FILE_SYSTEMS)
        return _LONGEST_CACHING_S if caches else 0.0

    def write(self, topic: str, name: str, record: object) -> bool:
        def write() -> bool:
            write_text(self._made(topic) / name, encode(record), self._shared)
            return True

        return bool(self._attempt(write))

    def claim(self, topic: str, name: str, record: object = None) -> bool | None:
        def claim() -> bool:
            path = self._made(topic) / name
            aside = path.with_name(f".{uuid.uuid4().hex}")
            write_text(aside, encode(record), self._shared)
            try:
                os.link(aside, path)
            except FileExistsError:
                return aside.stat().st_nlink == 2  # NFS can succeed and yet report failure
            except OSError:  # a file system without links
                if path.exists():
                    return False
                aside.rename(path)
            finally:
                aside.unlink(missing_ok=True)
            return True

        return self._attempt(claim)

    def names(self, topic: str) -> list[str]:
        # NFS remembers that a name was missing, but lists a folder afresh.
        names = self._attempt(lambda: os.listdir(self.path / topic)) or []
        return sorted(name for name in names if not name.startswith("."))

    def read(self, topic: str, name: str, kind: type[T]) -> T | None:
        return self._attempt(lambda: decode((self.path / topic / name).read_text(), kind))

    def delete(self, topic: str, name: str) -> None:
        self._attempt((self.path / topic / name).unlink)

    def remove(self) -> None:
        def remove() -> None:
            # In one step, so that a host that writes late finds all of it or none.
            with ignoring(FileNotFoundError):
                aside = self.path.rename(self.path.with_name(f".{uuid.uuid4().hex}"))
                shutil.rmtree(aside, ignore_errors=True)
            self.path.parent.rmdir()

        self._attempt(remove)

    def _made(self, topic: str) -> Path:
        refuse_if_fenced_off()
        # What is read here can end the job, so nobody else may write to it.
        mode = 0o755 if self._shared else 0o700
        self.path.mkdir(mode, parents=True, exist_ok=True)
        (self.path / topic).mkdir(mode, exist_ok=True)
        return self.path / topic
