"""An MPI communicator whose collectives are journalled and checked."""

import contextlib
import json
import sys
from array import array
from collections.abc import Callable, Sequence
from time import monotonic
from types import TracebackType
from typing import Any

from mpi4py import MPI
from mpi4py.util import pkl5

from ddp.comm.core.argument_check import (
    HEADER_WORDS,
    LINES,
    MINUS_LINES,
    WANTS_LIBRARY,
    Signature,
    calls_differ,
    describe_mismatch,
    encode_call,
    line_numbers,
    lines_differ,
)
from ddp.comm.core.call_order import CallOrder
from ddp.comm.core.header_exchange import HeaderExchange, InlineValues, MpiHeaderExchange, Repeater
from ddp.comm.core.hosts import HostLayout
from ddp.comm.core.job_context import JobContext
from ddp.comm.core.timeline import timeline
from ddp_watchdog.model.errors import MismatchError, UsageError
from ddp_watchdog.model.frames import Site, site_text
from ddp_watchdog.recorders.callers import users_frame


class Group:
    """Some ranks, with an MPI communicator and a channel in the journal of their own.

    Throughout the library, a function that says "collective" must be called by every member. One
    that says "inside a call" must be called by every member within `with group.call(...)`.
    """

    def __init__(
        self,
        mpi: MPI.Intracomm,
        name: str,
        job: JobContext,
        members: Sequence[int] | None = None,
        hosts: Sequence[Sequence[int]] = (),
    ) -> None:
        """`members` are ranks of the world, and default to all of them.

        `hosts` lists the ranks on each host, as this group numbers them. After a restart on other
        hosts, those are the ranks that shared a host at first.
        """
        self.mpi = mpi
        self.name = name
        self.job = job
        self.hosts = hosts
        self.rank = mpi.Get_rank()
        self.size = mpi.Get_size()
        self.members = range(self.size) if members is None else members
        self.on_free: list[Callable[[], None]] = []
        self.may_use_library = self.size > 1  # NCCL or Gloo; False once it has failed to start
        self._layout: HostLayout | None = None

        self._watchdog = job.watchdog
        self.journal = job.watchdog.journal
        self.channel = self.journal.open_channel(name, members)
        self.latest_call = b""  # as the journal describes it
        # When the program began to wait for a background thread's calls on this group.
        self.awaited_since: float | None = None

        # Whether ranks must be at the same step. An asynchronous call may outlast its step.
        self.checks_steps = True
        self.call_order = CallOrder()
        self.mpi_exchange = MpiHeaderExchange(mpi)
        # After enough allreduces, ops/allreduce.py replaces this by a compiled one.
        self.header_exchange: HeaderExchange = self.mpi_exchange
        self.allreduces = 0
        self.plans: dict[object, InlineValues] = {}  # for allreduces that may come again
        self.repeat: Repeater | None = None  # it comes with the compiled exchange

    def call(
        self,
        op: str,
        label: str = "",
        arguments: str = "",
        size: int = 0,
        *,
        site: Site = (),
        on_behalf_of: Signature | None = None,
        wants_library: bool = False,
        inline: InlineValues | None = None,
        address: int = 0,
        begun: bool = False,
    ) -> "_Call":
        """Return a context for one collective, whose body moves the data.

        Entering it journals the call and makes the argument check. That raises MismatchError on
        every rank unless all gave the same `op`, `label`, `arguments` and `size` (in bytes).
        The `as` value is whether any rank `wants_library`, that is NCCL or Gloo, for the data.

        - `site` is where the program made the call.
        - `on_behalf_of` is a call that reports show in place of this one.
        - `inline` sends the values at `address` along with the check.
        - `begun` says that compiled code has already journalled the call and posted its header.
        """
        call = _Call(self, op, label, arguments, size)
        call.site = site
        call.on_behalf_of = on_behalf_of
        call.wants_library = wants_library
        call.inline = inline
        call.address = address
        call.begun = begun
        return call

    @property
    def is_forked(self) -> bool:
        return self._watchdog.forked

    def warn(self, message: str) -> None:
        """Print a warning once for the group. Every member calls this with the same message."""
        self.job.warn(message, self.members[0])

    def refuse_if_forked(self, op: str) -> None:
        if self._watchdog.forked:
            raise UsageError(
                f"A forked process, such as a loader worker, called {op}.\n"
                "Only the rank's own process can communicate."
            )

    def layout(self) -> HostLayout:
        """Return the communicators within and across hosts. The first call is collective."""
        if self._layout is None:
            several = len(self.hosts) > 1
            with self.call("comm_split", "hosts") if several else contextlib.nullcontext():
                host_of = [self.job.host_of[member] for member in self.members]
                self._layout = HostLayout(self.mpi, self.hosts, host_of)
        return self._layout

    def barrier(self, label: str = "") -> None:
        with self.call("barrier", label):
            pass  # the argument check has waited for every rank

    def exchange(self, value: Any, label: str) -> list[Any]:
        """Return every rank's value, which travels as JSON. Collective."""
        with self.call("allgather", label, "of a description"):
            return self.allgather_json(value)

    def allgather_json(self, value: Any) -> list[Any]:
        """Do what `exchange` does, inside a call that has already been checked."""
        mine = json.dumps(value).encode() + b"\n"
        sizes = array("q", [0] * self.size)
        self.mpi.Allgather([array("q", [len(mine)]), MPI.INT64_T], [sizes, MPI.INT64_T])
        lines = bytearray(sum(sizes))
        self.mpi.Allgatherv([mine, MPI.BYTE], [lines, list(sizes), MPI.BYTE])
        return [json.loads(line) for line in lines.splitlines()]

    def broadcast_object(self, value: Any, root: int, label: str) -> Any:
        with self.call("bcast", label, f"(an object from rank {root})"):
            return pkl5.Intracomm(self.mpi).bcast(value, root)

    def gather_objects(self, value: Any, label: str, root: int = 0) -> list[Any]:
        """Return every rank's value on `root`, and an empty list elsewhere."""
        with self.call("gather", label):
            return pkl5.Intracomm(self.mpi).gather(value, root) or []

    def allgather_objects(self, value: Any, label: str) -> list[Any]:
        with self.call("allgather", label, "(an object)"):
            return pkl5.Intracomm(self.mpi).allgather(value)

    def duplicate(self, name: str) -> "Group":
        """Return a group of the same ranks, whose calls are independent of ours. Collective."""
        members = None if isinstance(self.members, range) else self.members
        with self.call("comm_dup", name):
            copy = Group(self.mpi.Dup(), name, self.job, members, self.hosts)
        copy.may_use_library = self.may_use_library
        return copy

    def subgroup(self, name: str, ranks: Sequence[int]) -> "Group":
        """Return a group of `ranks`. Only they call this, with a name that is new to the job."""
        members = [self.members[rank] for rank in ranks]
        new_rank = {rank: index for index, rank in enumerate(ranks)}
        hosts = [sorted(new_rank[r] for r in host if r in new_rank) for host in self.hosts]
        with contextlib.ExitStack() as cleanup:
            # The new group does not exist yet, so a temporary channel journals its creation.
            channel = self.journal.open_channel(f"new {name}", members)
            cleanup.callback(self.journal.close_channel, channel)
            everyone = self.mpi.Get_group()
            cleanup.callback(everyone.Free)
            chosen = everyone.Incl(ranks)
            cleanup.callback(chosen.Free)
            with self.journal.collective(channel, "comm_create_group"):
                mpi = self.mpi.Create_group(chosen)
        return Group(mpi, name, self.job, members, sorted(host for host in hosts if host))

    def free(self) -> None:
        while self.on_free:
            self.on_free.pop()()
        self.journal.close_channel(self.channel)
        if self._layout:
            self._layout.free()
        self.mpi.Free()


class _Call:
    """The context of one collective. `Group.call` explains it, and sets its options."""

    site: Site
    on_behalf_of: Signature | None
    wants_library: bool
    inline: InlineValues | None
    address: int
    begun: bool

    def __init__(self, group: Group, op: str, label: str, arguments: str, size: int) -> None:
        self._group = group
        self._op = op
        self._label = label
        self._arguments = arguments
        self._size = size

    def __enter__(self) -> bool:
        group = self._group
        group.refuse_if_forked(self._op)
        step = group.job.steps.compared if group.checks_steps else None
        own_header, group.latest_call = self._encode(step)
        thread_log = self._thread_log = group.journal.thread_log()
        if self.begun:
            self._seq = group.channel.entered
            thread_log.take_over()
        else:
            self._seq = group.channel.enter()
            # Finding the user's line takes time, which a small allreduce cannot spare.
            self._begin_record(with_line=self._op != "allreduce")
        self._started = self._arrived = monotonic()
        try:
            header = self._exchange_headers(own_header)
            if calls_differ(header):
                raise self._mismatch(step)
            if lines_differ(header):
                self._note_call_sites()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return header[WANTS_LIBRARY] > 0

    def _encode(self, step: int | None) -> "tuple[array[int], bytes]":
        """Return this rank's header, and the description of the call for the journal."""
        op, label, arguments, size = self._op, self._label, self._arguments, self._size
        header, description = encode_call(op, label, arguments, step, size)
        if self.on_behalf_of:
            _, description = encode_call(*self.on_behalf_of)
        elif step is not None and step != self._group.journal.step:
            # The ranks compare the step of a validation loader, but reports give that of training.
            _, description = encode_call(op, label, arguments, self._group.journal.step, size)
        self._description = description
        return header, description

    def _begin_record(self, with_line: bool) -> None:
        thread_log = self._thread_log
        caller = (
            users_frame(sys._getframe(2), self._op)
            if with_line and not thread_log.is_ours
            else None
        )
        thread_log.begin(self._description, self._group.channel.index, self._seq, caller=caller)

    def _exchange_headers(self, own_header: "array[int]") -> "array[int]":
        """Wait for every rank's header, and return the maximum of each of its words."""
        group = self._group
        exchange = group.header_exchange
        header = exchange.header
        if not self.begun:
            header[:HEADER_WORDS] = own_header
            header[WANTS_LIBRARY] = self.wants_library
            if self.site and (lines := line_numbers(self.site)):
                header[LINES] = lines
                header[MINUS_LINES] = -lines
            exchange.post(self.inline, self.address)
        exchange.wait()
        self._arrived = arrived = monotonic()
        # A background thread's wait is lost time only while the program waits for that thread.
        if not self._thread_log.is_ours:
            timeline.late_s += arrived - self._started
        elif awaited_since := group.awaited_since:
            timeline.late_s += arrived - max(self._started, awaited_since)
        return header

    def _add_line_to_record(self) -> None:
        """Journal an allreduce again with the user's line, since a report may now need it."""
        if self._op == "allreduce":
            self._thread_log.end()
            self._begin_record(with_line=True)

    def _mismatch(self, step: int | None) -> MismatchError:
        """Gather what each rank called, and return the error that says so."""
        self._add_line_to_record()
        group = self._group
        mine = Signature(self._op, self._label, self._arguments, step, self._size)
        signatures = [Signature(*fields) for fields in group.allgather_json(mine)]
        by_rank = dict(zip(group.members, signatures, strict=True))
        return describe_mismatch(by_rank, group.name, self._seq)

    def _note_call_sites(self) -> None:
        """Warn if the ranks, whose lines differ, are making the same calls in different orders."""
        self._add_line_to_record()
        group = self._group
        if group.call_order.wants_call_sites:
            sites = group.allgather_json(site_text(self.site))
            by_rank = dict(zip(group.members, sites, strict=True))
            if warning := group.call_order.note(self._seq, by_rank):
                group.warn(warning)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        channel = self._group.channel
        # Every rank raises a mismatch. After any other error, the others are still in the call.
        if error is None or isinstance(error, MismatchError):
            channel.complete(channel.entered)
        self._thread_log.end()
        if timeline.spans is not None:
            self._add_to_trace()

    def _add_to_trace(self) -> None:
        group = self._group
        timeline.record(
            f"{self._op} {self._label}".strip(),
            self._started,
            monotonic(),
            bytes=self._size,
            comm=group.name,
            seq=group.channel.entered,
            step=group.journal.step,
        )
        timeline.record("waiting for the other ranks", self._started, self._arrived)
