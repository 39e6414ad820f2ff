"""Writes files that a reader never sees half done, and guards against file systems that hang."""

import contextlib
import dataclasses
import json
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.fence import refuse_if_fenced_off

T = TypeVar("T")

_ASIDE = ".ddp-aside"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. Its file takes the place of `path` in one step, after the block."""
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex}{_ASIDE}")
    try:
        yield aside
        refuse_if_fenced_off()
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def remove_unfinished(folder: Path) -> None:
    """Make every `replacing` fail that is under way in that folder."""
    for aside in folder.glob(f".*{_ASIDE}"):
        with ignoring(OSError):
            aside.unlink()


def write_text(path: Path, text: str, shared: bool = False) -> None:
    """Replace `path` in one step. Only its owner can read it, or if `shared`, as the umask says."""
    with replacing(path) as aside:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        descriptor = os.open(aside, flags, 0o666 if shared else 0o600)
        with open(descriptor, "w", encoding="utf-8", errors="replace") as file:
            file.write(text)


def dataclass_text(record: Any) -> str:
    """Encode a plain dataclass as JSON. Ranks use this, since they may not have msgspec."""
    return json.dumps(dataclasses.asdict(record))


def nearest_existing(path: Path) -> Path:
    """Return the path if it exists, or else the folder in which it would be made."""
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


class GuardedIO:
    """Runs file operations under a deadline, since a network file system can hang."""

    def __init__(self) -> None:
        self._idle = threading.Event()
        self._idle.set()

    def attempt(self, action: Callable[[], T], deadline_s: float = 3.0) -> T | None:
        """Run `action` in another thread. None if it fails, hangs, or an earlier one still does."""
        if not self._idle.is_set():
            return None
        results: list[T] = []

        def run() -> None:
            try:
                with ignoring(OSError, ValueError):
                    results.append(action())
            finally:
                self._idle.set()

        self._idle.clear()
        try:
            threading.Thread(target=run, name="ddp-files", daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread once it has begun to exit
            run()
        self._idle.wait(deadline_s)
        return next(iter(results), None)
