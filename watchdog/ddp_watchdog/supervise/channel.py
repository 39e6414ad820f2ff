"""Calls in both directions between the launching host and a helper, over that helper's stdio."""

import itertools
import json
import queue
import select
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, TimeoutError
from typing import IO, Any

from ddp_watchdog.model.log import ignoring

_MARK = b"mpi-ddp:"  # a launcher may put a label before each line, or add lines of its own
# Open MPI 5 drops input for another host if it reads more than this at once. So its pipe is made
# to hold one piece, and the next is written only when that has been read.
PIECE_BYTES = 4096

Handlers = Mapping[str, Callable[..., Any]]


class Channel:
    """Sends requests and answers as lines of JSON. No method blocks on a peer that has frozen."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], handlers: Handlers) -> None:
        self._handlers = handlers
        self._numbers = itertools.count()
        self._unanswered: dict[int, Future[Any]] = {}
        self._unsent: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.closed = threading.Event()
        _in_background(self._read, incoming)
        _in_background(self._write, outgoing)

    def ask(self, *request: object) -> Future[Any]:
        """Send a request, which is a handler's name and its arguments. Return the future answer."""
        future = self._unanswered[number := next(self._numbers)] = Future[Any]()
        self._send({"number": number, "request": request})
        if self.closed.is_set():
            self._fail_unanswered()
        return future

    def close(self) -> None:
        """Close the outgoing stream, after the messages that are queued."""
        self._unsent.put(b"")

    def abandon(self) -> None:
        """Fail the unanswered requests, and ignore whatever the other side may still send."""
        self.close()
        self.closed.set()
        self._fail_unanswered()

    def _send(self, message: dict[str, Any]) -> None:
        self._unsent.put(_MARK + json.dumps(message).encode() + b"\n")

    def _write(self, outgoing: IO[bytes]) -> None:
        (room := select.poll()).register(outgoing, select.POLLOUT)
        with ignoring(OSError), outgoing:
            while line := self._unsent.get():
                for start in range(0, len(line), PIECE_BYTES):
                    room.poll()
                    outgoing.write(line[start : start + PIECE_BYTES])
                    outgoing.flush()

    def _read(self, incoming: IO[bytes]) -> None:
        with ignoring(OSError), incoming:
            for line in itertools.takewhile(lambda _: not self.closed.is_set(), incoming):
                with ignoring(ValueError, KeyError):
                    self._receive(json.loads(line.partition(_MARK)[2]))
        self.closed.set()
        self._fail_unanswered()

    def _receive(self, message: dict[str, Any]) -> None:
        if "request" in message:
            _in_background(self._answer, message["number"], *message["request"])
        elif "error" in message:
            self._unanswered.pop(message["number"]).set_exception(OSError(message["error"]))
        else:
            self._unanswered.pop(message["number"]).set_result(message["value"])

    def _answer(self, number: int, name: str, *arguments: Any) -> None:
        try:
            self._send({"number": number, "value": self._handlers[name](*arguments)})
        except Exception as error:
            self._send({"number": number, "error": getattr(error, "strerror", "") or str(error)})

    def _fail_unanswered(self) -> None:
        for number in list(self._unanswered):
            if future := self._unanswered.pop(number, None):
                future.set_exception(OSError("its helper has gone"))


def answer_to(asked: Future[Any], deadline_s: float | None) -> Any:
    """Wait for the answer to a request. Raises OSError for every kind of failure."""
    try:
        return asked.result(deadline_s)
    except TimeoutError:
        raise OSError("its helper does not answer") from None


def _in_background(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="ddp-channel", daemon=True).start()
