"""The thread that makes a group's blocking calls while backward goes on."""

import queue
import threading
import time
from collections.abc import Callable

from mpi4py import MPI

from ddp.comm.core.group import Group
from ddp_watchdog.journal.writer import Role


def threads_may_call_mpi() -> bool:
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE


def wait_for_background(
    group: Group, wait: Callable[[], object], may_give_up: bool = False
) -> None:
    """Run `wait`, which blocks until a background thread has made its calls on `group`.

    Meanwhile the watchdog and the timeline count that thread's waits as the program's own.
    `may_give_up` says that `wait` has a timeout.
    """
    group.awaited_since = time.monotonic()
    try:
        group.journal.join(wait, may_give_up)
    finally:
        group.awaited_since = None


class Background:
    """Runs jobs in order on a thread. Where MPI does not allow threads, they all run in `join`."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._outstanding = 0
        self._error: BaseException | None = None
        self._postponed: list[Callable[[], None]] = []
        self._threaded = group.size > 1 and threads_may_call_mpi()
        if self._threaded:
            # A daemon, unlike an executor's thread, cannot hold up the exit of a failed rank.
            threading.Thread(target=self._work, name=f"ddp-{group.name}", daemon=True).start()

    def submit(self, job: Callable[[], None]) -> None:
        if self._threaded:
            self._outstanding += 1
            self._jobs.put(job)
        else:
            self._postponed.append(job)

    def join(self) -> None:
        """Wait for every job, and raise the first error."""
        if self._outstanding:
            wait_for_background(self._group, self._drain)
        error, self._error = self._error, None
        if error:
            raise error
        postponed, self._postponed = self._postponed, []
        for job in postponed:
            job()

    def _drain(self) -> None:
        while self._outstanding:
            self._done.get()
            self._outstanding -= 1

    def stop(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            try:
                self._group.journal.thread_log(Role.BACKGROUND)
                if self._error is None:
                    job()
            except BaseException as error:
                self._error = error
            del job  # or the last job's buffers would outlive their model
            self._done.put(None)
