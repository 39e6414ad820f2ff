"""Checked, journalled messages between two ranks.

A message is a small header and then the data. The header travels under the program's tag. It gives
the data's dtype and count, and a serial number, which is the tag of the data. The receiver asks
for the data only once it has compared the header with its own tensor.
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
        self.entry = entry  # for the journal
        _, _, self.seq, _, self.peer, self.tag = entry  # the peer is a rank of the world, or ANY
        self.tensor = tensor
        self.values = values  # the tensor itself, or a copy that MPI can use
        self.header = bytearray(_HEADER_BYTES)
        self.requests: list[MPI.Request] = []
        self.sending = False
        self.awaits_header = False
        self.done = False
        self.source = ANY  # the sender's rank in the group, once its header has arrived
        self.error: MismatchError | None = None
        self.when_done: list[Callable[[], None]] = []


class Messages:
    """Posts a group's messages, and keeps them moving until they are done."""

    def __init__(self, group: Group) -> None:
        """Make one communicator for headers and one for data, which is collective."""
        self._group = group
        with group.call("comm_dup", "messages"):
            self._headers = group.mpi.Dup()
            self._data = mpi_path_for(group.job, group.mpi.Dup())
        self._largest_tag: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        self._serials = itertools.count()
        self._pending: list[Message] = []
        self._given_up: list[Message] = []  # kept, because MPI may yet use their buffers
        self._lock = threading.RLock()
        self._held = False  # inside `_exclusively`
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
        """Return the values for MPI. It may wait for the GPU, so call it outside the lock."""
        self._group.refuse_if_forked(op)
        values = for_mpi(tensor, op)
        gpus.settle(values)
        return values

    def send(
        self, tensor: torch.Tensor, peer: int, tag: int, *when_done: Callable[[], None]
    ) -> Message:
        values = self._values_of(tensor, "send")
        with self._exclusively():
            message = self._post(Kind.SEND, tensor, values, peer, tag)
            serial = next(self._serials) % self._largest_tag
            message.header[:] = f"{serial} {contents(tensor)}".ljust(_HEADER_BYTES).encode()
            message.sending = True
            message.when_done = list(when_done)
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
            message.awaits_header = True
            message.when_done = list(when_done)
        return message

    def _post(
        self, kind: Kind, tensor: torch.Tensor, values: torch.Tensor, peer: int | None, tag: int
    ) -> Message:
        """Check the peer and the tag, and add the message to the journal and to those pending."""
        group = self._group
        op = "send" if kind is Kind.SEND else "recv"
        if not 0 <= tag <= self._largest_tag or (peer is not None and not 0 <= peer < group.size):
            raise UsageError(
                f"{op} got peer {peer} and tag {tag}.\n"
                f"Give a peer from 0 to {group.size - 1}, and a tag from 0 to {self._largest_tag}."
            )
        peer_in_world = ANY if peer is None else group.members[peer]
        seq = group.journal.post_message(kind is Kind.SEND, peer_in_world)
        entry = describe(kind, op, values.nbytes), group.channel.index, seq, 0, peer_in_world, tag
        message = Message(entry, tensor, values)
        self._pending.append(message)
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

        thread_log = self._group.journal.thread_log()
        thread_log.begin(*message.entry)
        try:
            waiting.wait_until(is_over, check)
        finally:
            thread_log.end()
        if not message.done:
            raise timed_out(timeout_s)
        if message.error:
            raise message.error

    def test(self, message: Message) -> bool:
        self.move()
        thread_log = self._group.journal.thread_log()
        if message.done:
            thread_log.begin(*message.entry)
            thread_log.end()
        else:
            thread_log.fail_poll([message.entry])
        return message.done

    def _keep_moving(self) -> None:
        """Poll MPI until nothing is pending. It moves data only while it is called."""
        while True:
            time.sleep(_NAP_S)
            self.move()
            with self._lock:
                if not self._pending:
                    self._mover = None
                    return

    def move(self) -> None:
        """Advance every pending message, and run the callbacks of those that finish."""
        with self._lock:
            if self._held:  # we are inside `move` already, and a wait for the GPU has called it
                return
            with self._exclusively():
                finished = [message for message in self._pending if self._advance(message)]
            if finished:
                self._pending = [message for message in self._pending if not message.done]
        for message in finished:
            for action in message.when_done:
                action()

    def _advance(self, message: Message) -> bool:
        """Take the message as far as it can go without waiting. Returns whether it is done."""
        if message.awaits_header:
            status = MPI.Status()
            if not message.requests[0].Test(status):
                return False
            message.awaits_header = False
            message.source = status.Get_source()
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
            self._group.journal.note_received(message.peer)
        message.done = True
        return True

    def _mismatch(self, message: Message, offered: str) -> MismatchError:
        group = self._group
        sender, receiver = group.members[message.source], group.members[group.rank]
        return MismatchError(
            f"rank {sender} sent {offered} to rank {receiver}, "
            f"which expected {contents(message.values)}.\n"
            f"That was under tag {message.tag} on communicator {group.name}. "
            "No data was received.\n"
            "Give both ends the same dtype and size, and post messages in the same order.",
            sorted({sender, receiver}),
            Call("recv", message.seq, comm=group.name, bytes=message.values.nbytes),
        )

    def give_up(self) -> None:
        """Abandon the pending messages. Use it in place of `close` if peers may never answer."""
        with self._lock:
            self._given_up += self._pending
            self._pending = []

    def close(self) -> None:
        """Finish the pending sends, cancel the unmatched receives, and free the communicators."""
        for message in [message for message in self._pending if message.sending]:
            self.wait(message)
        with self._lock:
            mover = self._mover
            unmatched = [message for message in self._pending if message.awaits_header]
            for message in unmatched:
                message.requests[0].Cancel()
                message.requests[0].Wait()
                self._pending.remove(message)
        if mover:
            mover.join()
        if self.move in waiting.background_work:
            waiting.background_work.remove(self.move)
        self._headers.Free()
        self._data.comm.Free()
