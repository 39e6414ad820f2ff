"""Checked, journalled messages between two ranks.

A message is a small header and then the data. The receiver asks for the data only once it has
compared the header with its tensor, and the header tells it under which tag that comes.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator

import torch
from mpi4py import MPI

from ddp.comm.core import waiting
from ddp.comm.core.background import threads_may_call_mpi
from ddp.comm.core.group import Group
from ddp.comm.ops.deferred import timed_out
from ddp.comm.paths import gpus
from ddp.comm.paths.tcp_ring import mpi_path_for
from ddp.comm.paths.tensors import contents, for_mpi, write_back
from ddp_watchdog.journal.writer import Entry, describe
from ddp_watchdog.model.errors import MismatchError, UsageError
from ddp_watchdog.model.evidence import ANY, Call, Kind

_HEADER_BYTES = 64
_NAP_S = 0.001


class Message:
    """One send or receive that has been posted."""

    def __init__(self, entry: Entry, tensor: torch.Tensor, values: torch.Tensor) -> None:
        self.entry, self.tensor, self.values = entry, tensor, values
        self.header = bytearray(_HEADER_BYTES)
        self.requests: list[MPI.Request] = []
        self.sending = self.awaits_header = self.done = False
        self.source = ANY  # in the group
        self.error: MismatchError | None = None
        self.when_done: list[Callable[[], None]] = []


class Messages:
    """Posts a group's messages, and keeps them moving until they are done."""

    def __init__(self, group: Group) -> None:
        """Collective."""
        self._group = group
        with group.call("comm_dup", "messages"):
            self._headers, self._data = group.mpi.Dup(), mpi_path_for(group.job, group.mpi.Dup())
        self._tags: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        self._serials = itertools.count()
        self._pending: list[Message] = []
        self._given_up: list[Message] = []  # kept, because MPI may yet use their buffers
        self._lock, self._held = threading.RLock(), False
        self._mover: threading.Thread | None = None
        if not threads_may_call_mpi():
            waiting.background_work.append(self.move)

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        with self._lock:
            self._held = True
            try:
                yield
            finally:
                self._held = False

    def _values_of(self, tensor: torch.Tensor, op: str) -> torch.Tensor:
        """Any wait for the GPU comes now, on the caller's stream, while other messages move."""
        self._group.refuse_if_forked(op)
        gpus.settle(values := for_mpi(tensor, op))
        return values

    def send(
        self, tensor: torch.Tensor, peer: int, tag: int, *when_done: Callable[[], None]
    ) -> Message:
        values = self._values_of(tensor, "send")
        with self._exclusively():
            message = self._post(Kind.SEND, tensor, values, peer, tag)
            serial = next(self._serials) % self._tags
            message.header[:] = f"{serial} {contents(tensor)}".ljust(_HEADER_BYTES).encode()
            message.sending, message.when_done = True, list(when_done)
            message.requests = [self._headers.Isend(message.header, peer, tag)]
            message.requests += self._data.send(message.values, peer, serial)
        return message

    def receive(
        self, tensor: torch.Tensor, peer: int | None, tag: int, *when_done: Callable[[], None]
    ) -> Message:
        values = self._values_of(tensor, "recv")
        with self._exclusively():
            message = self._post(Kind.RECEIVE, tensor, values, peer, tag)
            source = MPI.ANY_SOURCE if peer is None else peer
            message.requests = [self._headers.Irecv(message.header, source, tag)]
            message.awaits_header, message.when_done = True, list(when_done)
        return message

    def _post(
        self, kind: Kind, tensor: torch.Tensor, values: torch.Tensor, peer: int | None, tag: int
    ) -> Message:
        group, op = self._group, "send" if kind is Kind.SEND else "recv"
        if not 0 <= tag <= self._tags or (peer is not None and not 0 <= peer < group.size):
            raise UsageError(
                f"{op} got peer {peer} and tag {tag}.\n"
                f"Give a peer from 0 to {group.size - 1}, and a tag from 0 to {self._tags}."
            )
        other = ANY if peer is None else group.members[peer]
        seq = group.journal.post_message(kind is Kind.SEND, other)
        entry = describe(kind, op, values.nbytes), group.channel.index, seq, 0, other, tag
        self._pending.append(message := Message(entry, tensor, values))
        if not self._mover and threads_may_call_mpi():
            self._mover = threading.Thread(target=self._keep_moving, name="ddp-send", daemon=True)
            self._mover.start()
        return message

    def wait(
        self, message: Message, timeout_s: float | None = None, check: waiting.Check | None = None
    ) -> None:
        deadline = None if timeout_s is None else time.monotonic() + timeout_s

        def is_over() -> bool:
            self.move()
            return message.done or (deadline is not None and time.monotonic() > deadline)

        lane = self._group.journal.lane()
        lane.begin(*message.entry)
        try:
            waiting.wait_until(is_over, check)
        finally:
            lane.end()
        if not message.done:
            raise timed_out(timeout_s)
        if message.error:
            raise message.error

    def test(self, message: Message) -> bool:
        self.move()
        lane = self._group.journal.lane()
        if message.done:
            lane.begin(*message.entry)
            lane.end()
        else:
            lane.fail_poll([message.entry])
        return message.done

    def _keep_moving(self) -> None:
        """MPI moves data only while it is called, and the program may be computing."""
        while True:
            time.sleep(_NAP_S)
            self.move()
            with self._lock:
                if not self._pending:
                    self._mover = None
                    return

    def move(self) -> None:
        with self._lock:
            if self._held:  # by this thread, whose wait for the GPU has brought it here again
                return
            with self._exclusively():
                finished = [message for message in self._pending if self._advance(message)]
            if finished:
                self._pending = [message for message in self._pending if not message.done]
        for message in finished:
            for action in message.when_done:
                action()

    def _advance(self, message: Message) -> bool:
        if message.awaits_header:
            if not message.requests[0].Test(status := MPI.Status()):
                return False
            message.awaits_header, message.source = False, status.Get_source()
            serial, _, offered = message.header.decode().strip().partition(" ")
            if offered == contents(message.values):
                message.requests = self._data.receive(message.values, message.source, int(serial))
            else:
                message.error = self._mismatch(message, offered)
        if not MPI.Request.Testall(message.requests):
            return False
        if not (message.sending or message.error):
            with torch.inference_mode(message.tensor.is_inference()):
                write_back(message.tensor, message.values)
            self._group.journal.note_received(message.entry[4])
        message.done = True
        return True

    def _mismatch(self, message: Message, offered: str) -> MismatchError:
        group, (_, _, seq, _, _, tag) = self._group, message.entry
        sender, receiver = group.members[message.source], group.members[group.rank]
        return MismatchError(
            f"rank {sender} sent {offered} to rank {receiver}, "
            f"which expected {contents(message.values)}.\n"
            f"That was under tag {tag} on communicator {group.name}. No data was received.\n"
            "Give both ends the same dtype and size, and post messages in the same order.",
            sorted({sender, receiver}),
            Call("recv", seq, comm=group.name, bytes=message.values.nbytes),
        )

    def give_up(self) -> None:
        """In place of `close`, when the peers may never answer."""
        with self._lock:
            self._given_up += self._pending
            self._pending = []

    def close(self) -> None:
        """Sends are seen through, since their tensors are about to go. Receives are given up."""
        for message in [message for message in self._pending if message.sending]:
            self.wait(message)
        with self._lock:
            unheard, mover = [m for m in self._pending if m.awaits_header], self._mover
            for message in unheard:
                message.requests[0].Cancel()
                message.requests[0].Wait()
                self._pending.remove(message)
        if mover:
            mover.join()
        if self.move in waiting.background_work:
            waiting.background_work.remove(self.move)
        self._headers.Free()
        self._data.comm.Free()
