"""When and how processes that are not our children exit."""

import fcntl
import os
import select
import struct
import weakref

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.processes import Process

_WITHOUT_PIDFD_S = 0.15
# Linux 6.15 keeps a process's wait status for those who hold a pidfd.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_PIDFD_INFO = struct.Struct("=Q52xi")


class Exits:
    """epoll queues exits as they happen, so their order is known however late we ask."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._descriptors: dict[Process, int | None] = {}
        self._order: list[Process] = []
        self._statuses: dict[Process, int] = {}

    def follow(self, process: Process) -> bool:
        """Returns whether it is new."""
        if new := process not in self._descriptors:
            self._descriptors[process] = None
            with ignoring(OSError):  # the kernel may have no pidfd
                descriptor = self._descriptors[process] = process.open_pidfd()
                weakref.finalize(self, os.close, descriptor)
                self._epoll.register(descriptor, select.EPOLLIN | select.EPOLLONESHOT)
        return new

    def wait(self, timeout_s: float) -> None:
        """Return early if one exits."""
        if None in self._descriptors.values():
            timeout_s = min(timeout_s, _WITHOUT_PIDFD_S)
        self._note(self._epoll.poll(timeout_s))

    def _note(self, events: list[tuple[int, int]]) -> None:
        processes = {descriptor: process for process, descriptor in self._descriptors.items()}
        for descriptor, _ in events:
            self._order.append(processes[descriptor])
            self.status(processes[descriptor])

    def first(self) -> Process | None:
        self._note(self._epoll.poll(0))
        return next(iter(self._order), None)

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
