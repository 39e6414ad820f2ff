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

from ddp.comm.core.argument_check import Signature, describe_mismatch, encode_call, line_numbers
from ddp.comm.core.call_order import CallOrder
from ddp.comm.core.header_exchange import (
    HEADER_WORDS,
    HeaderExchange,
    InlineValues,
    MpiHeaderExchange,
)
from ddp.comm.core.hosts import HostLayout
from ddp.comm.core.job_context import JobContext
from ddp.comm.core.timeline import timeline
from ddp_recorders.callers import users_frame
from ddp_watchdog.model.errors import MismatchError, UsageError
from ddp_watchdog.model.frames import Site, site_text


class Group:
    """Some ranks, with an MPI communicator and a channel in the journal of their own."""

    def __init__(
        self,
        mpi: MPI.Intracomm,
        name: str,
        job: JobContext,
        members: Sequence[int] | None = None,
        hosts: Sequence[Sequence[int]] = (),
    ) -> None:
        """`members` are ranks of the world, all by default. `hosts` has each host's own ranks."""
        self.mpi, self.name, self.hosts = mpi, name, hosts
        self.rank, self.size = mpi.Get_rank(), mpi.Get_size()
        self.members = range(self.size) if members is None else members
        self.job, self._watchdog, self.journal = job, job.watchdog, job.watchdog.journal
        self.channel = self.journal.open_channel(name, members)
        self.awaited_since: float | None = None  # since when the program waits for a helper's calls
        self.checks_steps = True  # off where a call may be made after its step has passed
        self.may_use_library = self.size > 1
        self.latest_call = b""  # as the journal describes it
        self.on_free: list[Callable[[], None]] = []
        self._layout: HostLayout | None = None
        self.mpi_exchange = MpiHeaderExchange(mpi)
        self.header_exchange: HeaderExchange = self.mpi_exchange
        self.allreduces = 0
        self.plans: dict[object, tuple[InlineValues, tuple[str, str, str, int]]] = {}
        self._order = CallOrder()

    def call(
        self,
        op: str,
        label: str = "",
        arguments: str = "",
        size: int = 0,
        on_behalf_of: Signature | None = None,
        site: Site = (),
        vote: bool = False,
        payload: InlineValues | None = None,
        address: int = 0,
        begun: bool = False,
    ) -> "_Call":
        """A context for one collective. On entry, every rank is known to be making the same one.

        `arguments` spells out whatever else must agree; `size` is in bytes. Reports show the
        call `on_behalf_of` which this one is made. `site` is where the program made it.
        Entering gives whether any rank's `vote` was true. A `payload` sends the values at
        `address` along. A call is `begun` if compiled code has journalled and posted it.
        """
        fields = op, label, arguments, size
        return _Call(self, fields, on_behalf_of, site, (vote, payload, address), begun)

    @property
    def is_forked(self) -> bool:
        return self._watchdog.forked

    def warn(self, message: str) -> None:
        """For what every member knows."""
        self.job.warn(message, self.members[0])

    def refuse_if_forked(self, op: str) -> None:
        if self._watchdog.forked:
            raise UsageError(
                f"A forked process, such as a loader worker, called {op}.\n"
                "Only the rank's own process can communicate."
            )

    def layout(self) -> HostLayout:
        """Collective the first time."""
        if self._layout is None:
            several = len(self.hosts) > 1
            with self.call("comm_split", "hosts") if several else contextlib.nullcontext():
                self._layout = HostLayout(self.mpi, self.hosts)
        return self._layout

    def barrier(self, label: str = "") -> None:
        with self.call("barrier", label):
            pass  # the argument check is a barrier

    def exchange(self, value: Any, label: str) -> list[Any]:
        """Every rank's value, carried as JSON."""
        with self.call("allgather", label, "of a description"):
            return self.allgather_json(value)

    def allgather_json(self, value: Any) -> list[Any]:
        """Inside a call."""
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
        """Every rank's value on `root`, and none elsewhere."""
        with self.call("gather", label):
            return pkl5.Intracomm(self.mpi).gather(value, root) or []

    def allgather_objects(self, value: Any, label: str) -> list[Any]:
        with self.call("allgather", label, "(an object)"):
            return pkl5.Intracomm(self.mpi).allgather(value)

    def duplicate(self, name: str) -> "Group":
        members = None if isinstance(self.members, range) else self.members
        with self.call("comm_dup", name):
            copy = Group(self.mpi.Dup(), name, self.job, members, self.hosts)
        copy.may_use_library = self.may_use_library
        return copy

    def subgroup(self, name: str, ranks: Sequence[int]) -> "Group":
        """Collective among `ranks` alone. No other group of the job may have that name."""
        members = [self.members[rank] for rank in ranks]
        places = {rank: place for place, rank in enumerate(ranks)}
        hosts = (sorted(places[rank] for rank in host if rank in places) for host in self.hosts)
        with contextlib.ExitStack() as cleanup:
            channel = self.journal.open_channel(f"new {name}", members)
            cleanup.callback(self.journal.close_channel, channel)
            cleanup.callback((everyone := self.mpi.Get_group()).Free)
            cleanup.callback((chosen := everyone.Incl(ranks)).Free)
            with self.journal.collective(channel, "comm_create_group"):
                mpi = self.mpi.Create_group(chosen)
        return Group(mpi, name, self.job, members, sorted(filter(None, hosts)))

    def free(self) -> None:
        while self.on_free:
            self.on_free.pop()()
        self.journal.close_channel(self.channel)
        if self._layout:
            self._layout.free()
        self.mpi.Free()


class _Call:
    """One collective: entering it journals the call and makes the argument check."""

    __slots__ = (
        "_arrived",
        "_begun",
        "_fields",
        "_group",
        "_lane",
        "_sent",
        "_shown",
        "_site",
        "_started",
    )

    def __init__(
        self,
        group: Group,
        fields: tuple[str, str, str, int],
        shown: Signature | None,
        site: Site,
        sent: tuple[bool, InlineValues | None, int],
        begun: bool,
    ) -> None:
        self._group, self._fields, self._shown, self._site = group, fields, shown, site
        self._sent, self._begun = sent, begun

    def __enter__(self) -> bool:
        group, (op, label, arguments, size) = self._group, self._fields
        group.refuse_if_forked(op)
        step = group.job.steps.compared if group.checks_steps else None
        header, description = encode_call(op, label, arguments, step, size)
        if step is not None and step != group.journal.step:
            description = encode_call(op, label, arguments, group.journal.step, size)[1]
        if self._shown:
            description = encode_call(*self._shown)[1]
        lane = self._lane = group.journal.lane()
        meeting, site, group.latest_call = group.header_exchange, self._site, description
        if self._begun:
            seq = group.channel.entered
            lane.take_over()
        else:
            self._begin_record(description, seq := group.channel.enter(), op != "allreduce")
        self._started = self._arrived = monotonic()
        try:
            answers = meeting.answers
            if not self._begun:
                answers[:HEADER_WORDS] = header
                answers[6], payload, address = self._sent
                if lines := line_numbers(site):
                    answers[4], answers[5] = lines, -lines
                meeting.post(payload, address)
            meeting.wait()
            self._arrived = arrived = monotonic()
            if not lane.is_ours:
                timeline.late_s += arrived - self._started
            elif awaited_since := group.awaited_since:
                timeline.late_s += arrived - max(self._started, awaited_since)
            calls_differ = answers[0] > -answers[1] or answers[2] > -answers[3]
            lines_differ = answers[4] > -answers[5]
            if (calls_differ or lines_differ) and op == "allreduce":
                lane.end()  # it must be quick, so it gets its line only where a report may need it
                self._begin_record(description, seq, True)
            if calls_differ:
                everyones = group.allgather_json(Signature(op, label, arguments, step, size))
                signatures = [Signature(*fields) for fields in everyones]
                by_rank = dict(zip(group.members, signatures, strict=True))
                raise describe_mismatch(by_rank, group.name, seq)
            if lines_differ and group._order.wants_call_sites:
                sites = zip(group.members, group.allgather_json(site_text(site)), strict=True)
                if warning := group._order.note(seq, dict(sites)):
                    group.warn(warning)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return answers[6] > 0

    def _begin_record(self, description: bytes, seq: int, with_line: bool) -> None:
        with_line = with_line and not self._lane.is_ours
        caller = users_frame(sys._getframe(2), self._fields[0]) if with_line else None
        self._lane.begin(description, self._group.channel.index, seq, caller=caller)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        group, lane = self._group, self._lane
        # All raise a mismatch. After any other error, the others are still in the call.
        if error is None or isinstance(error, MismatchError):
            group.channel.complete(group.channel.entered)
        lane.end(not lane.is_ours)
        if timeline.spans is not None:
            op, label, _, size = self._fields
            where = {"comm": group.name, "seq": group.channel.entered, "step": group.journal.step}
            timeline.record(
                f"{op} {label}".strip(), self._started, monotonic(), bytes=size, **where
            )
            timeline.record("waiting for the other ranks", self._started, self._arrived)
