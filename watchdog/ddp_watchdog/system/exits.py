"""When and how processes that are not our children exit."""

import fcntl
import itertools
import os
import select
import struct
import weakref
from pathlib import Path

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.processes import Process

_WITHOUT_PIDFD_S = 0.15
_HIGH_DESCRIPTOR = 900
# Linux 6.15 keeps a process's wait status for those who hold a pidfd.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_PIDFD_INFO = struct.Struct("=Q52xi")


def hold_exit_pipe(path: Path) -> int:
    """A named pipe that closes as this process exits, before its launcher can know of that.

    The launcher sees its own pipes close, and may kill the other ranks so fast that one of them is
    gone first. The kernel releases the highest descriptor first, so this takes a high one.
    """
    os.mkfifo(path, 0o600)
    with open(path, "r+b", buffering=0) as pipe:
        return fcntl.fcntl(pipe, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)


class Exits:
    """epoll queues exits as they happen, so their order is known however late we ask."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._descriptors: dict[Process, int | None] = {}
        self._followed: dict[int, Process] = {}  # by pidfd, and by exit pipe
        self._order: list[Process] = []
        self._statuses: dict[Process, int] = {}

    def follow(self, process: Process, exit_pipe: Path) -> None:
        if process not in self._descriptors:
            self._descriptors[process] = None
            with ignoring(OSError):  # the kernel may have no pidfd
                descriptor = self._descriptors[process] = process.open_pidfd()
                self._register(descriptor, process)
                if exit_pipe.exists():
                    self._register(os.open(exit_pipe, os.O_RDONLY | os.O_NONBLOCK), process)

    def _register(self, descriptor: int, process: Process) -> None:
        self._followed[descriptor] = process
        weakref.finalize(self, os.close, descriptor)
        self._epoll.register(descriptor, select.EPOLLIN | select.EPOLLONESHOT)

    def wait(self, timeout_s: float) -> None:
        """Return early if one exits."""
        if None in self._descriptors.values():
            timeout_s = min(timeout_s, _WITHOUT_PIDFD_S)
        self._note(self._epoll.poll(timeout_s))

    def _note(self, events: list[tuple[int, int]]) -> None:
        for descriptor, _ in events:
            self._order.append(self._followed[descriptor])
            self.status(self._followed[descriptor])

    def first(self) -> Process | None:
        self._note(self._epoll.poll(0))
        return next(iter(self._order), None)

    def before(self, process: Process) -> list[Process]:
        self._note(self._epoll.poll(0))
        return list(itertools.takewhile(lambda other: other != process, self._order))

    def status(self, process: Process) -> int | None:
        """The wait status of one that is dead. An older kernel shows it only for a moment."""
        status = self._statuses.get(process, process.status_if_unreaped())
        if status is None and (descriptor := self._descriptors.get(process)):
            with ignoring(OSError):
                asked = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
                known, code = _PIDFD_INFO.unpack(fcntl.ioctl(descriptor, _PIDFD_GET_INFO, asked))
                status = code if known & _PIDFD_INFO_EXIT else None
        if status is not None:
            self._statuses[process] = status
        return status
