"""Follows the calls that have returned but are not done.

A rank may wait for one where no hook sees it: in C++, or in `loss.item()`. So a thread asks each
whether it is done, and journals those that are not as a failed test.
"""

import os
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from ddp_watchdog.journal.writer import Entry, Journal, Lane, Role
from ddp_watchdog.model.evidence import ANY
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.recorders.torch_distributed import gpu
from ddp_watchdog.recorders.torch_distributed.groups import Group
from ddp_watchdog.system.main_thread import main_frame

_LOOK_EVERY_S = 0.25
# Where torch's Python calls the C++ that waits for Gloo.
_WAITS_FOR_CALLS = tuple(
    os.path.join(os.path.dirname(torch.__file__), place)
    for place in ("distributed/", "autograd/", "futures/", "nn/parallel/", "_ops.py")
)
_wait = dist.Work.wait  # as it is before we wrap it


class Pending:
    """One call, from its issue to its end."""

    __slots__ = ("_caller", "_lane", "_number", "entry", "group", "reached", "receives", "waited")

    def __init__(
        self, entry: Entry, group: Group, receives: bool, lane: Lane, caller: FrameType | None
    ) -> None:
        self.entry, self.group, self.receives = entry, group, receives
        self._lane, self._caller, self._number = lane, caller, 0
        self.reached: gpu.Check | None = None  # whether the GPU has come as far as this call
        self.waited = False  # a thread is inside it, and the journal shows that

    @property
    def is_collective(self) -> bool:
        return self.entry[4] == ANY and not self.receives

    def has_begun(self) -> bool:
        return not self.reached or self.reached()

    def open(self, either: bool) -> None:
        """`either` says that the wait can end by a timeout that the program expects."""
        caller, self._caller = self._caller, None  # a frame holds the program's tensors
        if not self._lane.open:
            self._lane.wait_for_any(either)
            self._lane.begin(*self.entry, caller)
            self._number, self.waited = self._lane.number, True

    def reopen(self, lane: Lane, caller: Callable[[], FrameType | None], either: bool) -> None:
        if lane is self._lane and lane.number == self._number and not lane.open:
            lane.wait_for_any(either)
            lane.resume()  # a blocking call is an issue and a wait, but one record
            self.waited = True
        else:
            self._lane, self._caller = lane, caller()
            self.open(either)

    def close(self) -> None:
        if self.waited:
            self.waited = False
            self._lane.end()
            self._lane.wait_for_any(False)


class PendingCalls:
    """Any thread may use it: each change is one operation on a dictionary."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._by_work: weakref.WeakKeyDictionary[dist.Work, Pending] = weakref.WeakKeyDictionary()
        # In the order of issue, each with its test. One that has none ends only by a wait.
        self._followed: dict[Pending, gpu.Check | None] = {}
        self._local = threading.local()
        self._batch: list[Pending] = []
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="ddp-calls", daemon=True)
        self._role, self._knows_gpu = Role.OTHER, False

    def start(self) -> None:
        self._thread.start()

    def add(self, call: Pending, work: dist.Work | None, ends_by_itself: bool) -> None:
        """Gloo's messages and reduce-scatters never say that they are done until a wait."""
        if call.group.on_nccl:
            self._add_on_nccl(call, work)
        elif work is None:
            self.finish(call)
        else:
            # While it lives, torch gives the caller this very object, by which we know the call.
            self._by_work[work], self._local.work = call, work
            self._reap_oldest()
            if call.is_collective:
                self._followed[call] = _test_of(work) if ends_by_itself else None

    def _add_on_nccl(self, call: Pending, work: dist.Work | None) -> None:
        if work is None and not call.is_collective:  # it is sent when its batch ends
            self._batch.append(call)
        else:
            self._follow_on_gpu(call, work)

    def _follow_on_gpu(self, call: Pending, work: dist.Work | None) -> None:
        try:
            self._followed[call] = gpu.end_of(work, call.group.device)
        except RuntimeError:
            self.finish(call)

    def end_batch(self, work: dist.Work | None) -> None:
        batch, self._batch = self._batch, []
        for call in batch:
            self._follow_on_gpu(call, work)

    def of(self, work: dist.Work) -> Pending | None:
        """For its first wait."""
        self._local.work = None
        return self._by_work.pop(work, None)

    def finish(self, call: Pending) -> None:
        self._followed.pop(call, None)
        if call.is_collective:
            call.group.channel.complete(call.entry[2])
        elif call.receives:
            self._journal.note_received(call.entry[4])

    def fail(self, call: Pending, issued: bool = True) -> None:
        """One that the backend refused was never seen by the other ranks."""
        self._followed.pop(call, None)
        if call.is_collective:
            call.group.channel.trust_until(call.entry[2] - (not issued))

    def _reap_oldest(self) -> None:
        """A work holds its tensors, so it should not be kept until the thread's next look."""
        for call in list(self._followed):
            if not self._reap(call):
                break

    def _reap(self, call: Pending) -> bool:
        """Returns whether it has ended."""
        test = self._followed.get(call)
        try:
            done = test() if test else call.group.channel.completed >= call.entry[2]
        except Exception:  # the program gets that error from its own wait
            self.fail(call)
            return True
        if done and call in self._followed:
            self.finish(call)
        return done

    def _follow(self) -> None:
        while not self._closing.wait(_LOOK_EVERY_S):
            with ignoring(Exception):
                self.look()

    def look(self) -> None:
        calls, lane = list(self._followed), self._journal.lane(Role.OTHER)
        devices = (call.group.device for call in calls if call.group.device.index is not None)
        if not self._knows_gpu and (device := next(devices, None)):
            self._knows_gpu = True
            gpu.prepare_thread(device)
        calls = [call for call in calls if not self._reap(call)]
        self._journal.note_gpu(behind=bool(calls) and not any(call.has_begun() for call in calls))
        awaited, holds_up_main = self._awaited(calls)
        if self._role != (role := Role.MAIN if holds_up_main else Role.OTHER):
            self._role = role
            lane.assign(role)
        if awaited:
            lane.fail_poll([call.entry for call in awaited])
        else:
            lane.end()

    def _awaited(self, calls: list[Pending]) -> tuple[list[Pending], bool]:
        """The calls that wait for other ranks, and whether the main thread must wait for them."""
        top = main_frame()
        in_torch = top is not None and top.f_code.co_filename.startswith(_WAITS_FOR_CALLS)
        firsts: dict[object, Pending] = {}
        for call in calls:
            if in_torch or self._followed.get(call):
                firsts.setdefault((call.group, call.entry[4], call.receives), call)
        # A GPU that has not reached a call is held up by its own work, or by an earlier call.
        awaited = [c for c in firsts.values() if not c.waited and c.has_begun()]
        return awaited, in_torch or any(call.group.on_nccl for call in awaited)

    def let_go(self) -> None:
        """Of Gloo's works, which must not outlive their groups."""
        self._local.work = None
        for call in list(self._followed):
            if not call.group.on_nccl and not self._reap(call):
                self._followed.pop(call, None)

    def close(self) -> None:
        """Python aborts if a daemon thread comes back from torch's C++ while it shuts down."""
        self._closing.set()
        self._thread.join(1.0)
        self.let_go()


def _test_of(work: Any) -> gpu.Check:
    # Only a wait tells whether a completed work has failed, and it returns or raises at once.
    return lambda: bool(work.is_completed() and _wait(work))
