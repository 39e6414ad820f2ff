"""Notices the journal folders that are made on this host, however briefly they last."""

import contextlib
import ctypes
import os
import re

from ddp_watchdog.journal.folder import BASES, name_prefix

_IN_CREATE = 0x100
_OVERFLOW = b"\xff" * 4  # the watch number -1, by which inotify says that it lost events


class Arrivals:
    """Watches for new journal folders with inotify.

    `complete` is false if it may have missed one.
    """

    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        self._events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        watches = [libc.inotify_add_watch(self._events, bytes(base), _IN_CREATE) for base in BASES]
        self.complete = min(watches) >= 0

    def names(self) -> set[str]:
        """Return the names of the folders that have been made since the last call."""
        found = set()
        with contextlib.suppress(OSError):  # raised when no events are left
            while events := os.read(self._events, 1 << 16):
                self.complete &= _OVERFLOW not in events
                found |= set(re.findall(rf"{name_prefix()}[^\0]+", events.decode(errors="replace")))
        return found

    def close(self) -> None:
        if self._events >= 0:
            os.close(self._events)
        self._events = -1
