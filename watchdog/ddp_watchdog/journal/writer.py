"""A rank's record of its calls, in a memory-mapped file.

Recording a call takes no system call and no lock. Another process can read the file while the
rank holds the GIL, is stopped, or is dead.
"""

import contextlib
import json
import mmap
import os
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from time import monotonic
from types import CodeType, FrameType
from typing import Final

from ddp_watchdog.journal import layout as at
from ddp_watchdog.journal.folder import RankFiles
from ddp_watchdog.journal.layout import (
    COMPLETED,
    EITHER,
    ENTERED,
    FIRST_OPEN,
    LATEST,
    POLLS,
    RING,
    WAITED_AT,
    WAITED_S,
)
from ddp_watchdog.journal.training_log import TrainingLog
from ddp_watchdog.model.evidence import ANY, NO_LIMIT, Kind, Teardown
from ddp_watchdog.model.log import ignoring

Role = at.Role
MOST_WAITS = at.MOST_WAITS
CHANNELS = at.CHANNELS
CALLER, CALLER_SITE_SHIFT = at.CALLER, at.CALLER_SITE_SHIFT
_MOST_SITES = 4096
_pack_record = at.RECORD.pack_into

# One call, as the first arguments of `ThreadLog.begin`: its description, its channel's index, seq,
# history, peer and tag. It is a plain tuple, since a named one is slower to build.
Entry = tuple[bytes, int, int, int, int, int]
ENTRY_SEQ: Final = 2
ENTRY_PEER: Final = 4


def describe(
    kind: Kind,
    op: str,
    size: int = 0,
    arguments: str = "",
    label: str = "",
    step: int | None = None,
) -> bytes:
    """Pack the part of a record that stays the same when a call is repeated."""
    texts = (text.encode(errors="replace") for text in (op, label, arguments))
    return at.DESCRIPTION.pack(kind, at.NONE if step is None else step, size, *texts)


def method_bits(name: str) -> int:
    """Return the part of a `CALLER` word that stands for this method of mpi4py. It is never 0."""
    return at.METHOD_NAMES.index(name if name in at.METHOD_NAMES else "") << at.CALLER_NAME_SHIFT


class ThreadLog:
    """The log of one thread's latest calls, as a ring of records."""

    def __init__(self, journal: "Journal", index: int) -> None:
        start = at.THREAD_LOGS_START + index * at.THREAD_LOG_BYTES
        self._journal = journal
        self._memory = journal.memory
        self._ring = start + at.THREAD_LOG_HEADER_BYTES
        self.words = memoryview(self._memory)[start : self._ring].cast("q")
        if index == at.THREAD_LOGS:  # several threads may have this one, but not its header
            self.words = memoryview(bytearray(at.THREAD_LOG_BYTES)).cast("q")
        self._times = memoryview(self._memory).cast("d")
        offsets = (self._ring + place * at.RECORD.size for place in range(RING))
        # For each record: its offset in bytes, and the index of its end time in `_times`.
        self._places = [(offset, offset // at.WORD + at.ENDED) for offset in offsets]
        self._sites = journal.sites
        self._ended_at = self._places[0][1]
        self._started = 0.0
        self.open = False
        self.is_ours = False  # its thread is ours, not the program's
        self._is_main = False
        self._header = memoryview(self._memory).cast("q")

    def assign(self, role: at.Role) -> None:
        """Give this log to the current thread."""
        self.words[at.THREAD] = threading.get_native_id()
        self.words[POLLS] = 0
        self.words[at.ROLE] = role
        self.is_ours = role >= Role.BACKGROUND
        self._is_main = threading.current_thread() is threading.main_thread()

    def wait_for_any(self) -> None:
        """Say that any one of the calls begun next would end the wait, as in MPI_Waitany."""
        self.words[EITHER] = True

    def begin(
        self,
        description: bytes,
        channel: int,
        seq: int,
        history: int = 0,
        peer: int = ANY,
        tag: int = ANY,
        caller: FrameType | None = None,
    ) -> int:
        """Open a record, and return its number.

        If several are begun before one `end`, the thread waits for them all.
        """
        number = self.words[LATEST] = self.words[LATEST] + 1
        if caller is None:
            site = instruction = 0
        else:
            # f_lineno would search a table. The reader turns the offset into a line instead.
            site = self._sites.get(id(caller.f_code)) or self._journal.add_site(caller.f_code)
            instruction = caller.f_lasti
        started = self._started = monotonic()
        offset, self._ended_at = self._places[number % RING]
        # fmt: off
        _pack_record(self._memory, offset, number, started, 0.0, seq, history, channel, peer, tag,
                     site, instruction, description, number)
        # fmt: on
        if not self.open:
            self.open = True
            self.words[FIRST_OPEN] = number
        return number

    @property
    def number(self) -> int:
        """The number of the latest record."""
        return self.words[LATEST]

    def resume(self, number: int) -> bool:
        """Open that record again, for the wait that follows a call's issue, if it is the latest."""
        if self.words[LATEST] != number:
            return False
        self._times[self._ended_at] = 0.0
        self._started = monotonic()
        self.open = True
        self.words[FIRST_OPEN] = number
        return True

    def take_over(self) -> None:
        """Continue a record that compiled code has begun."""
        self._ended_at = self._places[self.number % RING][1]
        self.open = True
        self._started = self._times[self._ended_at - 1]

    def end(self) -> None:
        """Close the open records. The main thread's time in them counts as the rank's waiting."""
        self._times[self._ended_at] = now = monotonic()
        if self._is_main and self.open:
            self._times[WAITED_AT] = now
            self._times[WAITED_S] += now - self._started
        words = self.words
        words[FIRST_OPEN] = words[POLLS] = words[EITHER] = 0
        self.open = False

    def fail_poll(self, entries: Sequence[Entry]) -> None:
        """Record a test that found nothing. It stays out of the ring, and is not progress."""
        entries = entries[: at.MOST_WAITS]
        for place, (description, channel, seq, history, peer, tag) in enumerate(entries, at.RING):
            offset = self._ring + place * at.RECORD.size
            fields = seq, history, channel, peer, tag, 0, 0, description
            _pack_record(self._memory, offset, 1, 0.0, 0.0, *fields, 1)
        self.words[at.POLLED] = len(entries)
        self.words[POLLS] += 1
        self._header[at.FAILED_POLLS] += self._is_main


class Channel:
    """One communicator's counts of the collectives that this rank has entered and completed."""

    __slots__ = ("index", "name", "words")

    def __init__(self, memory: mmap.mmap, index: int, name: str, group: int | None) -> None:
        """Open the channel at `index`. With `group` None, use it as it is, without a reset."""
        start = at.HEADER_BYTES + index * at.CHANNEL.size
        place = memoryview(memory)[start : start + at.CHANNEL.size]
        if index == at.CHANNELS:  # the journal has no room for it
            place = memoryview(bytearray(at.CHANNEL.size))
        if group is not None:
            at.CHANNEL.pack_into(place, 0, 0, 0, NO_LIMIT, group, 0, name.encode())
        self.index = index
        self.name = name
        self.words = place.cast("q")

    @property
    def entered(self) -> int:
        return self.words[ENTERED]

    @property
    def group(self) -> int:
        return self.words[at.GROUP]

    def enter(self) -> int:
        """Count a new collective, and return its number."""
        self.words[ENTERED] = seq = self.words[ENTERED] + 1
        return seq

    @property
    def completed(self) -> int:
        return self.words[COMPLETED]

    def complete(self, seq: int) -> None:
        if seq > self.words[COMPLETED]:  # requests may be waited for in any order
            self.words[COMPLETED] = seq

    def trust_until(self, seq: int) -> None:
        """Mark the numbers after `seq` as unreliable: other ranks may have counted differently."""
        self.words[at.TRUSTED_UNTIL] = min(self.words[at.TRUSTED_UNTIL], seq)

    def set_timeout(self, timeout_s: float | None) -> None:
        """Set a timeout that replaces the hang timeout for waits on this communicator."""
        self.words[at.TIMEOUT_MS] = max(int(timeout_s * 1000), 1) if timeout_s else 0


class _ThreadState(threading.local):
    """Holds the current thread's log, once the thread has made a call."""

    thread_log: ThreadLog | None = None
    shared_words: memoryview | None = None  # that log's header, once compiled code writes there too
    token: object = None


class Journal:
    """Writes a rank's journal. With no files, it writes to private memory that nobody reads."""

    def __init__(self, files: RankFiles | None, ranks: int) -> None:
        self._files = files
        size = at.journal_bytes(ranks)
        # The compiled recorder has already mapped the file if a library started MPI before Python.
        self._continues = bool(files and _is_mapped(files.journal))
        self.memory = _map_file(files.journal, size, self._continues) if files else _private(size)
        self.claim: Callable[[int, int], int] = self._claim  # `CompiledRecorder` sets an atomic one
        self._words = memoryview(self.memory).cast("q")
        self._peers = memoryview(self.memory)[at.PEERS_START :].cast("q")
        self.training = TrainingLog(self.memory)
        self.local = _ThreadState()
        self.sites: dict[int, int] = {}
        self._site_codes: list[CodeType] = []  # kept alive, so that their ids are not reused
        self._closed_channels: deque[int] = deque()
        self._idle_thread_logs: list[ThreadLog] = []
        self._lock = threading.RLock()
        self._phase: tuple[str, float | None] = ("", None)
        self._words[at.STEP] = self._words[at.LATEST_STEP] = self._words[at.PHASE_MS] = at.NONE
        self._words[at.MAGIC_AT] = at.MAGIC

    def let_go(self) -> None:
        """Switch a forked child to private memory, since the file is its parent's."""
        self.__init__(None, len(self._peers) // at.PEER_WORDS - 1)  # type: ignore[misc]

    def _claim(self, counter: int, limit: int) -> int:
        """Take the next thread log or channel. Return its index, or `limit` if none is left."""
        index = self._words[counter]
        self._words[counter] = min(index + 1, limit)
        return index

    def thread_log(self, role: at.Role | None = None) -> ThreadLog:
        """Return this thread's log. A thread of our own passes its `role` the first time."""
        if thread_log := self.local.thread_log:
            return thread_log
        with self._lock:
            if self._idle_thread_logs:
                thread_log = self._idle_thread_logs.pop()
            else:
                thread_log = ThreadLog(self, self.claim(at.THREAD_LOGS_USED, at.THREAD_LOGS))
        main = threading.current_thread() is threading.main_thread()
        thread_log.assign(role or (Role.MAIN if main else Role.OTHER))
        self.local.thread_log = thread_log
        self.local.token = _Token()
        weakref.finalize(self.local.token, self._idle_thread_logs.append, thread_log).atexit = False
        return thread_log

    def open_channel(self, name: str, members: Sequence[int] | Channel | None = None) -> Channel:
        """Open the channel for a communicator.

        `members` is its world ranks, or another channel with the same members. None means all
        ranks.
        """
        group = 0
        if self._continues and name == "world":  # the compiled recorder has taken that name
            name = "world of Python"
        if isinstance(members, Channel):
            group = members.group
        elif members is not None and self._files:
            with ignoring(OSError):
                group = self._files.save_group(members)
            group = group or at.NONE
        with self._lock:
            index = self.claim(at.CHANNELS_USED, at.CHANNELS)
            if index == at.CHANNELS:
                self._words[at.FORGOT] = True
                index = self._closed_channels.popleft() if self._closed_channels else index
            return Channel(self.memory, index, name, group)

    def channel_at(self, index: int, name: str) -> Channel:
        """Return a channel that the compiled recorder has opened."""
        return Channel(self.memory, index, name, None)

    def trust_all_until(self, seq: int) -> None:
        """Do as `Channel.trust_until` for every channel, whichever recorder has opened it."""
        for index in range(self._words[at.CHANNELS_USED]):
            self.channel_at(index, "").trust_until(seq)

    def close_channel(self, channel: Channel) -> None:
        """Free a channel for reuse, as late as possible: others may still be in its last call."""
        if channel.index < at.CHANNELS:
            self._closed_channels.append(channel.index)

    @contextlib.contextmanager
    def collective(
        self,
        channel: Channel,
        op: str,
        kind: Kind = Kind.CHECKED,
        arguments: str = "",
        label: str = "",
        caller: FrameType | None = None,
    ) -> Iterator[None]:
        """Journal a collective that has no argument check, such as MPI_Init.

        Nothing is recorded if the thread is already inside another call.
        """
        if (thread_log := self.thread_log()).open:
            yield
            return
        description = describe(kind, op, 0, arguments, label)
        thread_log.begin(description, channel.index, seq := channel.enter(), caller=caller)
        try:
            yield
            channel.complete(seq)
        finally:
            thread_log.end()

    def post_message(self, sending: bool, peer: int, counted: bool = True) -> int:
        """Count a message for that world rank, and return its number. A probe is not `counted`."""
        index = (peer + 1) * at.PEER_WORDS + (at.SENT if sending else at.RECEIVES_POSTED)
        seq = self._peers[index] + 1
        if counted:
            self._peers[index] = seq
        return seq

    def note_received(self, peer: int) -> None:
        self._peers[(peer + 1) * at.PEER_WORDS + at.RECEIVED] += 1

    def add_site(self, code: CodeType) -> int:
        """Number a function, and store its lines for the reader.

        Return 0 if that is not possible.
        """
        with self._lock:
            if not self._files or len(self._site_codes) >= _MOST_SITES:
                return 0
            self._site_codes.append(code)
            site = self.sites[id(code)] = len(self._site_codes)
            with ignoring(OSError), self._files.sites.open("a") as file:
                lines = [(start, line or 0) for start, _, line in code.co_lines()]
                file.write(f"{json.dumps([site, code.co_filename, code.co_name, lines])}\n")
            return site

    @property
    def step(self) -> int | None:
        step = self._words[at.STEP]
        return None if step == at.NONE else step

    @step.setter
    def step(self, step: int | None) -> None:
        self._words[at.STEP] = at.NONE if step is None else step
        if step is not None:
            # Reports use this, since `STEP` is cleared by the time that an exception is recorded.
            self._words[at.LATEST_STEP] = step

    def note_counted_step(self, step: int) -> None:
        """Store the step for reports. Unlike `step`, it is not progress, and ranks may differ."""
        self._words[at.COUNTED_STEP] = step

    @property
    def phase(self) -> tuple[str, float | None]:
        """The name and the timeout of the current phase."""
        return self._phase

    @phase.setter
    def phase(self, phase: tuple[str, float | None]) -> None:
        name, timeout_s = self._phase = phase
        self.memory[at.PHASE_NAME] = struct.pack("64s", name.encode(errors="replace"))
        self._words[at.PHASE_MS] = (
            at.NONE if timeout_s is None else int(min(timeout_s, 1e12) * 1000)
        )

    @property
    def waited_s(self) -> float:
        """The time for which the program's own code has waited for other ranks."""
        return float(struct.unpack_from("d", self.memory, at.WAITED_S * at.WORD)[0])

    def join(self, wait: Callable[[], object], may_give_up: bool = False) -> None:
        """Run `wait`, in which the program waits for the calls of one of our background threads."""
        started = monotonic()
        self._words[at.JOINING] = at.WITH_TIMEOUT if may_give_up else at.WITHOUT_TIMEOUT
        try:
            wait()
        finally:
            self._words[at.JOINING] = False
            self.training.add_wait(started)

    @contextlib.contextmanager
    def waiting_for_gpu(self) -> Iterator[None]:
        with self._lock:
            self._words[at.GPU_WAITS] += 1
        try:
            yield
        finally:
            with self._lock:
                self._words[at.GPU_WAITS] -= 1

    def note_gpu(self, behind: bool) -> None:
        self._words[at.GPU_BEHIND] = behind

    def note_library_failure(self, kind: str) -> None:
        """Store why NCCL has given up a call, as a kind of `Failure`, or "" to take that back."""
        self._words[at.LIBRARY_FAILURE] = at.LIBRARY_FAILURES.index(kind)

    def note_threads(self, only_main: bool) -> None:
        """Store whether the main thread is the only one of the program's that may make a call."""
        self._words[at.ONE_THREAD] = only_main

    def note_look(self, began: float) -> None:
        """Store when the rank last began to check which error it is handling."""
        memoryview(self.memory).cast("d")[at.LOOKED_AT] = began

    @property
    def finalising(self) -> bool:
        return bool(self._words[at.FINALISING])

    def mark_finalising(self, finalising: bool = True) -> None:
        """Mark the rank as having left the job. Joining a new default group undoes that."""
        self._words[at.FINALISING] = finalising

    def note_exit(self) -> None:
        """Note that the program has returned, unless an exit handler is already `tearing_down`."""
        self._words[at.TEARDOWN] = self._words[at.TEARDOWN] or Teardown.EXIT

    def note_closed(self) -> None:
        self._words[at.TEARDOWN] = Teardown.CLOSED

    @contextlib.contextmanager
    def tearing_down(self) -> Iterator[None]:
        """Mark the call that shuts a library down. An exit handler may make that call too."""
        before = self._words[at.TEARDOWN]
        self._words[at.TEARDOWN] = Teardown.LIBRARY
        try:
            yield
        finally:
            self._words[at.TEARDOWN] = before


def has_finished(files: RankFiles, and_closed: bool) -> bool:
    """Whether another rank has left the job, and with `and_closed`, run its exit handler too."""
    with ignoring(OSError, LookupError, TypeError), files.journal.open("rb") as journal:
        words = memoryview(journal.read(at.HEADER_BYTES)).cast("q")
        closed = words[at.TEARDOWN] == Teardown.CLOSED
        return bool(words[at.FINALISING]) and (closed or not and_closed)
    return False


class _Token:
    """An object that is freed when its thread ends, which releases the thread's log."""


def _private(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def _is_mapped(path: Path) -> bool:
    return path.exists() and os.fsencode(path.resolve()) in Path("/proc/self/maps").read_bytes()


def _map_file(path: Path, size: int, keep: bool) -> mmap.mmap:
    truncate = 0 if keep else os.O_TRUNC
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | truncate, 0o600)
    try:
        # Reserve the pages now: touching one on a full file system is a bus error.
        os.posix_fallocate(descriptor, 0, size)
        return mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)
