"""Follows the calls that have returned but are not done.

A rank may wait for such a call where no hook sees it: in C++, or in `loss.item()`. So a thread
polls the calls, and journals the unfinished ones as a failed poll.
"""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from ddp_watchdog.journal.writer import ENTRY_PEER, ENTRY_SEQ, Entry, Journal, Role, ThreadLog
from ddp_watchdog.model.evidence import ANY
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.rank.watchdog import Watchdog
from ddp_watchdog.recorders.torch_distributed import gpu
from ddp_watchdog.recorders.torch_distributed.gpu_calls import Check, GpuCall
from ddp_watchdog.recorders.torch_distributed.groups import Group
from ddp_watchdog.system.main_thread import main_frame

_LOOK_EVERY_S = 0.25
# A rank that ends this soon after it has learnt of NCCL's failure is taken to end because of it.
_FAILURE_LASTS_S = 5.0
# A main thread whose innermost frame is in one of these is taken to be waiting for Gloo, in C++.
_WAITS_FOR_CALLS = tuple(
    os.path.join(os.path.dirname(torch.__file__), place)
    for place in ("distributed/", "autograd/", "futures/", "nn/parallel/", "_ops.py")
)
_wait = dist.Work.wait  # the original, taken before we wrap it


class Pending:
    """One call, from its issue to its end."""

    __slots__ = (
        "_caller",
        "_number",
        "_thread_log",
        "entry",
        "group",
        "has_begun",
        "is_collective",
        "on_gpu",
        "receives",
        "waited",
    )

    def __init__(
        self,
        entry: Entry,
        group: Group,
        receives: bool,
        thread_log: ThreadLog,
        caller: FrameType | None,
    ) -> None:
        self.entry = entry
        self.group = group
        self.receives = receives
        self.is_collective = entry[ENTRY_PEER] == ANY and not receives
        self._thread_log = thread_log
        self._caller = caller
        self._number = 0
        self.on_gpu = group.gpu and GpuCall(group.gpu)
        self.has_begun = not self.on_gpu  # on a GPU, as of the latest look
        self.waited = False  # a thread is inside the call, and its record is open

    @property
    def is_passed(self) -> bool:
        """Whether it is a collective, and it or a later one of its group is known to be done."""
        return self.is_collective and self.group.channel.completed >= self.entry[ENTRY_SEQ]

    @property
    def is_under_way(self) -> bool:
        """Whether it has left the program's hands. A call in a batch does so when that ends."""
        return self.waited or not self.on_gpu or self.on_gpu.is_launched

    def open(self, either: bool) -> None:
        """Begin the call's record. `either` means that a timeout may also end the wait."""
        caller = self._caller
        self._caller = None  # a frame would keep the program's tensors alive
        if not self._thread_log.open:
            if either:
                self._thread_log.wait_for_any()
            self._number = self._thread_log.begin(*self.entry, caller)
            self.waited = True

    def reopen(
        self, thread_log: ThreadLog, caller: Callable[[], FrameType | None], either: bool
    ) -> None:
        """Journal a wait for the call. Its record is reused if it is this thread's latest."""
        if thread_log.open:
            return
        if either:
            thread_log.wait_for_any()
        # A blocking call is an issue and a wait, but one record.
        if thread_log is self._thread_log and thread_log.resume(self._number):
            self.waited = True
        else:
            self._thread_log = thread_log
            self._caller = caller()
            self.open(either)

    def open_beside(self, thread_log: ThreadLog, caller: FrameType | None) -> None:
        """Journal a wait for the call, as one of several that the thread now waits for."""
        self._thread_log = thread_log
        thread_log.begin(*self.entry, caller)
        self.waited = True

    def close(self) -> None:
        if self.waited:
            self.waited = False
            self._thread_log.end()


class PendingCalls:
    """The unfinished calls of one rank.

    Any thread may use it without a lock, since each change is one operation on a dictionary.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._by_work: weakref.WeakKeyDictionary[dist.Work, Pending] = weakref.WeakKeyDictionary()
        # The calls in the order of issue, each with a check for whether it is done. A call with no
        # check ends only when the program waits for it.
        self._followed: dict[Pending, Check | None] = {}
        # Calls that have ended, and still hold their works. To free a work destroys its events,
        # which blocks during a hang: see `gpu.Mark`. So the polling thread does that only while
        # no call is left on the GPU.
        self._ended: list[Pending] = []
        self._local = threading.local()
        self._failed_at: float | None = None  # when NCCL was last seen to have failed
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="ddp-calls", daemon=True)
        self._role = Role.OTHER
        self._knows_gpu = False

    def start(self) -> None:
        self._thread.start()

    def expect(self, call: Pending) -> None:
        """Note a call before it is issued, since it may wait for the GPU before it returns."""
        if call.on_gpu:
            self._ended.clear()
            self._followed[call] = call.on_gpu.has_ended

    def add(self, call: Pending, work: dist.Work | None, ends_by_itself: bool) -> None:
        """Start to follow a call that has just been issued.

        `ends_by_itself` is false for Gloo's messages and reduce-scatters, which report that they
        are done only after a wait.
        """
        if call.on_gpu:
            call.on_gpu.note_launch(work)
            if call.on_gpu.holds_tensors:
                self._reap_oldest()
        elif work is None:
            self.finish(call)
        else:
            # We recognise the call by this Python object. torch returns the same one to the caller
            # only as long as we keep it alive.
            self._by_work[work] = call
            self._local.work = work
            if self._followed:
                self._reap_oldest()
            if call.is_collective:
                self._followed[call] = functools.partial(_is_done, work) if ends_by_itself else None

    def of(self, work: dist.Work) -> Pending | None:
        """Return the call behind a work at its first wait, and None at any later one."""
        self._local.work = None
        return self._by_work.pop(work, None)

    def finish(self, call: Pending) -> None:
        self._followed.pop(call, None)
        if call.is_collective:
            call.group.channel.complete(call.entry[ENTRY_SEQ])
        elif call.receives:
            self._journal.note_received(call.entry[ENTRY_PEER])

    def fail(self, call: Pending, issued: bool = True) -> None:
        """Stop following a call that raised, and stop trusting its group's later numbers.

        If it was not `issued`, the backend refused it, so its own number is not trusted either.
        """
        self._followed.pop(call, None)
        if call.is_collective:
            seq = call.entry[ENTRY_SEQ]
            call.group.channel.trust_until(seq if issued else seq - 1)

    def drop_failed(self) -> None:
        """Stop following the calls that NCCL has given up, now that the program knows of it."""
        for call in [] if gpu.is_any_capturing() else list(self._followed):
            if call.on_gpu and not self._reap(call) and call.on_gpu.failure:
                self.fail(call)

    def _reap_oldest(self) -> None:
        """Drop the oldest finished calls now, since each work keeps its tensors alive."""
        for call in list(self._followed):
            if call.on_gpu and (gpu.is_any_capturing() or not call.on_gpu.holds_tensors):
                continue
            if not self._reap(call):
                break

    def _reap(self, call: Pending) -> bool:
        """Finish the call if it is done, and return whether it has ended."""
        test = self._followed.get(call)
        try:
            done = test() if test else call.is_passed
        except Exception:  # the program gets that error from its own wait
            self.fail(call)
            return True
        if call.on_gpu and call.on_gpu.failure:
            self._failed_at = time.monotonic()
            self._journal.note_library_failure(call.on_gpu.failure)
        elif call.on_gpu:  # a communicator runs its collectives in order
            done = done or call.is_passed
        if done and call in self._followed:
            self.finish(call)
        return done

    def _follow(self) -> None:
        while not self._closing.wait(_LOOK_EVERY_S):
            with ignoring(Exception):
                self.look()

    def look(self) -> None:
        """Poll every call once, and journal those that wait for other ranks."""
        thread_log = self._journal.thread_log(Role.OTHER)
        with_works = [c for c in list(self._followed) if c.on_gpu and c.on_gpu.holds_tensors]
        with gpu.captures_held_back:
            calls = [] if gpu.is_any_capturing() else self._unfinished()
            self._note_gpu([call for call in calls if call.on_gpu])
            awaited, holds_up_main = self._awaited(calls)
        if self._role != (role := Role.MAIN if holds_up_main else Role.OTHER):
            self._role = role
            thread_log.assign(role)
        if awaited:
            thread_log.fail_poll([call.entry for call in awaited])
        else:
            thread_log.end()
        self._ended += [call for call in with_works if call not in self._followed]
        if not any(call.on_gpu for call in list(self._followed)):
            self._ended.clear()

    def _unfinished(self) -> list[Pending]:
        """Finish the calls that are done, and return those that are under way."""
        has_failed_before = self._failed_at is not None
        for call in list(self._followed):
            if call.group.gpu and call.group.gpu.device.index is not None and not self._knows_gpu:
                self._knows_gpu = True
                gpu.prepare_to_query(call.group.gpu.device)
            if call.on_gpu and call.on_gpu.has_raised():
                self.fail(call)
            # An abort lets the GPU run on, but what counts is where it stood before.
            elif not self._reap(call) and call.on_gpu and not has_failed_before:
                call.has_begun = call.has_begun or call.on_gpu.is_reached()
        return [call for call in list(self._followed) if call.is_under_way]

    def _note_gpu(self, calls: list[Pending]) -> None:
        """Journal whether the GPU is behind. After a failure, keep what held just before it."""
        if self._failed_at and time.monotonic() - self._failed_at > _FAILURE_LASTS_S:
            self._failed_at = None
            self._journal.note_library_failure("")
        if not self._failed_at:
            self._journal.note_gpu(behind=bool(calls) and not any(c.has_begun for c in calls))

    def _awaited(self, calls: list[Pending]) -> tuple[list[Pending], bool]:
        """Return the calls that wait for other ranks, and whether they hold up the main thread."""
        top = main_frame()
        in_torch = top is not None and top.f_code.co_filename.startswith(_WAITS_FOR_CALLS)
        firsts: dict[object, Pending] = {}
        for call in calls:
            if in_torch or self._followed.get(call):
                firsts.setdefault((call.group, call.entry[ENTRY_PEER], call.receives), call)
        # A GPU that has not reached a call is held up by its own work, or by an earlier call.
        awaited = [c for c in firsts.values() if not c.waited and c.has_begun]
        # NCCL reports a lost connection for its oldest call, even if that has run. And while a
        # group is being destroyed, it reports nothing more. So then only the newest collective is
        # sure to be unfinished.
        is_leaving = self._journal.finalising
        cut_off = {
            call.group: call
            for call in calls
            if call.is_collective
            and call.on_gpu
            and (is_leaving or call.on_gpu.failure == "connection")
        }
        awaited = [cut_off.get(c.group, c) if c.is_collective else c for c in awaited]
        return awaited, in_torch or any(call.on_gpu for call in awaited)

    def let_go(self) -> None:
        """Drop our references to Gloo's works, which must not outlive their groups."""
        self._local.work = None
        for call in list(self._followed):
            if not call.on_gpu and not self._reap(call):
                self._followed.pop(call, None)

    def close(self) -> None:
        """Stop the polling thread.

        Python aborts if a daemon thread returns from torch's C++ while it shuts down.
        """
        self._closing.set()
        self._thread.join(1.0)
        self.let_go()


@functools.cache
def pending_calls_of(watchdog: Watchdog) -> PendingCalls:
    """Return the rank's calls, which the recorder and the library share as they share its GPU."""
    pending = PendingCalls(watchdog.journal)
    pending.start()
    watchdog.before_close.append(pending.close)
    return pending


def _is_done(work: Any) -> bool:
    # Only a wait tells whether a completed work has failed, and it returns or raises at once.
    return bool(work.is_completed() and _wait(work))
